"""A trained policy: how it acts, what it remembers, and its file."""
