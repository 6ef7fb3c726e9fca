"""Trains until a test reaches a score, and keeps the learning curves in benchmarks/results."""

import csv
import json
import math
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from contest.referee import cpu_name

RESULTS = Path(__file__).parent.with_name("results")
CURVES = RESULTS / "curves.jsonl"  # a line for each run
SEEDS = (0, 1, 2)  # presets are tuned on seeds from 100 on
CPU_KEY = "total/cpu_seconds"


class Point(NamedTuple):
    """The state of a run at one test."""

    steps: float
    updates: float
    cpu_seconds: float  # of collecting and learning; start-up, tests and checkpoints do not count
    score: float


NEVER = Point(math.inf, math.inf, math.inf, math.nan)


def train_until(is_over: Callable[[dict[str, float]], bool], alg: str, **settings: Any) -> Any:
    """Train on one core until the budget is spent or `is_over` says so of a row of the log.

    A run that a signal cuts short ends the program, so that it is never stored as a result.
    """
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENAI_LOG_FORMAT": "csv,log"}
    import mpirl

    answers = [False]

    def callback(row: dict[str, float]) -> bool:
        answers.append(is_over(row))
        return answers[-1]

    run = mpirl.train(alg, callback=callback, **settings)
    if not (run.finished or answers[-1]):
        raise SystemExit(f"{alg} was stopped at step {run.metrics.get('total/steps', 0)}")
    return run


@dataclass(frozen=True)
class Race:
    """A run of an algorithm with its preset on one core, until a score or a limit on CPU time."""

    alg: str
    env: str
    workers: int
    seed: int
    target: float | None
    most_minutes: float
    flags: dict[str, Any] = field(default_factory=dict)  # in place of the preset's values

    @property
    def name(self) -> str:
        changes = "".join(f"-{name}={value}" for name, value in self.flags.items())
        return f"{self.alg}-{self.env}{changes}-workers{self.workers}-seed{self.seed}"

    def curve(self) -> list[Point]:
        """Return the stored learning curve, which is empty unless the race has been run."""
        return stored(self.name)

    def is_over(self, point: Point) -> bool:
        has_arrived = self.target is not None and point.score >= self.target
        return has_arrived or point.cpu_seconds >= 60 * self.most_minutes

    def run_unless_stored(self, folder: Path) -> None:
        """Train in a subfolder, going on from its checkpoint if any, and store the curve."""
        if self.curve():
            return
        folder /= self.name
        points = _logged_points(folder)
        if not points or not self.is_over(points[-1]):
            settings = {key: getattr(self, key) for key in ("alg", "env", "workers", "seed")}
            settings |= self.flags
            train_until(_Clock(self, points), **settings, log_path=folder, resume=True)
        store(self.name, _logged_points(folder), **asdict(self))


class _Clock:
    """A callback that logs the CPU time of training, and ends the run when the race is over."""

    def __init__(self, race: Race, logged: list[Point]) -> None:
        self._race, self._logged = race, logged
        self._seconds, self._last_reading = 0.0, None

    def __call__(self, row: dict[str, float]) -> bool:
        from mpirl import logger

        training, now = row["time/env"] + row["time/learn"], time.process_time()
        if self._last_reading is None:  # a launch's first row, whose CPU time includes start-up
            earlier = [p.cpu_seconds for p in self._logged if p.steps < row["total/steps"]]
            self._seconds = max(earlier, default=0.0) + training
        else:
            share = training / (training + row["time/test"] + row["time/save"])
            self._seconds += share * (now - self._last_reading)
        self._last_reading = now
        logger.logkv(CPU_KEY, self._seconds)
        return self._race.is_over(_point_of(row | {CPU_KEY: self._seconds}))


def score_of(row: dict[str, Any]) -> float:
    """Return the test score in a row of the log: the success rate if any, and else the return."""
    return float(row["test/success_rate" if "test/success_rate" in row else "test/return"])


def _point_of(row: dict[str, Any]) -> Point:
    counts = (round(float(row[key])) for key in ("total/steps", "total/updates"))
    return Point(*counts, round(float(row[CPU_KEY]), 1), round(score_of(row), 3))


def _logged_points(folder: Path) -> list[Point]:
    if not (folder / "progress.csv").exists():
        return []
    with (folder / "progress.csv").open() as file:
        return [_point_of(row) for row in csv.DictReader(file)]


def stored(name: str) -> list[Point]:
    """Return the learning curve that the results hold under a name, or an empty one."""
    lines = CURVES.read_text().splitlines() if CURVES.exists() else []
    by_name = {run["name"]: run["curve"] for run in map(json.loads, lines)}
    return [Point(*point) for point in by_name.get(name, [])]


def store(name: str, curve: list[Point], **facts: object) -> None:
    """Add a run's learning curve to the results, with the machine and the commit."""
    git = ["git", "-C", RESULTS.parent, "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(git, capture_output=True, text=True, check=False).stdout.strip()
    run = {"name": name, **facts, "machine": cpu_name(), "commit": commit, "curve": curve}
    RESULTS.mkdir(exist_ok=True)
    with CURVES.open("a") as file:
        file.write(json.dumps(run) + "\n")


def arrival(curve: list[Point], target: float) -> Point:
    """Return the first test after some training that reaches the target, or else `NEVER`."""
    return next((point for point in curve if point.updates and point.score >= target), NEVER)


def median_point(points: list[Point]) -> Point:
    """Return the median of each figure over some runs."""
    return Point(*map(median, zip(*points, strict=True)))
