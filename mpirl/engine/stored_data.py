"""Loads a dataset for a run, checks that it fits the task, and notices if it changes later."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np

from mpirl.datasets.files import checksum, convert_command, load_episodes
from mpirl.datasets.matching import (
    STAND_IN,
    clipping_notes,
    is_same_task,
    match_spaces,
    require_recorded_in,
    with_rewards,
)
from mpirl.engine.job import Job
from mpirl.envs.goals import has_goals
from mpirl.envs.making import env_name
from mpirl.errors import UsageError
from mpirl.storage.state import State


class StoredData:
    """A dataset of episodes, loaded from a file and converted to the run's environment's spaces.

    Checkpoints hold the file's checksum and not its rows, so a resume refuses a changed file.
    """

    def __init__(self, job: Job, path: str, *, needs_rewards: bool = True) -> None:
        """Load a dataset file, and check that it fits the run's environment.

        With `needs_rewards`, rewards that are absent or of another task are computed anew.
        """
        self.path = Path(path)
        name = env_name(job.settings.env)
        episodes = load_episodes(self.path)
        require_recorded_in(episodes, name, path)
        episodes = match_spaces(episodes, job.env, name, path)
        kwargs = job.settings.env_kwargs
        differs = episodes.env and name != STAND_IN and episodes.env_kwargs != kwargs
        is_other_task = differs and not is_same_task(episodes.env_kwargs, kwargs)
        difference = f"{path} was recorded with env_kwargs={episodes.env_kwargs}, not {kwargs}"
        if needs_rewards and (episodes.rewards is None or is_other_task):
            if has_goals(job.env):
                episodes = with_rewards(episodes, job.envs.goal_task)
            elif episodes.rewards is None:
                raise UsageError(f"{path} lacks the key rewards, and {name} cannot compute them")
            else:
                flags = f"--env={name}", f"--env_kwargs={json.dumps(kwargs, default=repr)}"
                raise UsageError(
                    f"{difference}; to use it all the same, run: {convert_command(path, *flags)}"
                )
        elif differs:
            job.notes.append(difference)
        job.notes.extend(clipping_notes(episodes, path))
        self.episodes = episodes
        self._checksum = checksum(self.path)

    @cached_property
    def sparse(self) -> bool:
        """Whether the dataset has rewards, and each of them is 0 or one same negative value."""
        rewards = self.episodes.rewards
        return rewards is not None and bool(np.isin(rewards, (0, rewards.min(initial=0))).all())

    def share(self, worker: int, workers: int, steps: int | None = None) -> range:
        """Return a worker's contiguous shard of `range(steps)`, by default of all transitions."""
        steps = len(self.episodes) if steps is None else steps
        if steps < workers:
            raise UsageError(f"{self.path} has {steps} steps to learn from, for {workers} workers")
        return range(steps * worker // workers, steps * (worker + 1) // workers)

    def state_dict(self) -> State:
        """Return the dataset file's checksum, for a checkpoint."""
        return {"checksum": self._checksum}

    def load_state_dict(self, state: State) -> None:
        """Refuse to resume if the file is not the one that the checkpoint was trained on."""
        if state["checksum"] != self._checksum:
            raise UsageError(f"{self.path} has changed since the run began, so it cannot resume")
