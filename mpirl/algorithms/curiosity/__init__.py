"""Exploration bonuses: the intrinsic curiosity module, and random network distillation."""
