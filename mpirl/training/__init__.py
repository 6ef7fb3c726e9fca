"""This package carries out one launch of a run: its folder, the loop and the checkpoints."""
