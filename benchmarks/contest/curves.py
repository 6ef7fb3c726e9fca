"""Records a run's test scores against its steps and its CPU time, and reads arrivals from them."""

import csv
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

TRAINING_CPU = "total/cpu_seconds"  # of collecting and learning
WHOLE_CPU = "total/cpu_seconds_with_tests"  # also of set-up, tests and checkpoints
LogRow = dict[str, float]


class Point(NamedTuple):
    """The state of a run at one test. Its counts include those of earlier stages."""

    steps: float
    updates: float
    cpu_seconds: float  # of collecting and learning
    score: float


NEVER = Point(math.inf, math.inf, math.inf, math.nan)


@dataclass(frozen=True)
class Stop:
    """A rule that ends a run before its budget of steps is spent."""

    score: float = math.inf  # that the last `tests` tests must reach on average
    tests: int = 1
    minutes: float = math.inf  # of CPU time, tests included

    def applies(self, rows: list[LogRow], key: str) -> bool:
        scores = [row[key] for row in rows if key in row][-self.tests :]
        has_arrived = len(scores) == self.tests and fmean(scores) >= self.score - 1e-9
        return has_arrived or (bool(rows) and rows[-1][WHOLE_CPU] >= 60 * self.minutes)


def train_until(is_over: Callable[[LogRow], bool], **settings: Any) -> Any:
    """Train on one core until the budget is spent or `is_over` says so of a row of the log.

    A run that a signal cuts short ends the program, so that it is never stored as a result.
    """
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENAI_LOG_FORMAT": "csv,log"}
    import mpirl

    answers = [False]

    def callback(row: LogRow) -> bool:
        answers.append(is_over(row))
        return answers[-1]

    run = mpirl.train(callback=callback, save_plot=False, **settings)
    if not (run.finished or answers[-1]):
        raise SystemExit(f"the run was stopped at step {run.metrics.get('total/steps', 0)}")
    return run


def train_timed(folder: Path, stop: Stop, key: str, **settings: Any) -> list[LogRow]:
    """Train in a folder, going on from its checkpoint if any, and return the log with CPU times."""
    from mpirl import logger

    rows, last_reading, is_first = logged_rows(folder), time.process_time(), True

    def is_over(row: LogRow) -> bool:
        nonlocal last_reading, is_first
        while rows and rows[-1]["epoch"] >= row["epoch"]:  # logged after the last checkpoint
            rows.pop()
        before = rows[-1] if rows else {TRAINING_CPU: 0.0, WHOLE_CPU: 0.0}
        whole = time.process_time() - last_reading
        training = row["time/env"] + row["time/learn"]
        if not is_first:  # a launch's first row also took the time of the set-up
            training *= whole / (training + row["time/test"] + row["time/save"])
        last_reading, is_first = last_reading + whole, False
        added = {TRAINING_CPU: training, WHOLE_CPU: whole}
        times = {name: before[name] + seconds for name, seconds in added.items()}
        logger.logkvs(times)
        rows.append(row | times)
        return stop.applies(rows, key)

    if not stop.applies(rows, key):
        train_until(is_over, **settings, log_path=folder, resume=True)
    return logged_rows(folder)


def logged_rows(folder: Path) -> list[LogRow]:
    """Return the rows of a run's log, without their blank cells."""
    if not (folder / "progress.csv").exists():
        return []
    with (folder / "progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{key: float(cell) for key, cell in row.items() if cell} for row in rows]


def curve_of(rows: list[LogRow], key: str) -> list[Point]:
    """Return a point for each row of a log that has the test score `key`."""
    return [
        Point(
            round(row["total/steps"]),
            round(row["total/updates"]),
            round(row[TRAINING_CPU], 1),
            float(f"{row[key]:.4g}"),
        )
        for row in rows
        if key in row
    ]


def arrival(curve: list[Point], target: float) -> Point:
    """Return the first test after some training that reaches the target, or else `NEVER`."""
    return next((point for point in curve if point.updates and point.score >= target), NEVER)


def median_point(points: list[Point]) -> Point:
    """Return the median of each figure over some runs."""
    return Point(*map(median, zip(*points, strict=True)))
