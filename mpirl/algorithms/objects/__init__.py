"""Algorithms in which a robot learns from how its object would move by itself."""
