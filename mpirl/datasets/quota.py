"""Decides which episodes `mpirl collect` keeps, and when it has enough or must give up."""

import math
from typing import NamedTuple

import numpy as np

from mpirl.datasets.episodes import Episodes, join_episodes
from mpirl.datasets.files import MAX_UNPACKED_BYTES
from mpirl.envs.actions import Actions
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError

MAX_FAILURES_IN_A_ROW = 200  # with successes_only, collecting gives up after so many
_COPIES = 3  # of a dataset in memory: its episodes, those being played, and all of them joined
_PYTHON_BYTES = 1000  # the Python objects of a step take this while its episode is being played
_REWARD_AND_ENDS_BYTES = 10
# Episodes are joined in blocks of this many, since a short one's array objects outweigh its values.
_JOINED_AT_ONCE = 1000
_SAMPLE_EPISODES = 5  # the size of the whole dataset is estimated from the first so many


class Allowance(NamedTuple):
    """The most steps and episodes that are still to be played for a dataset being recorded."""

    steps: float
    episodes: float
    episode_steps: int  # one more than fits in memory, so that an episode cut there is noticed


class Quota:
    """Gathers recorded episodes for a dataset, until it has the wanted steps or episodes.

    `memory` is the number of bytes that it may use, and `players` the number of ranks, each of
    which holds an episode in progress.
    """

    def __init__(
        self,
        steps: int | None,
        episodes: int | None,
        *,
        successes_only: bool,
        spaces: tuple[ObservationLayout, Actions],
        memory: int,
        players: int = 1,
    ) -> None:
        self._wanted_steps = steps or math.inf
        self._wanted_episodes = episodes or math.inf
        self._successes_only = successes_only
        self._room = min(MAX_UNPACKED_BYTES, memory // _COPIES)
        self._blocks: list[Episodes] = []
        self._recent: list[Episodes] = []
        self._steps = self._count = self._bytes = 0  # of the episodes that were kept
        self._dropped = 0
        self._failures = 0  # since the last episode that was kept
        self._has_seen_success_key = False
        self.given_up = ""  # why collecting stopped before the quota was met, if it did

        layout, actions = spaces
        obs_bytes = sum(np.dtype(x.dtype).itemsize * math.prod(x.shape) for x in layout.leaves)
        action_bytes = actions.dtype.itemsize * math.prod(actions.shape)
        step_bytes = obs_bytes + action_bytes + _REWARD_AND_ENDS_BYTES
        self._longest_episode = memory // _COPIES // players // (step_bytes + _PYTHON_BYTES)
        # Each episode has a step at least, and an observation more than it has steps.
        least = (steps or episodes or 0) * step_bytes + (episodes or 1) * obs_bytes
        if least > self._room:
            raise UsageError(self._too_large(least))

    @property
    def is_met(self) -> bool:
        """Whether the dataset being recorded has the wanted number of steps or episodes."""
        return self._steps == self._wanted_steps or self._count == self._wanted_episodes

    @property
    def is_empty(self) -> bool:
        """Whether no recorded episode has been kept for the dataset yet."""
        return self._count == 0

    def allowance(self) -> Allowance | None:
        """Return the most steps and episodes still to record, or None if recording is over."""
        if self.is_met or self.given_up:
            return None
        if self._successes_only:  # only an episode's end tells whether it counts
            return Allowance(math.inf, math.inf, self._longest_episode + 1)
        steps = self._wanted_steps - self._steps
        episodes = self._wanted_episodes - self._count
        return Allowance(steps, episodes, self._longest_episode + 1)

    def give_up(self, reason: str) -> None:
        """Stop recording early, and store `reason` for the user.

        Only the first reason is stored, and none if the dataset is already complete.
        """
        if not self.is_met:
            self.given_up = self.given_up or reason

    def offer(self, episode: Episodes) -> None:
        """Add a finished episode to the dataset, cut to the steps still wanted, or drop it.

        It is dropped if it failed and only successes are wanted, or if there is no room for it.
        """
        if self.allowance() is None:
            return
        if len(episode) > self._longest_episode:
            self.give_up(
                f"an episode of over {self._longest_episode:,} steps does not fit in memory: "
                "set --max_steps"
            )
        elif self._successes_only and not episode.successes():
            self._drop(episode)
        else:
            wanted = min(len(episode), self._wanted_steps - self._steps)
            self._keep(episode.first(int(wanted)))

    def refuse_if_foreseen_too_large(self) -> None:
        """Stop recording and keep nothing, if the first episodes show the dataset will not fit."""
        wants_more_episodes = _SAMPLE_EPISODES < self._wanted_episodes < math.inf
        if self._count == _SAMPLE_EPISODES and wants_more_episodes:
            size = min(episode.nbytes for episode in self._recent) * self._wanted_episodes
            if size > self._room:
                self.give_up(self._too_large(size))
                self._recent.clear()
                self._steps = self._count = 0

    def episodes(self) -> Episodes:
        """Return all the recorded episodes that were kept, as one dataset."""
        return join_episodes(self._blocks + self._recent)

    def summary(self) -> str:
        """Return a line on how many steps and episodes were recorded, and why if too few."""
        text = f"{self._steps:,} steps in {self._count:,} episodes"
        if self._dropped:
            text += f", without {self._dropped:,} that failed"
        if self.given_up:
            text += f"; that is short, since {self.given_up}"
        return text

    def _drop(self, episode: Episodes) -> None:
        """Count an unsuccessful episode as dropped, and stop recording after too many in a row."""
        self._dropped += 1
        self._failures += 1
        self._has_seen_success_key |= episode.successes() is not None
        if self._failures < MAX_FAILURES_IN_A_ROW:
            return
        if self._has_seen_success_key or self._count:
            self.give_up(f"{MAX_FAILURES_IN_A_ROW} episodes in a row failed")
        else:
            self.give_up(
                "successes_only needs an environment with is_success in its info, "
                f"and {MAX_FAILURES_IN_A_ROW} episodes in a row had none"
            )

    def _keep(self, episode: Episodes) -> None:
        """Add an episode to the dataset, or stop recording if it is invalid or there is no room."""
        try:
            episode = episode.checked("what the environment gave", first_episode=self._count)
        except UsageError as error:
            self.give_up(f"there is a fault in {error}")
            return
        size = episode.nbytes
        if self._bytes + size > self._room:
            self.give_up(f"a dataset holds up to {self._room / 2**30:,.1f} GiB here")
            return
        self._bytes += size
        self._steps += len(episode)
        self._count += 1
        self._failures = 0
        self._recent.append(episode)
        if len(self._recent) == _JOINED_AT_ONCE:
            self._blocks.append(join_episodes(self._recent))
            self._recent.clear()

    def _too_large(self, size: float) -> str:
        """Return the error message for a dataset that is too large, at `size` bytes or more."""
        flag = "--steps" if math.isinf(self._wanted_episodes) else "--episodes"
        limit = "a dataset's limit" if self._room == MAX_UNPACKED_BYTES else "what fits in memory"
        return (
            f"the dataset would take {size / 2**30:,.1f} GiB or more, and {limit} is "
            f"{self._room / 2**30:,.1f} GiB: lower {flag}"
        )
