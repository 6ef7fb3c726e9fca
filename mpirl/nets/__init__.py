"""Networks, the input normalizer and policy files."""
