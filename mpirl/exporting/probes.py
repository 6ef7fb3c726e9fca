"""Observations on which to compare an export with its policy. They need no environment."""

import numpy as np

from mpirl.envs.spaces import Leaf
from mpirl.nets.policy import Policy


def probe_arrays(policy: Policy, count: int) -> list[np.ndarray]:
    """Spread as in training, since far from there every action saturates and would agree anyway.

    Every eighth is far out all the same, to reach the clips.
    """
    normalizer, rng = policy.normalizer, np.random.default_rng(count)
    layout, goal = normalizer.layout, normalizer.layout.goal_size
    spread = np.where(np.arange(count) % 8 == 7, 30, 1)[:, None] * normalizer.scale.cpu().numpy()
    seen = rng.normal(normalizer.shift.cpu().numpy(), spread)
    flat = rng.normal(size=(count, layout.size))
    flat[:, : normalizer.size - goal] = seen[:, : normalizer.size - goal]
    flat[:, layout.desired] = seen[:, normalizer.size - goal :]
    if normalizer.rules.relative_goals:
        flat[:, layout.desired] += flat[:, layout.achieved]
    parts = np.split(flat, np.cumsum([leaf.size for leaf in layout.leaves])[:-1], axis=1)
    return [_raw(leaf, part, rng) for leaf, part in zip(layout.leaves, parts, strict=True)]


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
