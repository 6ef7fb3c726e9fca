"""A stage is one phase of an algorithm, such as pre-training or the main training.

The training loop runs an algorithm's stages in order, and uses only what `Stage` declares.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from mpirl import logger
from mpirl.engine.job import Job
from mpirl.engine.learner_state import Optimizer
from mpirl.envs.stepping import Step
from mpirl.policy.policy import Policy
from mpirl.rollout.collector import Collector
from mpirl.rollout.episode_log import EpisodeLog
from mpirl.rollout.episodes import Scores
from mpirl.rollout.evaluation import mean_scores
from mpirl.rollout.worker import Worker, WorkerState
from mpirl.storage.state import Declaration, Inherited, State, Stateful, warm_start

UPDATES_PER_CYCLE = 50  # in a stage that takes no environment steps
_EARLY_EPOCHS = 4
TASK = "env", "env_kwargs"  # the settings that say which task a run has


def early_epoch_length(budget: int) -> int:
    """Return the length of an epoch in a pre-training stage: a fixed fraction of its budget."""
    return math.ceil(budget / _EARLY_EPOCHS)


def learned(name: str, *, by_part: bool = False, unless_changed: tuple[str, ...] = ()) -> Inherited:
    """Mark an attribute as learned state, which checkpoints save and a forked run inherits.

    A fork leaves it out if the settings of the networks' inputs have changed.
    """
    of_inputs = "relative_goals", "goal_quaternion", "normalize_observations", "observation_origin"
    return Inherited(name, (*of_inputs, *unless_changed), by_part)


@dataclass(frozen=True)
class Fork:
    """The saved state that a forked run (`--init_from`) may take over from the old run.

    Each training stage gets that of the old run's stage of the same name.
    """

    state: State  # what that stage's ranks shared
    workers_of: Callable[[int], Iterable[State]]  # the old workers that fall to a new one's index
    changed: Collection[str]  # the names of the settings in which the two runs differ

    def changes(self, *settings: str) -> bool:
        """Tell whether any of these settings differs between a forked run and the old run."""
        return any(name in self.changed for name in settings)


class Stage(Stateful, ABC):
    """One phase of training, such as pre-training, which runs in cycles until its budget is spent.

    `saved` declares the state that all ranks share, and each of `workers` holds its own. `done`,
    `budget` and `epoch_length` count in a unit that each kind of stage states, such as steps of
    one worker. They are equal on all ranks.
    """

    saved: ClassVar[Declaration] = ("done", "steps", "updates", "reports_success", "test_cap")
    policy: Policy | None = None  # that of the last stage is the run's
    workers: Sequence[WorkerState[Any]] = ()
    collector: Collector[Any] | None = None  # what steps the workers, if they have environments
    log_aliases: Mapping[str, str] = MappingProxyType({})  # further log keys, and what they repeat
    worker_bytes = 0  # the size that a worker's state will reach
    test_spread = 0.0  # the standard deviation of the returns in the latest test

    def __init__(self, job: Job, budget: int, epoch_length: int) -> None:
        self.job, self.budget, self.epoch_length = job, budget, epoch_length
        self.done = 0
        self.steps = 0  # environment steps of all workers
        self.updates = 0
        self.reports_success = False  # whether the task has ever said anything about success
        self.test_cap = job.envs.tester.cap
        self._has_reported_cuts = False

    def start(self, folder: Path) -> list[int]:
        """Start the workers' episodes, or on a resume rebuild those that were in progress.

        It returns the indices of the workers that could not rebuild theirs.
        """
        return self.collector.start(folder) if self.collector else []

    def count_steps(self, calls: int, gained: np.ndarray) -> int:
        """Count a cycle that stepped each worker `calls` times, and return its steps. Collective.

        `gained` holds the transitions of this rank's workers. A vector environment's may be fewer
        than the calls, and those that it spent on resets use up no budget.
        """
        assert self.collector is not None
        workers = self.job.settings.workers
        steps = self.collector.in_all(gained, workers)
        self.steps += steps
        self.done += calls
        if self.collector.may_spend_steps_on_resets:
            self.done = min(self.steps // workers, self.budget)
        return steps

    @abstractmethod
    def cycle(self, limit: int) -> None:
        """Run one training cycle: collect steps, then learn. Collective.

        It raises the progress counter `done` by about `limit` at most.
        """

    def evaluate(self) -> Scores:
        """Test the policy, and return what is logged under `test/`. Collective."""
        job = self.job
        if self.policy is None:
            return {}
        episodes = job.settings.test_episodes
        played = job.envs.tester.trials(self.policy, episodes, job.world, self.score)
        scores = mean_scores(played)
        self.test_spread = float(np.std([each["return"] for each in played] or [0]))
        self.settle_success(reported="success_rate" in scores)
        if scores and self.reports_success:
            scores.setdefault("success_rate", 0.0)
        if "cut_rate" in scores:
            self.report_cuts("test", self.test_cap.explain("max_test_steps"))
        return scores

    def score(self, steps: list[Step]) -> Scores:
        """Return extra metrics of a test episode, such as Q, as means over some of its steps."""
        return {}

    def statistics(self) -> dict[str, float]:
        """Return the training statistics to log after an epoch, equal on all ranks. Collective."""
        self.settle_success()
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

    def why_not_learning(self, row: Mapping[str, float]) -> str | None:
        """Name a fault that this stage's data or the log's last `row` shows, if any. Collective."""
        return None

    def settle_success(self, *, reported: bool = False) -> None:
        """Agree among the ranks on whether the environment ever reports success. Collective.

        If it does, training episodes that said nothing about success are logged as failures.
        """
        logs = self._episode_logs()
        reported = reported or any(log.reports_success for log in logs)
        self.reports_success |= any(self.job.world.allgather(reported))
        for log in logs:
            log.end_epoch(task_reports_success=self.reports_success)

    def report_cuts(self, kind: str, reason: str) -> None:
        """Warn, once per launch, that episodes were cut short by a limit on their steps."""
        if self.job.world.rank == 0 and not self._has_reported_cuts:
            logger.warn(f"{kind} episodes were {reason}; {kind}/cut_rate is their share")
        self._has_reported_cuts = True

    def optimizers(self) -> Mapping[str, Optimizer]:
        """Return the optimizers whose learning rates follow `--lr_schedule`, by their names."""
        return {}

    def rank_state(self) -> State:
        """Return the part of a checkpoint that may differ from rank to rank.

        That is the state which is neither in `saved` nor a worker's.
        """
        return {}

    def load_rank_state(self, state: State) -> None:
        """Restore this rank's own part of a checkpoint, which `rank_state` returned.

        It is called before `load_state_dict`.
        """

    def check_state(self) -> None:
        """Raise a `UsageError` if the stage holds state that a checkpoint could not."""

    def start_from_policy(self, policy: Policy) -> None:
        """Initialize the trained policy with the weights of another of the same architecture."""
        assert self.policy is not None
        self.policy.networks.load_state_dict(policy.networks.state_dict())

    def warm_start(self, fork: Fork) -> list[str]:
        """Take over the learned state of the run that this one forks from (`--init_from`).

        That is the state declared as `Inherited`. It returns notes on what is not kept.
        """
        left_out = warm_start(self, fork.state, fork.changed)
        return [f"not kept, since {why}: {', '.join(names)}" for why, names in left_out.items()]

    def write_files(self, folder: Path) -> None:
        """Add to the run folder models other than the policy. Rank 0 calls it at each epoch."""

    def _episode_logs(self) -> list[EpisodeLog]:
        return [worker.log for worker in self.workers if isinstance(worker, Worker)]
