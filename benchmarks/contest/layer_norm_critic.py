"""The critic that mpirl and Stable-Baselines3 both train in `own_algorithm.py`, in plain torch."""

from torch import nn


def make(inputs: int, outputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU()),
        *(nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.ReLU()),
        nn.Linear(hidden, outputs),
    )
