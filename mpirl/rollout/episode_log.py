"""Reports a worker's training episodes to the logger and to its per-episode monitor file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mpirl import logger
from mpirl.envs.stepping import Step
from mpirl.envs.vector import RowSteps
from mpirl.logger.monitor import MonitorFile
from mpirl.storage.state import State, Stateful


class EpisodeLog(Stateful):
    """Tracks and logs the return, length and success of one worker's training episodes."""

    saved = (
        "episodes",
        "length",
        "episode_return",
        "_monitor_bytes",
        "_action_sums",
        "reports_success",
        "_silent_episodes",
    )
    _monitor: MonitorFile | None = None

    def __init__(
        self, env_name: str, action_size: int, info_keywords: Sequence[str], prefix: str = ""
    ) -> None:
        """Start the statistics of one worker's training episodes.

        A training stage before the last gives a `prefix` for its keys, and gets no monitor file.
        """
        self._prefix = prefix
        self._writer = self  # the log whose monitor file gets the episodes
        self._env_name = env_name
        self._info_keywords = tuple(info_keywords)
        self._monitor_bytes: int | None = None
        self._action_sums = np.zeros((3, action_size))  # of 1, the action and its square
        self.episodes = self.length = 0
        self.episode_return = 0.0
        self.reports_success = False  # whether any step has said anything about success
        self._silent_episodes = 0  # those of this epoch whose last step said nothing about it
        self.ended: list[tuple[float, int]] | None = None  # if set, it gets returns and lengths

    def open(self, path: Path, shared_with: "EpisodeLog | None" = None) -> None:
        """Open the monitor file, which gets a line for each episode of the last stage.

        If it is `shared_with` another log, whose file is open, new episodes go there.
        """
        self._writer = shared_with or self
        # A file from a launch on other ranks is opened too, which cuts it back to the checkpoint.
        if not self._prefix and (self._writer is self or self._monitor_bytes is not None):
            columns = self._info_keywords
            self._monitor = MonitorFile(path, self._env_name, columns, self._monitor_bytes)

    def begin_episode(self) -> None:
        """Start counting a new episode's length and return."""
        self.length = 0
        self.episode_return = 0.0

    def add(self, step: Step) -> None:
        """Add a step to the episode's return and length, and log the episode if it ends."""
        self.length += 1
        self.episode_return += step.reward
        self._action_sums += step.action ** np.arange(3)[:, None]
        self._read_info(step)
        if step.ends_episode:
            self._end_episode(step)

    def add_steps(self, steps: RowSteps) -> None:
        """Add a vector environment's steps in this worker's row, with all their episodes."""
        self._action_sums += (steps.action[steps.is_real, None] ** np.arange(3)[:, None]).sum(
            axis=0
        )
        real = np.flatnonzero(steps.is_real)
        for index in real if self._info_keywords else real[-1:]:
            self._read_info(steps.step(index))
        start = 0
        for end in [*np.flatnonzero(steps.terminated | steps.truncated), None]:
            part = slice(start, None if end is None else end + 1)
            self.length += int(np.count_nonzero(steps.is_real[part]))
            self.episode_return += float(steps.reward[part].sum())
            if end is not None:
                self._end_episode(steps.step(end))
                self.begin_episode()
                start = end + 1

    def _read_info(self, step: Step) -> None:
        if not self.reports_success:
            self.reports_success = step.success is not None
        for key in self._info_keywords:
            value = np.asarray(step.info.get(key))
            if value.dtype.kind in "biuf":
                logger.logkv_mean(f"info/{key}", float(value.mean()))

    def take_action_sums(self) -> np.ndarray:
        """Return the actions' count, sum and sum of squares since the last call, [3, size]."""
        sums = self._action_sums
        self._action_sums = np.zeros_like(self._action_sums)
        return sums

    def end_epoch(self, *, task_reports_success: bool) -> None:
        """Count episodes that reported no success as failures, if the task ever reports it."""
        if task_reports_success:
            logger.logkv_mean(f"{self._prefix}train/success_rate", 0.0, self._silent_episodes)
        self._silent_episodes = 0

    def close(self) -> None:
        """Close the monitor file."""
        if self._monitor is not None:
            self._monitor.close()

    def state_dict(self) -> State:
        """Return the episode statistics and the monitor file's size, for a checkpoint.

        A resume cuts the file back to that size.
        """
        if self._monitor is not None:
            self._monitor_bytes = self._monitor.size()
        return super().state_dict()

    def _end_episode(self, last: Step) -> None:
        self.episodes += 1
        if self.ended is not None:
            self.ended.append((self.episode_return, self.length))
        logger.logkv_mean(f"{self._prefix}train/return", self.episode_return)
        logger.logkv_mean(f"{self._prefix}train/length", self.length)
        if last.success is None:
            self._silent_episodes += 1
        else:
            self.reports_success = True
            logger.logkv_mean(f"{self._prefix}train/success_rate", last.success)
        if monitor := self._writer._monitor:
            extras = {key: last.info[key] for key in self._info_keywords if key in last.info}
            last.info["episode"] = monitor.write(self.episode_return, self.length, extras)
