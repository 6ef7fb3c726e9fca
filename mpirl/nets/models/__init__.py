"""Networks that only one method uses. They lie here because policy files must be able to load them
without importing an algorithm.
"""
