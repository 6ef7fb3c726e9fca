"""Saving and loading: declaring an object's state, versioned files, and upgrades of old ones."""
