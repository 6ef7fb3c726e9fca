"""The replay of one PEARL worker: which task it collects on, and how it samples meta-batches."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from mpirl.algorithms.meta.task_buffers import TaskBuffers, concatenate_rows
from mpirl.algorithms.meta.tasks import buffers_by_task
from mpirl.engine.job import Job
from mpirl.engine.stored_data import StoredData
from mpirl.envs.stepping import Step
from mpirl.envs.tasks.family import Family
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.storage.state import Declaration, State, Stateful

if TYPE_CHECKING:
    from mpirl.algorithms.meta.pearl import PEARL

# It gets a context, and returns the mean and variance of z.
InferLatent = Callable[[Rows], tuple[np.ndarray, np.ndarray]]


class TaskReplay(Stateful):
    """A PEARL worker's replay buffers for each task, and its schedule of which task to collect on.

    A visit to a task first takes `prior_steps` with the latent task vector z from the prior, which
    replace the task's context. With z inferred from that context, it then takes
    `posterior_context_steps`, which join it, and `posterior_steps`, which do not. The warm-up gives
    each task one visit with z from the prior alone. A phase ends only with an episode.
    """

    saved: ClassVar[Declaration] = ("buffers", "contexts", "task", "visits", "left", "z")

    def __init__(
        self,
        settings: "PEARL",
        tasks: list[int],
        weight: float,
        stored: dict[int, ReplayBuffer],
        sizes: tuple[int, int],
        learned_widths: dict[str, int] | None = None,
    ) -> None:
        """Make empty replay buffers for a worker's `tasks`, beside the offline data in `stored`.

        `weight` is that of its samples in the losses, and `sizes` are those of an observation and
        an action. `learned_widths` gives the columns that the learner samples, if they are not
        those of a step.
        """
        self.settings, self.tasks, self._weight = settings, tasks, weight
        self.widths = UniformSampler().widths(*sizes)
        capacity = math.ceil(settings.buffer_size / len(tasks))
        self.buffers = TaskBuffers(capacity, learned_widths or self.widths, stored)
        self.contexts = TaskBuffers(settings.context_capacity, self.widths)
        self._warm_up_steps = math.ceil(settings.start_steps / len(tasks))  # on each task
        self.task = tasks[0]
        self.visits = 0
        self.z: np.ndarray = np.zeros(settings.latent_size, np.float32)
        self.left: dict[str, int] = {}  # steps left in this visit's phases, the present one first
        self._new_steps: list[Step] = []

    @classmethod
    def of_worker(
        cls, job: Job, settings: "PEARL", family: Family, index: int, files: list[StoredData]
    ) -> "TaskReplay":
        """Make the replay of one worker's share of the tasks, with their steps in the `files`."""
        tasks, env = family.share(index, settings.workers), job.env
        weight, sizes = family.weight(index, settings.workers), (env.layout.size, env.actions.size)
        return cls(settings, tasks, weight, buffers_by_task(files, tasks, env), sizes)

    def begin_episode(self, infer: InferLatent, rng: np.random.Generator) -> int:
        """Choose the next episode's task, draw its latent vector z, and return the task's index."""
        self.left = {name: steps for name, steps in self.left.items() if steps > 0}
        if not self.left:
            self._begin_visit(rng)
        mean, variance = np.zeros_like(self.z), np.ones_like(self.z)
        if "prior" not in self.left:
            mean, variance = infer(self._context(self.task, self.settings.context_size, rng))
        self.z = mean + np.sqrt(variance) * rng.standard_normal(len(self.z), np.float32)
        return self.task

    def add(self, step: Step) -> None:
        """Store a step in the present task's replay buffer. Before a visit's last phase, it also
        joins the context from which PEARL infers the task.
        """
        phase = next(iter(self.left))
        self.left[phase] -= 1
        if phase != "posterior":
            self.contexts[self.task].add(**step._asdict())
        self._new_steps.append(step)
        self.learn_from(step)

    def learn_from(self, step: Step) -> None:
        """Add a step to the replay buffer that the actor and the critics train on."""
        self.buffers[self.task].add(**step._asdict())

    def end_episode(self) -> None:
        """Do nothing at the end of an episode, since this replay samples only single
        transitions.
        """

    def latest(self, count: int, rng: np.random.Generator) -> Rows:
        """Return the observations and rewards collected since the last call, to update the
        normalization statistics.
        """
        steps, self._new_steps = self._new_steps, []
        rewards = np.array([[step.reward] for step in steps], np.float32)
        return {"obs": np.stack([step.obs for step in steps]), "reward": rewards}

    def minibatches(self, count: int, size: int, rng: np.random.Generator) -> Rows:
        """Sample `count` PEARL training batches of about `size` transitions from several tasks,
        with the context transitions from which each task is inferred.

        Each column is [count, tasks * rows per task, width]. The context's column of observations
        is `context_obs`, and so on.
        """
        tasks_per_batch = self.settings.tasks_per_worker
        tasks = rng.choice(self.buffers.tasks, (count, tasks_per_batch))
        columns = _sample_by_task(
            self.buffers.sample, tasks, math.ceil(size / tasks_per_batch), rng
        )
        contexts = _sample_by_task(self._context, tasks, self.settings.context_size, rng)
        columns |= {f"context_{name}": column for name, column in contexts.items()}
        return columns | {"task_weight": np.full_like(columns["reward"], self._weight)}

    def spread_over_stored(self, rng: np.random.Generator) -> Rows:
        """Sample equally many transitions from each task's offline data, to compute normalization
        statistics.
        """
        count = self.settings.context_size
        parts = [self.buffers.sample(task, count, rng) for task in sorted(self.buffers.stored)]
        return concatenate_rows(parts or [ReplayBuffer(1, self.widths).take(np.zeros(0, int))])

    def inherit(self, old_replays: Sequence[State]) -> str | None:
        """Copy an earlier run's transitions of this worker's tasks into the replay buffers. Return
        a message for the user if some could not be kept.
        """
        kept_whole = [self.merge(old) for old in old_replays]
        if all(kept_whole):
            return None
        return "not kept, since the tasks are split otherwise: some buffers"

    def merge(self, state: State) -> bool:
        """Add the saved transitions of one worker of another run, and tell whether all
        were kept.
        """
        kept_whole = [
            name in state and buffers.merge(state[name], self.tasks)
            for name, buffers in (("buffers", self.buffers), ("contexts", self.contexts))
        ]
        return all(kept_whole)

    def _context(self, task: int, count: int, rng: np.random.Generator) -> Rows:
        """Sample the context transitions from which PEARL infers a task. They come from offline
        data until the worker has collected on that task.
        """
        source = self.contexts if task in self.contexts.own else self.buffers
        return source.sample(task, count, rng)

    def _begin_visit(self, rng: np.random.Generator) -> None:
        settings = self.settings
        if self._warm_up_steps and self.visits < len(self.tasks):
            self.task = self.tasks[self.visits]
            self.left = {"prior": self._warm_up_steps}
        else:
            self.task = self.tasks[rng.integers(len(self.tasks))]
            if settings.posterior_context_steps:  # otherwise the prior's steps displace all others
                self.contexts.own.pop(self.task, None)
            phases = {
                "prior": settings.prior_steps,
                "posterior_context": settings.posterior_context_steps,
                "posterior": settings.posterior_steps,
            }
            self.left = {name: steps for name, steps in phases.items() if steps}
        self.visits += 1


def _sample_by_task(
    sample: Callable[[int, int, np.random.Generator], Rows],
    tasks: np.ndarray,
    rows: int,
    rng: np.random.Generator,
) -> Rows:
    """Sample `rows` transitions for each entry of `tasks` [batches, tasks per batch].

    Each column of the result is [batches, tasks per batch * rows, width].
    """
    # For speed, each distinct task is sampled once, and the rows are then put in the drawn order.
    distinct, repeats = np.unique(tasks, return_counts=True)
    parts = [sample(task, n * rows, rng) for task, n in zip(distinct, repeats, strict=True)]
    order = np.argsort(np.argsort(tasks.ravel(), kind="stable"))
    columns = {}
    for name, column in concatenate_rows(parts).items():
        by_task = column.reshape(tasks.size, rows, -1)[order]
        columns[name] = by_task.reshape(len(tasks), tasks.shape[1] * rows, -1)
    return columns
