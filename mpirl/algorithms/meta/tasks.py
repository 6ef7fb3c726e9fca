"""What the meta-RL algorithms share: their settings, their task family and its datasets."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import Interval
from torch import nn

from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.stored_data import StoredData
from mpirl.envs.layers import declared_time_limit
from mpirl.envs.making import env_name
from mpirl.envs.stepping import CutEpisodes, FlatEnv
from mpirl.envs.tasks.family import Family
from mpirl.errors import UsageError
from mpirl.mpi.progress import heartbeat
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.samplers import UniformSampler
from mpirl.rollout.episodes import Episode, EpisodeCap
from mpirl.settings import STEPPING, Settings, Width, setting
from mpirl.settings.demonstrations import CloningSettings, DemonstrationSettings
from mpirl.settings.sampling import HindsightSettings, MirrorSettings
from mpirl.storage.state import State

# The off-policy settings that have no meaning where the task is hidden or z is an input.
NOT_FOR_TASKS = (
    MirrorSettings,
    HindsightSettings,
    DemonstrationSettings,
    CloningSettings,
    "relative_goals",
    "goal_quaternion",
    "observe_achieved_goal",
)
BoundedCount = Annotated[int, Interval(ge=1, le=100_000)]


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """Settings of the meta-RL algorithms, which learn to infer a hidden task."""

    latent_size: Width = setting(5, "Size of the latent vector z that stands for the task.")
    meta_batch: BoundedCount = setting(
        16,
        "Number of meta-RL tasks that each gradient update samples, over all workers together.",
        split_over_workers=True,
    )
    context_size: BoundedCount = setting(
        64, "Transitions of a task from which its latent vector z is inferred."
    )
    task_data: str | None = setting(
        None,
        "Offline data for meta-RL, to learn from beside the steps that the run collects: an "
        "episode file with task ids, or a folder of such files.",
        path=True,
        only_with=STEPPING,
    )

    @property
    def tasks_per_worker(self) -> int:
        """The number of tasks that each worker adds to a meta-batch."""
        return math.ceil(self.meta_batch / self.workers)


def family_of(job: Job) -> Family:
    """Return the training and test tasks of a meta-RL job's environment. Raise an error if it lists
    none, or has discrete actions.
    """
    family = Family(job.env.env, env_name(job.settings.env))
    job.require_actions(discrete=False)
    return family


def reserve_contexts(job: Job, settings: TaskSettings, encoder: nn.Module) -> None:
    """Count the memory that the task encoder needs for the contexts of one update."""
    rows = settings.tasks_per_worker * settings.context_size
    reserve_batches(job, rows, encoder, "--meta_batch or --context_size")


def with_ending_episodes(job: Job, family: Family, first_steps: int) -> Job:
    """Return the job with truncated training episodes, if the family's would never end.

    A worker changes its task only between episodes. They get as long as test episodes, or shorter
    if a worker could otherwise not visit each of its tasks within its `first_steps`.
    """
    env, rng = job.env, np.random.default_rng(0)
    if declared_time_limit(env.env) is not None:
        return job
    episode = Episode(env, 0, {"task": family.training[0]}, EpisodeCap(env.env))
    for _ in episode.play(lambda _: env.random_action(rng)):
        heartbeat()
    if not episode.was_cut:
        return job
    cap = job.envs.tester.cap
    cap.note_cut()
    per_task = first_steps // len(family.share(0, job.settings.workers))
    length = min(cap.steps, max(per_task, 2)) if first_steps else cap.steps
    job.notes.append(
        f"episodes never end, so in training each is cut after {length} steps, to change the task"
    )
    return replace(job, envs=job.envs.wrapped(lambda env: CutEpisodes(env, length)))


def _files_in(path: str | None) -> list[Path]:
    """Return the episode files that the setting `task_data` names."""
    if path is None:
        return []
    if not Path(path).is_dir():
        return [Path(path)]
    files = sorted(Path(path).glob("*.npz"))
    if not files:
        raise UsageError(f"task_data: {path} holds no .npz file")
    return files


def require_training_tasks(data: StoredData, family: Family) -> None:
    """Refuse a dataset unless it has rewards, and each of its episodes names a training task."""
    for key in ("task_ids", "rewards"):
        if getattr(data.episodes, key) is None:
            raise UsageError(f"{data.path} lacks the key {key}: record it in a task family")
    for task in np.unique(np.asarray(data.episodes.task_ids)):
        family.require(task, data.path)
        if task not in family.training:
            raise UsageError(f"{data.path} names task {task}, which is held out")


def buffers_by_task(
    files: list[StoredData], tasks: list[int], env: FlatEnv
) -> dict[int, ReplayBuffer]:
    """Return a full buffer of the datasets' transitions for each of `tasks` that has any."""
    parts_by_task = defaultdict(list)  # pairs of a file's episodes and indices of steps in them
    for data in files:
        episodes = data.episodes
        task_of_step = np.asarray(episodes.task_ids)[episodes.episode_of]
        order = np.argsort(task_of_step, kind="stable")
        found, starts = np.unique(task_of_step[order], return_index=True)
        for task, steps in zip(found, np.split(order, starts[1:]), strict=True):
            parts_by_task[int(task)].append((episodes, steps))

    widths = UniformSampler().widths(env.layout.size, env.actions.size)
    buffers = {}
    for task in parts_by_task.keys() & set(tasks):
        parts = parts_by_task[task]
        buffers[task] = ReplayBuffer(sum(len(steps) for _, steps in parts), widths)
        for episodes, steps in parts:
            buffers[task].extend(episodes.transitions(steps), episodes.last[steps])
    return buffers


class TaskData:
    """The offline episodes for meta-RL, loaded from the files that the setting `task_data` names.

    Checkpoints hold the files' checksums, and not their rows.
    """

    def __init__(self, job: Job, family: Family, path: str | None) -> None:
        self._job = job
        self.files = [StoredData(job, str(file), needs_rewards=False) for file in _files_in(path)]
        for data in self.files:
            require_training_tasks(data, family)

    @property
    def is_empty(self) -> bool:
        """Whether the run was given no offline episodes to learn from."""
        return not self.files

    def buffers(self, tasks: list[int]) -> dict[int, ReplayBuffer]:
        """Return a full buffer of stored transitions for each of `tasks` that has any."""
        return buffers_by_task(self.files, tasks, self._job.env)

    def state_dict(self) -> State:
        """Return the checksum of each file, for a checkpoint."""
        return {data.path.name: data.state_dict() for data in self.files}

    def load_state_dict(self, state: State) -> None:
        """Refuse to resume if the files are not those that the checkpoint was trained on."""
        if state.keys() != {data.path.name for data in self.files}:
            raise UsageError("task_data holds other files than when the run began")
        for data in self.files:
            data.load_state_dict(state[data.path.name])
