"""Environments whose objects can move by themselves, and the view that an object has."""
