"""Turns flags, files and presets into the settings of a run."""
