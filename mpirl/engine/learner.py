"""The base classes of on- and off-policy learners, their batches, and the stages that run them."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mpirl import logger
from mpirl.accel.backend import computing_with
from mpirl.accel.capture import GraphCapture
from mpirl.accel.graph import TensorRecord
from mpirl.accel.layer_norm import layer_norm_by_kernels
from mpirl.accel.recording import branch_on, prevent_replay, record_call
from mpirl.engine.global_rngs import seeded_global_rngs
from mpirl.engine.job import Job
from mpirl.engine.learner_changes import LearnerChanges
from mpirl.engine.learner_state import Optimizer, SavesAttributes, optimizers_of
from mpirl.engine.modes import TrainMode
from mpirl.engine.network_checks import require_averaged_steps, require_equal_buffers
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import Stage, learned
from mpirl.envs.layers import package_of
from mpirl.mpi.progress import heartbeat
from mpirl.nets.batch_rows import BatchRows, current_rows
from mpirl.nets.encoders import remembering_features
from mpirl.optim import MpiOptimizer
from mpirl.storage.state import Declaration, State

Metrics = dict[str, Tensor]  # scalars to log, by their keys
F = TypeVar("F", bound=Callable[..., Any])
# Each metric's values in the updates of the cycle in progress.
_metrics: ContextVar[defaultdict[str, list[float]]] = ContextVar("metrics")


def _add_metric(key: str, value: Tensor | float) -> float:
    number = value.item() if isinstance(value, Tensor) else float(value)
    _metrics.get()[key].append(number)
    return number


def captured(update: F) -> F:
    """Mark a learner's `update` for graph capture: it is recorded once, then replayed faster.

    A replay gives the same bits. If the update does something that a replay would miss, it runs
    eagerly, and a line in the log says where and why. The request holds only for the class that
    has this line, and not for its subclasses.
    """
    update.is_captured = True  # type: ignore[attr-defined]
    return update


@dataclass(frozen=True)
class UpdateFacts:
    """Facts about a gradient update: its number, the run's progress, and if rewards are sparse.

    They come with the update's batch, and are equal on all ranks.
    """

    number: int = 1
    progress: float = 0.0
    sparse_rewards: bool = False


@dataclass(frozen=True, kw_only=True)
class BaseBatch(TensorRecord):
    """The base of training batches, which tells the update's number and the run's progress."""

    facts: UpdateFacts = UpdateFacts()

    @property
    def number(self) -> int:
        """The number of this update, counted from 1."""
        prevent_replay("reads batch.number; use batch.every(n), or read it in before_update")
        return self.facts.number

    @property
    def progress(self) -> float:
        """The fraction of the training budget that was spent before this update, from 0 to 1."""
        prevent_replay("reads batch.progress; read it in before_update")
        return self.facts.progress

    def every(self, updates: int) -> bool:
        """Tell whether this update's number is a multiple of `updates`."""
        return branch_on(lambda batch: batch.facts.number % updates == 0, self)


class BaseLearner(SavesAttributes, ABC):
    """An algorithm's networks and optimizers, and the update that trains them.

    A resume restores every attribute, and one that no checkpoint could hold is refused by name.
    Networks, optimizers, tensors and numbers must be equal on all ranks.
    """

    @abstractmethod
    def update(self, batch: Any) -> Metrics:
        """Take one gradient step on a batch, and return scalars to log.

        Collective: all ranks must step alike.
        """

    def before_update(self, batch: Any) -> None:
        """Do any Python-side work before each gradient update, such as schedules and counters.

        This hook always runs as written: graph capture never replays it.
        """

    def log(self, key: str, value: Tensor | float) -> None:
        """Log the mean of a value under `key`, from anywhere within or before an update."""
        scalar = value.detach().float().mean() if isinstance(value, Tensor) else value
        record_call(_add_metric, key, scalar)


