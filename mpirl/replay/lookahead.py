"""What follows each transition of a batch within its episode, as n-step returns need it."""

import numpy as np

from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler


def look_ahead(buffer: ReplayBuffer, sampler: UniformSampler, rows: Rows, n: int) -> Rows:
    """The columns of the next k <= n steps, cut where the episode ends or is not yet stored.

    `n_step_rewards` [B, n] holds their rewards and then zeros, and `n_step_count` holds k.
    On request, `between_obs` [B, n - 1, size] begins with the k - 1 observations from
    `next_obs` on.
    """
    numbers = rows["number"]
    ahead, end = numbers + np.arange(n), buffer.episode_range(numbers[:, 0])[1][:, None]
    later = sampler.following(buffer.take_table(np.minimum(ahead, end - 1).ravel()), rows)
    reward, terminated = (later[name].reshape(-1, n) for name in ("reward", "terminated"))
    counts = (ahead < end) & (terminated.cumsum(axis=1) == terminated)
    steps = counts.sum(axis=1, keepdims=True)
    last = sampler.following(buffer.take((numbers + steps - 1).ravel()), rows)
    columns = {
        "n_step_rewards": reward * counts,
        "n_step_count": steps.astype(np.float32),
        "n_step_obs": last["next_obs"],
        "n_step_terminated": last["terminated"],
    }
    if sampler.contents.n_step_states:
        columns["between_obs"] = later["obs"].reshape(len(numbers), n, -1)[:, 1:]
    return columns


def third_state(buffer: ReplayBuffer, sampler: UniformSampler, rows: Rows) -> np.ndarray:
    """The observation after `next_obs`, with the same goal."""
    numbers = rows["number"][:, 0]
    following = np.minimum(numbers + 1, buffer.episode_range(numbers)[1] - 1)
    return sampler.following(buffer.take(following), rows)["next_obs"]
