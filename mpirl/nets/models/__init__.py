"""Networks that a single method uses, kept here because saved files name them."""
