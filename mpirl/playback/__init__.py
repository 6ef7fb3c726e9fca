"""This package shows and records episodes: as frames, as video, in a window or as a dataset."""
