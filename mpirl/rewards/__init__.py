"""Rewards that are computed from transitions, beside the one that the environment pays."""
