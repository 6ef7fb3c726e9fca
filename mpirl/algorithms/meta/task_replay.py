"""A PEARL worker's memory. It visits one task at a time, and samples meta-batches."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from mpirl.algorithms.meta.task_buffers import TaskBuffers, joined
from mpirl.envs.stepping import Step
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.storage.state import Declaration, State, Stateful

Infer = Callable[[Rows], tuple[np.ndarray, np.ndarray]]  # a context's mean and variance of z


class TaskReplay(Stateful):
    """A visit takes `prior_steps` with z from the prior, which replace the task's context, and then
    `posterior_steps` with z inferred from that context. The warm-up gives each task one visit of
    the first kind. Episodes are whole.
    """

    saved: ClassVar[Declaration] = ("buffers", "contexts", "task", "visits", "left", "z")

    def __init__(
        self,
        settings: Any,
        tasks: list[int],
        weight: float,
        stored: dict[int, ReplayBuffer],
        sizes: tuple[int, int],
        learned_widths: dict[str, int] | None = None,
    ) -> None:
        """`weight` is that of its samples in the losses. `sizes` are those of an observation and
        an action.
        """
        self.settings, self.tasks, self._weight = settings, tasks, weight
        self.widths, capacity = (
            UniformSampler().widths(*sizes),
            -(-settings.buffer_size // len(tasks)),
        )
        self.buffers = TaskBuffers(capacity, learned_widths or self.widths, stored)
        self._first_steps = -(-settings.start_steps // len(tasks))
        self.contexts = TaskBuffers(settings.prior_steps, self.widths)
        self.task, self.visits, self.z = tasks[0], 0, np.zeros(settings.latent_size, np.float32)
        self.left: dict[str, int] = {}  # the steps of this visit's phases, the present one first
        self._fresh: list[Step] = []

    def begin_episode(self, infer: Infer, rng: np.random.Generator) -> int:
        """Choose the task, and draw the episode's z."""
        self.left = {name: steps for name, steps in self.left.items() if steps > 0}
        if not self.left:
            self._begin_visit(rng)
        mean, variance = np.zeros_like(self.z), np.ones_like(self.z)
        if "prior" not in self.left:
            mean, variance = infer(self._context(self.task, self.settings.context_size, rng))
        self.z = mean + np.sqrt(variance) * rng.standard_normal(len(self.z), np.float32)
        return self.task

    def add(self, step: Step) -> None:
        phase = next(iter(self.left))
        self.left[phase] -= 1
        if phase == "prior":
            self.contexts[self.task].add(**step._asdict())
        self._fresh.append(step)
        self.learn_from(step)

    def learn_from(self, step: Step) -> None:
        self.buffers[self.task].add(**step._asdict())

    def end_episode(self) -> None:
        """Samples are single transitions, so episodes need no marks."""

    def latest(self, count: int, rng: np.random.Generator) -> Rows:
        steps, self._fresh = self._fresh, []
        rewards = np.array([[step.reward] for step in steps], np.float32)
        return {"obs": np.stack([step.obs for step in steps]), "reward": rewards}

    def minibatches(self, count: int, size: int, rng: np.random.Generator) -> Rows:
        """Columns [count, tasks * rows of each, width]. Those of contexts have a prefix."""
        settings = self.settings
        each = settings.tasks_each
        drawn = rng.choice(self.buffers.tasks, count * each)
        tasks, times = np.unique(drawn, return_counts=True)  # one gather for each task
        order = np.argsort(np.argsort(drawn, kind="stable"))
        columns = {}
        for prefix, read, rows in (
            ("", self.buffers.sample, -(-size // each)),
            ("context_", self._context, settings.context_size),
        ):
            parts = joined(
                [read(task, n * rows, rng) for task, n in zip(tasks, times, strict=True)]
            )
            for name, column in parts.items():
                by_task = column.reshape(len(drawn), rows, -1)[order]
                columns[prefix + name] = by_task.reshape(count, each * rows, -1)
        return columns | {"task_weight": np.full_like(columns["reward"], self._weight)}

    def spread_over_stored(self, rng: np.random.Generator) -> Rows:
        """A sample of the datasets, for statistics."""
        count = self.settings.context_size
        parts = [self.buffers.sample(task, count, rng) for task in sorted(self.buffers.stored)]
        return joined(parts or [ReplayBuffer(1, self.widths).take(np.zeros(0, int))])

    def inherit(self, old_replays: Sequence[State]) -> str | None:
        """Add another run's rows of this worker's tasks. Return a line on any that are not kept."""
        are_whole = [self.merge(old) for old in old_replays]
        return (
            None
            if all(are_whole)
            else "not kept, since the tasks are split otherwise: some buffers"
        )

    def merge(self, state: State) -> bool:
        """Add the rows of one old worker, and tell whether all of them were of use."""
        parts = [(getattr(self, name), state.get(name)) for name in ("buffers", "contexts")]
        whole = [old is not None and own.merge(old, self.tasks) for own, old in parts]
        return all(whole)

    def _context(self, task: int, count: int, rng: np.random.Generator) -> Rows:
        """Until a task has been visited, its dataset serves."""
        return (self.contexts if task in self.contexts.own else self.buffers).sample(
            task, count, rng
        )

    def _begin_visit(self, rng: np.random.Generator) -> None:
        settings = self.settings
        if self._first_steps and self.visits < len(self.tasks):
            self.task, self.left = self.tasks[self.visits], {"prior": self._first_steps}
        else:
            self.task = self.tasks[rng.integers(len(self.tasks))]
            self.left = {"prior": settings.prior_steps, "posterior": settings.posterior_steps}
        self.visits += 1
