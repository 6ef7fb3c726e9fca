"""These functions tell which observations are images, and how their frames are stacked."""

import gymnasium

from mpirl.envs.layers import Env
from mpirl.envs.spaces import ObservationLayout


def image_shape(layout: ObservationLayout) -> tuple[int, ...] | None:
    """Return an observation's shape if it is an image (one uint8 array of 2 to 4 axes), or None."""
    first, *others = layout.leaves
    is_image = not others and first.dtype == "uint8" and not first.classes
    return first.shape if is_image and 2 <= len(first.shape) <= 4 else None


def stacked_frames(env: Env) -> int:
    """Return the number of frames that `FrameStackObservation` puts in an observation.

    It is 1 without that wrapper, or if a later wrapper changes the observation's shape.
    """
    shape = env.observation_space.shape
    while isinstance(env, gymnasium.Wrapper) and env.observation_space.shape == shape:
        if isinstance(env, gymnasium.wrappers.FrameStackObservation):
            return env.stack_size
        env = env.env
    return 1
