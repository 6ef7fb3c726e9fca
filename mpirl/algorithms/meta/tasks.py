"""What the algorithms on task families share: settings, and datasets for their tasks."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import Interval

from mpirl.engine.job import Job
from mpirl.engine.stored_data import StoredData
from mpirl.envs.layers import declared_time_limit
from mpirl.envs.making import env_name
from mpirl.envs.tasks.family import Family
from mpirl.errors import UsageError
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.samplers import UniformSampler
from mpirl.settings import Settings, Width, setting
from mpirl.settings.demonstrations import CloningSettings, DemonstrationSettings
from mpirl.settings.sampling import HindsightSettings, MirrorSettings
from mpirl.storage.state import State

# Of SAC's settings, those that have no meaning where the task is hidden or z is an input.
NOT_FOR_TASKS = (
    MirrorSettings,
    HindsightSettings,
    DemonstrationSettings,
    CloningSettings,
    "relative_goals",
    "observe_achieved_goal",
)
Many = Annotated[int, Interval(ge=1, le=100_000)]


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """Settings of the algorithms that learn to infer a hidden task."""

    latent_size: Width = setting(5, "Size of z, which stands for the task.")
    meta_batch: Many = setting(
        16, "Tasks in an update, of all workers together.", split_over_workers=True
    )
    context_size: Many = setting(64, "Transitions of a task from which z is inferred.")
    task_data: str | None = setting(
        None, "An episode file with task ids, or a folder of them, to fill the buffers.", path=True
    )

    @property
    def tasks_each(self) -> int:
        """A worker's share of the meta-batch."""
        return -(-self.meta_batch // self.workers)


def family_of(job: Job) -> Family:
    family = Family(job.env.env, env_name(job.settings.env))
    job.require_actions(discrete=False)
    if declared_time_limit(job.env.env) is None:
        job.notes.append("no time limit, and a worker stays on its task until an episode ends")
    return family


class TaskData:
    """Episodes of training tasks. Checkpoints hold their checksums, and not their rows."""

    def __init__(self, job: Job, family: Family, path: str | None) -> None:
        files = [] if path is None else [Path(path)]
        if files and files[0].is_dir() and not (files := sorted(files[0].glob("*.npz"))):
            raise UsageError(f"task_data: {path} holds no .npz file")
        self._job, self._files = job, [StoredData(job, str(f), needs_rewards=False) for f in files]
        for data in self._files:
            for key in ("task_ids", "rewards"):
                if getattr(data.episodes, key) is None:
                    raise UsageError(f"{data.path} lacks the key {key}")
            for task in np.unique(np.asarray(data.episodes.task_ids)):
                family.require(task, data.path)
                if task not in family.training:
                    raise UsageError(f"{data.path} names task {task}, which is held out")

    def buffers(self, tasks: list[int]) -> dict[int, ReplayBuffer]:
        """Of those of these tasks that have episodes, each as large as they are."""
        env, parts = self._job.env, defaultdict(list)
        for episodes in (data.episodes for data in self._files):
            assert episodes.task_ids is not None
            of_step = episodes.task_ids[episodes.episode_of]
            order = np.argsort(of_step, kind="stable")
            found, firsts = np.unique(of_step[order], return_index=True)
            for task, steps in zip(found, np.split(order, firsts[1:]), strict=True):
                parts[int(task)].append((episodes, steps))
        widths, buffers = UniformSampler().widths(env.layout.size, env.actions.size), {}
        for task in parts.keys() & set(tasks):
            buffers[task] = ReplayBuffer(sum(len(steps) for _, steps in parts[task]), widths)
            for episodes, steps in parts[task]:
                buffers[task].extend(episodes.transitions(steps), episodes.last[steps])
        return buffers

    def state_dict(self) -> State:
        return {data.path.name: data.state_dict() for data in self._files}

    def load_state_dict(self, state: State) -> None:
        if state.keys() != {data.path.name for data in self._files}:
            raise UsageError("task_data holds other files than when the run began")
        for data in self._files:
            data.load_state_dict(state[data.path.name])
