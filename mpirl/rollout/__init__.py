"""Workers, exploration and test episodes."""
