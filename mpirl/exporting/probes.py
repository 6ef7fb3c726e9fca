"""Inputs on which to compare an export with its policy. They need no environment."""

import numpy as np

from mpirl.envs.spaces import Leaf
from mpirl.nets.policy import Policy


def probe_arrays(policy: Policy, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Spread as in training, since far from there every action saturates and would agree anyway.

    Every eighth is far out all the same, to reach the clips.
    """
    normalizer = policy.normalizer
    layout, goal = normalizer.layout, normalizer.layout.goal_size
    spread = np.where(np.arange(count) % 8 == 7, 30, 1)[:, None] * normalizer.scale.cpu().numpy()
    seen = rng.normal(normalizer.shift.cpu().numpy(), spread)
    flat = rng.normal(size=(count, layout.size))
    flat[:, : normalizer.size - goal] = seen[:, : normalizer.size - goal]
    flat[:, layout.desired] = seen[:, normalizer.size - goal :]
    if normalizer.rules.relative_goals:
        flat[:, layout.desired] += flat[:, layout.achieved]
    leaves = policy.layout.leaves  # a recall adds to the observation, so its own values come first
    parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves]), axis=1)[:-1]
    return [_raw(leaf, part, rng) for leaf, part in zip(leaves, parts, strict=True)]


def probe_step(policy: Policy, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The arguments of `observe`, with each observation as its arrays."""
    obs, next_obs = probe_arrays(policy, count, rng), probe_arrays(policy, count, rng)
    action = policy.actions.to_env(rng.uniform(-1, 1, (count, policy.actions.size)))
    return [
        *obs,
        action,
        rng.standard_normal(count, np.float32),
        *next_obs,
        rng.random(count) < 0.5,
    ]


def _raw(leaf: Leaf, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if leaf.classes:
        values = leaf.first_class + rng.integers(
            leaf.classes, size=(len(values), len(leaf.classes))
        )
    elif np.issubdtype(leaf.dtype, np.integer):
        values = values.round().clip(np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)
    elif leaf.dtype == "bool":
        values = values > 0.5
    return values.reshape(len(values), *leaf.shape).astype(leaf.dtype)
