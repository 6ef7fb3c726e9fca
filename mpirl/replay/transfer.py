"""Moves transitions in bulk: from a dataset or a checkpoint into a buffer, and into a dataset."""

from collections.abc import Iterator

import numpy as np

from mpirl.datasets.episodes import (
    VALUES_AT_ONCE,
    Episodes,
    in_declared_type,
    join_episodes,
    with_last_observations,
)
from mpirl.envs.actions import Actions
from mpirl.envs.spaces import ObservationLayout
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.frames import FrameBuffer
from mpirl.replay.samplers import UniformSampler
from mpirl.storage.state import State


def fill(buffer: ReplayBuffer, sampler: UniformSampler, episodes: Episodes, steps: range) -> None:
    for chunk in episodes.chunks(steps):
        buffer.extend(sampler.recorded(episodes, chunk), episodes.last[chunk])
    buffer.end_episode()


def restored(state: State) -> ReplayBuffer:
    """A buffer that holds what a checkpoint does."""
    capacity, widths = max(len(state["table"]), 1), state["widths"]
    if "frames" in state:
        capacity = max(capacity, len(state["frames"]) - state["depth"])
        buffer: ReplayBuffer = FrameBuffer(capacity, widths, state["depth"])
    else:
        buffer = ReplayBuffer(capacity, widths)
    buffer.load_state_dict(state)
    return buffer


def _in_chunks(buffer: ReplayBuffer, most: int) -> Iterator[tuple[Rows, np.ndarray]]:
    """The newest rows, and whether each is the last that is stored of its episode."""
    size = max(1, VALUES_AT_ONCE // buffer.widths["obs"])
    for first in range(max(buffer.oldest, buffer.added - most), buffer.added, size):
        numbers = np.arange(first, min(first + size, buffer.added))
        yield buffer.take(numbers), buffer.episode_range(numbers)[1] == numbers + 1


def merge_buffer(buffer: ReplayBuffer, other: ReplayBuffer) -> None:
    buffer.end_episode()
    for rows, last in _in_chunks(other, buffer.capacity):
        buffer.extend(rows, last)


def as_episodes(buffer: ReplayBuffer, layout: ObservationLayout, actions: Actions) -> Episodes:
    parts = []
    for rows, last in _in_chunks(buffer, len(buffer)):
        terminations = rows["terminated"][:, 0] > 0
        flat = with_last_observations(rows["obs"], rows["next_obs"], last)
        pairs = zip(layout.leaves, layout.split(flat), strict=True)
        part = Episodes(
            layout=layout,
            action_space=actions,
            observations=[in_declared_type(values, leaf.dtype) for leaf, values in pairs],
            actions=actions.to_env(rows["action"]),
            rewards=rows["reward"][:, 0].copy(),
            terminations=terminations,
            truncations=last & ~terminations,
        )
        parts.append(part)
    return join_episodes(parts)
