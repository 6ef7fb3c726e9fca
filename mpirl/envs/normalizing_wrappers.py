"""Switches off gymnasium's and gym's `NormalizeObservation` and `NormalizeReward`.

Each instance of these wrappers keeps statistics of its own, which no policy file or checkpoint
holds. Workers, tests and a later `mpirl eval` would thus each see the task at another scale. mpirl
takes the raw values instead, and normalizes them with statistics that it shares and saves.
"""

from typing import Any

import numpy as np

from mpirl.envs.layers import Env, is_stock, layers_of
from mpirl.errors import UsageError

# These only move values around, so they treat raw and standardized observations alike.
_REARRANGING = (
    "DelayObservation",
    "DtypeObservation",
    "FilterObservation",
    "FlattenObservation",
    "FrameStack",
    "ReshapeObservation",
    "TimeAwareObservation",
)
_SMALL_VALUES = (-0.75, -0.125, 0.0, 0.5)  # within the bounds of any clip of standardized values


def bypass_normalizers(env: Env) -> list[str]:
    """Switch off an environment's normalizing wrappers, and the clipping wrappers outside them.

    Returns the names of the settings that must be true for mpirl to do their work.
    """
    observations = rewards = False
    for layer in reversed(layers_of(env)):
        if is_stock(layer, "NormalizeObservation") and _keeps_updating(layer):
            observations = True
        elif is_stock(layer, "NormalizeReward"):
            rewards = True
        elif observations and is_stock(layer, "ObservationWrapper"):
            if is_stock(layer, *_REARRANGING):
                continue
            _require_clip(layer, "observation", layer.env.observation_space.shape)
        elif rewards and is_stock(layer, "RewardWrapper"):
            _require_clip(layer, "reward", ())
        else:
            continue
        layer.reset = layer.env.reset
        layer.step = layer.env.step
    needed = {"normalize_observations": observations, "normalize_rewards": rewards}
    return [name for name, is_needed in needed.items() if is_needed]


def _keeps_updating(normalizer: Any) -> bool:
    """Tell whether a normalizing wrapper still updates its statistics. Frozen ones do no harm."""
    return vars(normalizer).get("_update_running_mean", True)


def _require_clip(wrapper: Any, quantity: str, shape: tuple[int, ...] | None) -> None:
    """Refuse a wrapper around a normalizing wrapper, unless it merely clips large values."""
    transform = getattr(wrapper, quantity)
    if shape is not None:
        samples = [np.full(shape, value, np.float32)[()] for value in _SMALL_VALUES]
        if all(np.array_equal(transform(sample.copy()), sample) for sample in samples):
            return
    normalizer = f"Normalize{quantity.title()}"
    raise UsageError(
        f"{type(wrapper).__name__} changes what {normalizer} gives, whose statistics cannot be "
        f"saved with a policy: remove {normalizer}, since mpirl normalizes {quantity}s itself"
    )
