"""A search with Optuna. Its journal in the sweep's folder makes it resumable."""

import json
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from mpirl.mpi import signals
from mpirl.results.comparison import final_score
from mpirl.results.runs import find_runs
from mpirl.results.text import printable, shown
from mpirl.sweeps.local import Cores
from mpirl.sweeps.plan import Options, Plan, Range
from mpirl.sweeps.points import Point, points_of

JOURNAL = "optuna.log"


class Search:
    """A trial is one choice of settings. Its value is the final score over its seeds."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._space = {name: _distribution(values) for name, values in plan.search.items()}
        self._sign = 1  # -1 once the key turns out to be one of which less is better
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(folder / JOURNAL))),
            study_name="sweep",
            direction="maximize",
            load_if_exists=True,
        )

    def points(self) -> list[Point]:
        """Of all trials so far. Two trials may have drawn the same settings."""
        points = (point for trial in self._trials() for point in self._points(trial))
        return list({point.name: point for point in points}.values())

    @property
    def is_finished(self) -> bool:
        return sum(trial.state.is_finished() for trial in self._trials()) >= self._plan.trials

    def run(self, cores: Cores) -> None:
        """In rounds that fill the cores. It begins with what an earlier launch left unfinished."""
        at_once = -(-cores.jobs // len(self._plan.seeds))
        while True:
            failed = {point.name for point in cores.failed}
            cores.run(point for point in self.points() if point.name not in failed)
            for trial in self._trials():
                if trial.state == TrialState.RUNNING and not self._judge(trial, cores.failed):
                    return
            if self.is_finished or signals.received():
                return
            for _ in range(min(at_once, self._plan.trials - len(self._trials()))):
                self._ask()

    def best(self) -> str:
        """By the scores as they are now: the budget, the seeds or the key may have changed."""
        scored = [(self._score(trial), self._values(trial)) for trial in self._trials()]
        known = [(score, values) for score, values in scored if score is not None]
        if not known:
            return "no trial has a score"
        score, values = max(known, key=lambda pair: self._sign * pair[0])
        flags = " ".join(f"--{name}={shown(value)}" for name, value in values.items())
        return printable(f"best of {len(scored)} trials, {score:.4g}: {flags}")

    def _ask(self) -> None:
        # Seeded by the trial's number, so that a resumed search does not draw the same again.
        seed = len(self._study.trials)
        self._study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        self._study.ask(self._space)

    def _judge(self, trial: FrozenTrial, failed: list[Point]) -> bool:
        """False if the trial was stopped, and has yet to finish."""
        if any(point in failed for point in self._points(trial)):
            self._study.tell(trial.number, state=TrialState.FAIL)
        elif (score := self._score(trial)) is not None:
            self._study.tell(trial.number, self._sign * score)
        else:
            return False
        return True

    def _score(self, trial: FrozenTrial) -> float | None:
        points = self._points(trial)
        if not all(point.is_finished() for point in points):
            return None
        runs = find_runs(point.folder for point in points)
        key = self._plan.key_among(runs)
        self._sign = -1 if key.endswith("error") or "loss/" in key else 1
        return final_score(runs, key)

    def _trials(self) -> list[FrozenTrial]:
        """But for any that was cut off while it was being drawn."""
        return [trial for trial in self._study.trials if trial.params.keys() == self._space.keys()]

    def _points(self, trial: FrozenTrial) -> list[Point]:
        return points_of(self._values(trial), self._plan, self._folder)

    def _values(self, trial: FrozenTrial) -> Options:
        return {name: _value(v, trial.distributions[name]) for name, v in trial.params.items()}


def _distribution(values: list[Any] | Range) -> BaseDistribution:
    if isinstance(values, list):  # as text, since Optuna stores no tables or lists
        return CategoricalDistribution([json.dumps(value, default=str) for value in values])
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _value(drawn: Any, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, FloatDistribution):  # short enough for a folder's name
        return min(max(float(f"{drawn:.4g}"), distribution.low), distribution.high)
    return json.loads(drawn) if isinstance(drawn, str) else drawn
