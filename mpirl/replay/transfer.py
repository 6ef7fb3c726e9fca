"""These functions move transitions in bulk between buffers, datasets and checkpoints."""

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
    """Add a range of a dataset's steps to a buffer, in the columns that `sampler` stores."""
    for chunk in episodes.chunks(steps):
        buffer.extend(sampler.recorded(episodes, chunk), episodes.last[chunk])
    buffer.end_episode()


def restored(state: State) -> ReplayBuffer:
    """Build a buffer from its state in a checkpoint, just large enough to hold it."""
    capacity = max(len(state["table"]), 1)
    widths = state["widths"]
    if "frames" in state:
        capacity = max(capacity, len(state["frames"]) - state["depth"])
        buffer: ReplayBuffer = FrameBuffer(capacity, widths, state["images"], state["depth"])
    else:
        buffer = ReplayBuffer(capacity, widths)
    buffer.load_state_dict(state)
    return buffer


def _in_chunks(buffer: ReplayBuffer, newest: int) -> Iterator[tuple[Rows, np.ndarray]]:
    """Yield a buffer's `newest` transitions in chunks, each with a mask of its episodes' ends."""
    size = max(1, VALUES_AT_ONCE // buffer.widths["obs"])
    for first in range(max(buffer.oldest, buffer.added - newest), buffer.added, size):
        transition_ids = np.arange(first, min(first + size, buffer.added))
        yield (
            buffer.take(transition_ids),
            buffer.episode_range(transition_ids)[1] == transition_ids + 1,
        )


def merge_buffer(buffer: ReplayBuffer, other: ReplayBuffer) -> None:
    """Append the transitions of `other` to `buffer`; only the newest if not all fit."""
    buffer.end_episode()
    for rows, last in _in_chunks(other, buffer.capacity):
        buffer.extend(rows, last)


def as_episodes(buffer: ReplayBuffer, layout: ObservationLayout, actions: Actions) -> Episodes:
    """Return a buffer's transitions as a dataset, in the environment's own types and units."""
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
