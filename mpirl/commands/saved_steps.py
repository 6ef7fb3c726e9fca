"""Prints the steps in a run's newest intact checkpoint, so that Slurm scripts detect progress."""

import sys
from pathlib import Path

from mpirl.training.checkpoints import read_newest_checkpoint


def saved_steps(folder: Path) -> int:
    """Return the steps that a run had taken by its newest checkpoint, over all training stages.

    It counts in the units of the stages' budgets, so that a stage which only updates advances too.
    """
    checkpoint = read_newest_checkpoint(folder)
    return sum(stage["done"] for stage in checkpoint.learner["stages"]) if checkpoint else 0


if __name__ == "__main__":
    print(saved_steps(Path(sys.argv[1])))
