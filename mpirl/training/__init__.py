"""This package carries out a training run: its folder, the training loop and the checkpoints."""
