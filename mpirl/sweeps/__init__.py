"""Sweeps: many runs from one plan, which is a grid or a search of settings with several seeds.

A point is one of those runs: one choice of settings with one seed.
"""
