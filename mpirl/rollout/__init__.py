"""This package steps environments: it holds workers, exploration and test episodes."""
