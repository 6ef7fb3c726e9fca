"""Learning from a dataset alone, with no steps in an environment."""
