"""Makes random inputs on which to compare an export with its policy, without an environment."""

import numpy as np

from mpirl.envs.spaces import Leaf
from mpirl.policy.policy import Policy


def random_observations(policy: Policy, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `count` random raw observations, as one batch for each array of the observation.

    They are spread as in training, since far from there every action saturates and would agree
    anyway. Every eighth is far out all the same, to reach the normalizer's clips.
    """
    normalizer = policy.normalizer
    layout = normalizer.layout
    goal_start = normalizer.size - layout.goal_size
    is_outlier = np.arange(count) % 8 == 7
    spread = np.where(is_outlier, 30, 1)[:, None] * normalizer.spread.cpu().numpy()
    inputs = rng.normal(normalizer.shift.cpu().numpy(), spread)
    flat = rng.normal(size=(count, layout.size))
    flat[:, :goal_start] = inputs[:, :goal_start]
    flat[:, layout.desired] = inputs[:, goal_start:]
    if normalizer.rules.relative_goals:
        flat[:, layout.desired] += flat[:, layout.achieved]
    # A policy that remembers appends values to the observation. The last split drops those.
    leaves = policy.layout.leaves
    parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves]), axis=1)[:-1]
    return [_as_leaf_array(leaf, part, rng) for leaf, part in zip(leaves, parts, strict=True)]


def random_transitions(policy: Policy, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return a batch of random transitions, on which to check the export of a stateful policy.

    They are the arguments of `Policy.observe`, with each observation as its arrays.
    """
    obs = random_observations(policy, count, rng)
    next_obs = random_observations(policy, count, rng)
    action = policy.actions.to_env(rng.uniform(-1, 1, (count, policy.actions.size)))
    reward = rng.standard_normal(count, np.float32)
    done = rng.random(count) < 0.5
    return [*obs, action, reward, *next_obs, done]


def _as_leaf_array(leaf: Leaf, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn flat random values into a valid batch of one array of the observation."""
    values = values + (leaf.origin or 0)
    if leaf.is_mask:
        values = rng.random(values.shape) < 0.75
    elif leaf.classes:
        values = leaf.first_class + rng.integers(
            leaf.classes, size=(len(values), len(leaf.classes))
        )
    elif np.issubdtype(leaf.dtype, np.integer):
        values = values.round().clip(np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)
    elif leaf.dtype == "bool":
        values = values > 0.5
    return leaf.unflatten(values).astype(leaf.dtype)
