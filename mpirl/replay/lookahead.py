"""These functions read the steps that follow sampled transitions, as n-step returns need."""

import numpy as np

from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler


def look_ahead(buffer: ReplayBuffer, sampler: UniformSampler, rows: Rows, n: int) -> Rows:
    """Return what n-step returns need: the k <= n steps that start at each sampled transition.

    k is less than n where the episode ends, or is not yet stored further. `n_step_rewards` [B, n]
    holds the steps' rewards and then zeros, and `n_step_count` holds k. `n_step_obs` and
    `n_step_terminated` are the outcome of the k-th step. If the sampler asks for it, `between_obs`
    [B, n - 1, size] begins with the k - 1 observations from `next_obs` on.
    """
    transition_ids = rows["number"]
    later_ids = transition_ids + np.arange(n)  # [B, n]
    end = buffer.episode_range(transition_ids[:, 0])[1][:, None]
    later = sampler.read_ahead(buffer, np.minimum(later_ids, end - 1).ravel(), rows)
    reward, terminated = (later[name].reshape(-1, n) for name in ("reward", "terminated"))
    none_terminated_before = terminated.cumsum(axis=1) == terminated
    is_counted = (later_ids < end) & none_terminated_before
    steps = is_counted.sum(axis=1, keepdims=True)
    last = sampler.following(buffer.take((transition_ids + steps - 1).ravel()), rows)
    columns = {
        "n_step_rewards": reward * is_counted.astype(reward.dtype),
        "n_step_count": steps.astype(np.float32),
        "n_step_obs": last["next_obs"],
        "n_step_terminated": last["terminated"],
    }
    if sampler.contents.n_step_states:
        columns["between_obs"] = later["obs"].reshape(len(transition_ids), n, -1)[:, 1:]
    return columns


def third_state(buffer: ReplayBuffer, sampler: UniformSampler, rows: Rows) -> np.ndarray:
    """Return the observation one step after each sampled `next_obs`, with the sample's goal."""
    transition_ids = rows["number"][:, 0]
    following = np.minimum(transition_ids + 1, buffer.episode_range(transition_ids)[1] - 1)
    return sampler.following(buffer.take(following), rows)["next_obs"]
