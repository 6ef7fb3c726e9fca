"""Which observations are images, and how they are arranged."""

import gymnasium

from mpirl.envs.layers import Env
from mpirl.envs.spaces import ObservationLayout


def image_shape(layout: ObservationLayout) -> tuple[int, ...] | None:
    """That of an observation which is one uint8 array of 2 to 4 axes."""
    first, *others = layout.leaves
    is_image = not others and first.dtype == "uint8" and not first.classes
    return first.shape if is_image and 2 <= len(first.shape) <= 4 else None


def stacked_frames(env: Env) -> int:
    """How many frames an observation holds, if gymnasium's wrapper is the last to change it."""
    shape = env.observation_space.shape
    while isinstance(env, gymnasium.Wrapper) and env.observation_space.shape == shape:
        if isinstance(env, gymnasium.wrappers.FrameStackObservation):
            return env.stack_size
        env = env.env
    return 1
