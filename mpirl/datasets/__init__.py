"""Recorded episodes: their file, other formats, and the drivers that record them."""