class LearnerStage(Stage):
    """A training stage that passes batches to a learner's `update`, and logs the metrics."""

    saved = (*Stage.saved, learned("learner", by_part=True), learned("normalizer"))

    def __init__(
        self,
        job: Job,
        budget: int,
        epoch_length: int,
        learner: BaseLearner,
        shapers: Sequence[RewardShaper],
    ) -> None:
        super().__init__(job, budget, epoch_length)
        self.learner, self.shapers = learner, list(shapers)
        self._optimizers_seen = 0
        self._is_first_block = True  # of updates, in this launch
        self.train_mode = TrainMode(learner)
        with self.train_mode:  # so that checkpoints hold the modes that the learner has chosen
            self._changes = LearnerChanges(learner, job.device)
        kind = type(learner)
        packages = {package_of(type(part)) for part in (learner, *self.train_mode.modules)}
        self._has_users_code = not packages <= {"mpirl", "torch"}
        is_captured = hasattr(vars(kind).get("update"), "is_captured")
        self._update = GraphCapture(learner.update, enabled=is_captured)
        self._may_replay = is_captured and job.backend.capture and job.backend.isa is not None
        if not is_captured and job.backend.isa and package_of(kind) != "mpirl":
            job.notes.append(
                f"{kind.__name__} runs without graph capture, which is slower; to ask for it, "
                "give this class an update with the line @extend.captured"
            )

    def declared_state(self) -> Declaration:
        if not any(shaper.saved for shaper in self.shapers):
            return self.saved
        sources = tuple(name for shaper in self.shapers for name in shaper.loaded_by)
        return (*self.saved, learned("shapers", unless_changed=sources))

    def optimizers(self) -> Mapping[str, Optimizer]:
        return optimizers_of(self.learner)

    def rank_state(self) -> State:
        with self.train_mode:
            return self._changes.records()

    def load_rank_state(self, state: State) -> None:
        with self.train_mode:
            self._changes.apply(state)

    def check_state(self) -> None:
        if self._has_users_code:  # mpirl's own learners hold nothing that cannot be saved
            self._changes.check()

    @contextmanager
    def learning(self, first_update: int) -> Iterator[Mapping[str, list[float]]]:
        """Set up kernels and seeds for a series of gradient updates, and collect their metrics.

        It yields the mapping that gets each metric's values.
        """
        self._name_new_optimizers()
        token = _metrics.set(defaultdict(list))
        try:
            with (
                computing_with(self.job.backend),
                layer_norm_by_kernels(),
                seeded_global_rngs(self.job, self.done, first_update),
                np.errstate(all="ignore"),  # the optimizer reports what is not finite
            ):
                yield _metrics.get()
        finally:
            _metrics.reset(token)
        self._agree_on_capture()
        if self._is_first_block:
            self._is_first_block = False
            require_equal_buffers(self.train_mode.modules, self.job.world)
            require_averaged_steps(self.optimizers(), self.job.world)

    @abstractmethod
    def rows_of(self, batch: Any) -> BatchRows:
        """Return which worker gave which rows of a batch."""

    def update(self, batch: BaseBatch) -> dict[str, float]:
        """Have the learner take one gradient step on a batch, and return its metrics.

        Call it within `learning`. Collective.
        """
        token = current_rows.set(self.rows_of(batch))
        try:
            with self.train_mode, remembering_features():
                self.learner.before_update(batch)
                self.train_mode.notice_new_networks()
                metrics = self._update(batch)
        finally:
            current_rows.reset(token)
        values = {key: _add_metric(key, value) for key, value in metrics.items()}
        heartbeat()
        return values

    def statistics(self) -> dict[str, float]:
        self._update.check_again()  # once per epoch
        return super().statistics()

    def _agree_on_capture(self) -> None:
        """If any rank has had to give up graph capture, let all do so, and say why. Collective."""
        if not self._may_replay:
            return
        if obstacle := next(filter(None, self.job.world.allgather(self._update.obstacle)), None):
            self._update.give_up(obstacle)
            self._may_replay = False
            if self.job.world.rank == 0:
                logger.warn(f"updates run without graph capture, which is slower: {obstacle}")

    def write_files(self, folder: Path) -> None:
        for shaper in self.shapers:
            shaper.write_files(folder)

    def _name_new_optimizers(self) -> None:
        """Name each optimizer for the log: `self.low.actor_optimizer` becomes `low/actor`."""
        if self._optimizers_seen == MpiOptimizer.count_made:
            return
        self._optimizers_seen = MpiOptimizer.count_made
        for name, optimizer in self.optimizers().items():
            if isinstance(optimizer, MpiOptimizer) and not optimizer.log_name:
                words = re.findall(r"\w+", re.sub(r"^self|_optimizers?\b", "", name))
                optimizer.log_name = self.job.prefix + "/".join(words)
