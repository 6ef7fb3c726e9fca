"""Networks that each belong to one algorithm. They are kept apart from the algorithms so that a
saved policy can be loaded without importing any.
"""
