"""Showing an environment: its frames, video files, a window and the keyboard."""
