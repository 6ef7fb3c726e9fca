"""Datasets of recorded episodes: mpirl's file, other libraries' formats, and recording."""
