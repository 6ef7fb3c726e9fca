"""Searching for good settings with Optuna, whose journal lets a stopped search resume."""

import json
import math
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
from optuna.trial import FrozenTrial, TrialState, create_trial

from mpirl.mpi import signals
from mpirl.results.comparison import final_score
from mpirl.results.runs import find_runs
from mpirl.results.text import printable, setting_text
from mpirl.sweeps.local import LocalRunner
from mpirl.sweeps.plan import SearchRange, SweepOptions, SweepPlan
from mpirl.sweeps.points import SweepPoint, seed_points

JOURNAL = "optuna.log"


class Search:
    """A sweep whose settings are drawn one trial after another, guided by the scores so far.

    A trial is one choice of settings, with a point for each seed. Its score is the interquartile
    mean of those points' final values.
    """

    def __init__(self, plan: SweepPlan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._space = {name: _distribution(values) for name, values in plan.search.items()}
        # Optuna always maximizes here, since a resume may change the direction and a study cannot.
        self._sign = -1 if plan.score_direction == "minimize" else 1
        self._scores: dict[int, float] = {}  # of finished trials, by their numbers
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(folder / JOURNAL))),
            study_name="sweep",
            direction="maximize",
            load_if_exists=True,
        )

    def points(self) -> list[SweepPoint]:
        """Return the runs of all the search's trials so far, once each: two trials may be alike."""
        points = (point for trial in self._trials() for point in self._points(trial))
        return list({point.name: point for point in points}.values())

    @property
    def is_finished(self) -> bool:
        """Whether all planned trials of the search have ended, with a score or with a failure."""
        return sum(trial.state.is_finished() for trial in self._trials()) >= self._plan.trials

    def run(self, runner: LocalRunner) -> None:
        """Run the hyperparameter search: finish begun trials, then draw and run new ones.

        New trials run in rounds that fill the cores.
        """
        trials_per_round = math.ceil(runner.jobs / len(self._plan.seeds))
        while True:
            failed = {point.name for point in runner.failed}
            runner.run(point for point in self.points() if point.name not in failed)
            for trial in self._trials():
                if trial.state != TrialState.RUNNING:
                    continue
                if any(point in runner.failed for point in self._points(trial)):
                    self._study.tell(trial.number, state=TrialState.FAIL)
                elif (score := self._score(trial)) is not None:
                    self._study.tell(trial.number, self._sign * score)
                else:  # it was stopped, and a resume will finish it
                    return
            if self.is_finished or signals.received():
                return
            for _ in range(min(trials_per_round, self._plan.trials - len(self._trials()))):
                self._draw_trial()

    def describe_best(self) -> str:
        """Return a line with the score and the flags of the hyperparameter search's best trial."""
        scored = [(self._score(trial), self._values(trial)) for trial in self._trials()]
        known = [(score, values) for score, values in scored if score is not None]
        if not known:
            return "no trial has a score"
        score, values = max(known, key=lambda pair: self._sign * pair[0])
        flags = " ".join(f"--{name}={setting_text(value)}" for name, value in values.items())
        return printable(f"best of {len(scored)} trials, {score:.4g}: {flags}")

    def _draw_trial(self) -> None:
        """Have Optuna draw the settings of a new trial, and add it to the search's journal file."""
        # Seeded by the trial's number, so that a resumed search does not draw the same again.
        sampler = optuna.samplers.TPESampler(seed=len(self._study.trials), constant_liar=True)
        # The journal's own values are stale if a resume changed the budget, the seeds, the key or
        # the direction. So the sampler gets a study in memory, with the scores of the logs.
        history = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in self._trials():
            if trial.state == TrialState.RUNNING:
                history.add_trial(self._make_trial(trial.params, value=None))
            elif (score := self._score(trial)) is not None:
                history.add_trial(self._make_trial(trial.params, self._sign * score))
        self._study.add_trial(self._make_trial(history.ask(self._space).params, value=None))

    def _make_trial(self, params: dict[str, Any], value: float | None) -> FrozenTrial:
        """Return Optuna's record of a trial, which is still running if it has no `value`."""
        state = TrialState.RUNNING if value is None else TrialState.COMPLETE
        return create_trial(state=state, params=params, distributions=self._space, value=value)

    def _score(self, trial: FrozenTrial) -> float | None:
        """Return a trial's score from its runs' logs, or None if one of them is unfinished."""
        if trial.number not in self._scores:
            points = self._points(trial)
            if not all(point.is_finished() for point in points):
                return None
            runs = find_runs(point.folder for point in points)
            self._scores[trial.number] = final_score(runs, self._plan.score_key(runs))
        return self._scores[trial.number]

    def _trials(self) -> list[FrozenTrial]:
        """Return the search's stored trials, except any that was killed while being drawn."""
        return [trial for trial in self._study.trials if trial.params.keys() == self._space.keys()]

    def _points(self, trial: FrozenTrial) -> list[SweepPoint]:
        return seed_points(self._values(trial), self._plan, self._folder)

    def _values(self, trial: FrozenTrial) -> SweepOptions:
        """Return the values that a trial gives to the searched settings."""
        return {
            name: _setting_value(drawn, trial.distributions[name])
            for name, drawn in trial.params.items()
        }


def _distribution(values: list[Any] | SearchRange) -> BaseDistribution:
    """Return the Optuna distribution for a searched setting's list of values or range."""
    if isinstance(values, list):  # as text, since Optuna stores no tables or lists
        return CategoricalDistribution([json.dumps(value, default=str) for value in values])
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _setting_value(drawn: Any, distribution: BaseDistribution) -> Any:
    """Turn what Optuna drew from `distribution` into a setting's value."""
    if isinstance(distribution, FloatDistribution):  # four digits keep the folder's name short
        return min(max(float(f"{drawn:.4g}"), distribution.low), distribution.high)
    return json.loads(drawn) if isinstance(drawn, str) else drawn
