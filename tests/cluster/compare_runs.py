"""usage: compare_runs.py EXPECTED RUN...

Fails unless each run has the expected one's final weights and log values, times aside.
"""

import csv
import sys
from pathlib import Path

import torch

from mpirl.mpi.world import World
from mpirl.training.checkpoints import Checkpoints


def learned(run):
    def tensors(state):
        if isinstance(state, dict):
            return {name: tensors(part) for name, part in state.items()}
        return state.numpy().tobytes() if isinstance(state, torch.Tensor) else state

    return [tensors(stage) for stage in Checkpoints(run, World(None)).newest(()).learner["stages"]]


def logged(run):
    with (run / "progress.csv").open() as file:
        return [
            {key: value for key, value in row.items() if "time/" not in key and "second" not in key}
            for row in csv.DictReader(file)
        ]


if __name__ == "__main__":
    expected, *runs = map(Path, sys.argv[1:])
    for run in runs:
        assert learned(run) == learned(expected), f"{run} ends with other weights"
        assert logged(run) == logged(expected), f"{run} has another log"
