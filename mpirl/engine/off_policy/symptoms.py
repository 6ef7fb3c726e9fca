"""Looks in an off-policy run's replay buffers and Q-values for the reason why it did not learn."""

from collections.abc import Sequence

import numpy as np

from mpirl.mpi.world import World
from mpirl.replay.replay import Replay
from mpirl.replay.samplers import HindsightSampler

_EPISODES_LOOKED_AT = 500  # by each worker
_HARDLY = 0.1  # of the episodes
_BEYOND_POSSIBLE = 3  # as a factor on the largest possible return; entropy bonuses add to that


def goal_stays_put(replays: Sequence[Replay], world: World) -> str | None:
    """Say so if the achieved goal hardly ever moves within an episode. Collective."""
    counts = np.zeros(2)  # of episodes, and of those in which it moved
    for replay in replays:
        buffer, sampler = replay.buffer, replay.sampler
        if isinstance(sampler, HindsightSampler) and len(buffer):
            ids = np.linspace(buffer.oldest, buffer.added - 1, _EPISODES_LOOKED_AT).astype(int)
            starts = np.unique(buffer.episode_range(ids)[0])
            counts += np.array([len(starts), sampler.still_moves(buffer, starts).sum()])
    episodes, moved = world.allreduce(counts)
    if moved < _HARDLY * episodes:
        return (
            f"the achieved goal hardly moves: it did in {moved:.0f} of {episodes:.0f} episodes, "
            "so hindsight has little to learn from"
        )
    return None


def values_diverged(
    replays: Sequence[Replay], world: World, mean_q: float, return_per_reward: float
) -> str | None:
    """Say so if the mean Q-value is far beyond any return that the rewards allow. Collective.

    `return_per_reward` is the value, in the critics' units, of a reward of 1 that goes on for ever.
    """
    largest = np.zeros(1)
    for replay in replays:
        buffer, sampler = replay.buffer, replay.sampler
        rewards = buffer.take_part(np.arange(buffer.oldest, buffer.added), "reward", slice(None))
        largest[0] = np.abs(rewards).max(initial=largest[0])
        if isinstance(sampler, HindsightSampler) and sampler.progress_reward.any():
            return_per_reward = 0  # the stored rewards lack that part, and so bound nothing
    possible = world.allreduce(largest, "max").item() * return_per_reward
    if possible and not abs(mean_q) <= _BEYOND_POSSIBLE * possible:
        return f"Q diverged: test/mean_Q is {mean_q:.3g}, and no return can exceed {possible:.3g}"
    return None
