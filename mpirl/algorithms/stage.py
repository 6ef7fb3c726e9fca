"""All that the training loop knows of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from mpirl import logger
from mpirl.algorithms.job import Job
from mpirl.envs.stepping import Step
from mpirl.nets.policy import Policy
from mpirl.rollout.episode_log import EpisodeLog
from mpirl.rollout.episodes import Scores
from mpirl.rollout.worker import Student, Worker
from mpirl.state import State, Stateful, adopt_if_fits

UPDATES_PER_CYCLE = 50  # where no steps come between them
EARLY_EPOCHS = 4


def parts_of(budget: int) -> int:
    """The length of an epoch in a stage that comes before the last."""
    return -(-budget // EARLY_EPOCHS)


def adopt_learner(
    owner: object, learner: Stateful, parts: Iterable[str], shared: State, changed: Collection[str]
) -> list[str]:
    """For a fork: each part of the learner that fits, and these `parts` of its `owner`."""
    if {"relative_goals", "normalize_observations"} & set(changed):
        return ["not kept, since their inputs changed: the networks and the normalizer"]
    if learner.saved_names() and "learner" not in shared:
        return ["not kept, since that run is of another kind: its networks; see --load_path"]
    misfits = adopt_if_fits(learner, learner.saved_names(), shared.get("learner", {}))
    misfits += adopt_if_fits(owner, parts, shared)
    return [f"not kept, since the shapes differ: {', '.join(misfits)}"] if misfits else []


class Stage(Stateful, ABC):
    """A budget of work, done in cycles.

    `saved` names the state that all ranks share, and each of `workers` holds its own. `done`,
    `budget` and `epoch_length` count in the stage's own unit, and are equal on all ranks.
    """

    optional: ClassVar[tuple[str, ...]] = ("reports_success", "test_cap")
    saved: ClassVar[tuple[str, ...]] = ("done", "steps", "updates", *optional)
    policy: Policy | None = None  # that of the last stage is the run's
    workers: Sequence[Student[Any]] = ()
    aliases: Mapping[str, str] = MappingProxyType({})  # further keys, and those that they repeat
    companions: Sequence["Stage"] = ()  # earlier stages that go on in this one's cycles
    worker_bytes = 0  # the size that a worker's state will reach

    def __init__(self, job: Job, budget: int, epoch_length: int) -> None:
        self.job, self.budget, self.epoch_length = job, budget, epoch_length
        self.done = 0
        self.steps = 0  # of all workers
        self.updates = 0
        self.reports_success = False  # whether the task has ever said anything about success
        self.test_cap = job.tester.cap
        self._has_reported_cuts = False

    @abstractmethod
    def cycle(self, limit: int) -> None:
        """Collect, then learn, raising `done` by at least 1 and at most `limit`. Collective."""

    def evaluate(self) -> Scores:
        """What is logged under `test/`, equal on all ranks. Collective."""
        job = self.job
        if self.policy is None:
            return {}
        episodes = job.settings.n_test_rollouts * job.settings.workers
        scores = job.tester.evaluate(self.policy, episodes, job.world, self.score)
        self._settle_success(reported="success_rate" in scores)
        if scores and self.reports_success:
            scores.setdefault("success_rate", 0.0)
        if "cut_rate" in scores:
            self.report_cuts("test", self.test_cap.explain("max_test_steps"))
        return scores

    def score(self, steps: list[Step]) -> Scores:
        """Return further scores of a test episode, as means over some of its steps."""
        return {}

    def report_cuts(self, kind: str, reason: str) -> None:
        """Say once per launch that episodes were cut short."""
        if self.job.world.rank == 0 and not self._has_reported_cuts:
            logger.warn(f"{kind} episodes were {reason}; {kind}/cut_rate is their share")
        self._has_reported_cuts = True

    def _episode_logs(self) -> list[EpisodeLog]:
        return [worker.log for worker in self.workers if isinstance(worker, Worker)]

    def _settle_success(self, *, reported: bool = False) -> None:
        """Agree on whether the task reports success, and log the failures it kept quiet about.

        Collective.
        """
        logs = self._episode_logs()
        reported = reported or any(log.reports_success for log in logs)
        self.reports_success |= any(self.job.world.allgather(reported))
        for log in logs:
            log.end_epoch(task_reports_success=self.reports_success)

    def statistics(self) -> dict[str, float]:
        """Further values for an epoch's row, equal on all ranks. Collective."""
        for stage in (self, *self.companions):
            stage._settle_success()
        values = {} if self.policy is None else self.policy.normalizer.statistics()
        logs = self._episode_logs()
        if not logs:
            return values
        mine = [(log.episodes, log.take_action_sums()) for log in logs]
        episodes, sums = zip(*chain(*self.job.world.allgather(mine)), strict=True)
        values["train/episode"] = sum(episodes)
        count, total, squares = np.sum(sums, axis=0)
        if count.all():
            mean = total / count
            std = np.sqrt(np.maximum(squares / count - mean**2, 0))
            values |= {"action/mean": mean.mean(), "action/std": std.mean()}
        return values

    def start_from_policy(self, policy: Policy) -> None:
        """Take the weights of a policy that has the same description as `self.policy`."""
        assert self.policy is not None
        self.policy.networks.load_state_dict(policy.networks.state_dict())

    def write_files(self, folder: Path) -> None:
        """Add to the run folder models other than the policy. Rank 0 calls it at each epoch."""

    def adopt(
        self,
        shared: State,
        inherited: Callable[[int], Iterable[State]],
        changed: Collection[str],
    ) -> list[str]:
        """Take what fits of another run's stage, and return a line on each part that does not.

        `inherited(i)` gives the states of the old workers that fall to worker i, and `changed` the
        names of the settings that differ.
        """
        parts = [name for name in self.saved_names() if name not in (*Stage.saved, "data")]
        return adopt_learner(self, Stateful(), parts, shared, changed)
