"""Trained policies: acting with them, saving them to files, and loading them."""
