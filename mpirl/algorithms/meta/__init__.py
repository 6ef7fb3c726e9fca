"""Algorithms that learn on many tasks, to adapt to a new one within a few episodes."""
