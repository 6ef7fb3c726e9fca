"""What makes an environment a task family, and the part that mpirl's own families share."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from mpirl.envs.layers import Env
from mpirl.errors import UsageError

_LISTS = "training_tasks", "test_tasks"
MAX_TASKS = 100_000


def is_family(env: Env) -> bool:
    """Tell whether an environment lists training and test tasks, as meta-RL needs."""
    return all(map(env.has_wrapper_attr, _LISTS))


class Family:
    """The indices that `reset(options={"task": index})` takes."""

    def __init__(self, env: Env, name: str = "the environment") -> None:
        if not is_family(env):
            raise UsageError(
                f"{name} is no task family: use one such as mpirl/PointGoal-v0, or give it "
                f"the lists {' and '.join(_LISTS)}, and a reset that takes the option task"
            )
        self.training, self.test = (_indices(env, attribute, name) for attribute in _LISTS)

    def require(self, task: int, source: object) -> None:
        """Refuse a task number that the family lacks. `source` says what named it."""
        if task not in (known := {*self.training, *self.test}):
            raise UsageError(
                f"{source} names task {task}, but the tasks run from {min(known)} to {max(known)}"
            )

    def share(self, worker: int, workers: int) -> list[int]:
        """A worker's training tasks. With more workers than tasks, several have the same."""
        parts = min(workers, len(self.training))
        return self.training[worker % parts :: parts]

    def weight(self, worker: int, workers: int) -> float:
        """The weight of a worker's samples in a loss, which makes all tasks count the same.

        Workers draw equally many samples, but may have unequal numbers of tasks, or share a task
        with unequal numbers of others. The mean of the weights is 1.
        """
        parts = min(workers, len(self.training))
        workers_with_these_tasks = len(range(worker % parts, workers, parts))
        share_of_tasks = len(self.share(worker, workers)) / len(self.training)
        return workers * share_of_tasks / workers_with_these_tasks


def _indices(env: Env, attribute: str, name: str) -> list[int]:
    tasks = env.get_wrapper_attr(attribute)
    fits = isinstance(tasks, Sequence | np.ndarray) and 0 < len(tasks) <= MAX_TASKS
    if not (fits and all(isinstance(task, Integral) for task in tasks)):
        raise UsageError(f"the {attribute} of {name} must list 1 to {MAX_TASKS:,} whole numbers")
    return [*map(int, tasks)]


class HiddenTasks:
    """A base for environments. Task i has row i of `parameters`."""

    np_random: np.random.Generator

    def set_tasks(
        self, training: np.ndarray, held_out: np.ndarray | None, task: int | None, given: Any
    ) -> None:
        """`given` replaces `held_out`. With neither, the training tasks are tested."""
        if given is not None:
            held_out = np.array(given, dtype=float)
            if held_out.shape[1:] != training.shape[1:] or not held_out.ndim or not held_out.size:
                raise ValueError(f"test_parameters must be a list like {training[:2].tolist()}")
        self.training_tasks = self.test_tasks = range(len(training))
        self.parameters = training
        if held_out is not None:
            self.parameters = np.concatenate([training, held_out])
            self.test_tasks = range(len(training), len(self.parameters))
        if task is not None:
            self.training_tasks = self.test_tasks = range(self._checked(task), task + 1)

    def choose_task(self, options: Any) -> dict[str, int]:
        """Unless one is named, it is a random training task. Returns the reset's `info`."""
        task = (options or {}).get("task")
        task = self.np_random.choice(self.training_tasks) if task is None else task
        self.parameter = self.parameters[self._checked(task)]
        return {"task_id": int(task)}

    def _checked(self, task: Any) -> int:
        if not (isinstance(task, Integral) and 0 <= int(task) < len(self.parameters)):
            raise UsageError(f"task must be from 0 to {len(self.parameters) - 1}, not {task!r}")
        return int(task)


def task_stream() -> np.random.Generator:
    """Private, and the same in every process, so that all ranks hold the same tasks."""
    return np.random.default_rng(0)
