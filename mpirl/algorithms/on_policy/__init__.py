"""Algorithms that learn from the latest rollout alone."""
