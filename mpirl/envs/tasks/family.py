"""Reads the training and test tasks of a meta-RL environment (a task family), and provides the base
class of mpirl's own such environments.
"""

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
    """The training and test tasks of a meta-RL environment, and their division among the workers.

    A task is an index that `reset(options={"task": index})` takes.
    """

    def __init__(self, env: Env, name: str = "the environment") -> None:
        if not is_family(env):
            raise UsageError(
                f"{name} is no task family: use one such as mpirl/PointGoal-v0, or give it "
                f"the lists {' and '.join(_LISTS)}, and a reset that takes the option task"
            )
        self.training, self.test = (_indices(env, attribute, name) for attribute in _LISTS)

    def require(self, task: int, source: object) -> None:
        """Raise an error if the environment has no task of this index. `source` names the flag or
        file that asked for it.
        """
        if task not in (known := {*self.training, *self.test}):
            raise UsageError(
                f"{source} names task {task}, but the tasks run from {min(known)} to {max(known)}"
            )

    def share(self, worker: int, workers: int) -> list[int]:
        """Return the training tasks that are assigned to one worker. With more workers than tasks,
        several get the same task.
        """
        parts = min(workers, len(self.training))
        return self.training[worker % parts :: parts]

    def weight(self, worker: int, workers: int) -> float:
        """Return the loss weight of a worker's samples that makes all training tasks count alike.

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
    """A base class for meta-RL environments, which holds each task's hidden parameters and picks a
    task for each episode. Task i has row i of `parameters`.
    """

    np_random: np.random.Generator

    def set_tasks(
        self, training: np.ndarray, held_out: np.ndarray | None, task: int | None, given: Any
    ) -> None:
        """Define the environment's training and test tasks from arrays of their parameters.

        `given` replaces `held_out`, and with neither, the training tasks are tested. `task`
        restricts both lists to that one index.
        """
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
        """Select the new episode's task, and return the `info` for `reset`. It is the task that
        `options` names, or else a random training task.
        """
        task = (options or {}).get("task")
        task = self.np_random.choice(self.training_tasks) if task is None else task
        self.parameter = self.parameters[self._checked(task)]
        return {"task_id": int(task)}

    def _checked(self, task: Any) -> int:
        if not (isinstance(task, Integral) and 0 <= int(task) < len(self.parameters)):
            raise UsageError(f"task must be from 0 to {len(self.parameters) - 1}, not {task!r}")
        return int(task)


def task_stream() -> np.random.Generator:
    """Return a random generator with a fixed seed for drawing task parameters, so that all ranks
    hold the same tasks.
    """
    return np.random.default_rng(0)
