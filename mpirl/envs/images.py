"""These functions tell which parts of an observation are images, and how frames are stacked."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mpirl.envs.layers import Env
from mpirl.envs.spaces import GOAL_KEYS, MASK_KEY, Leaf, ObservationLayout

_MAX_COLOURS = 4  # a last axis of up to this length holds colours, and not the image's width
# The shortest side of an image: of integers, as a board has; of floats; and of floats without an
# axis of channels, which are more often a table of vectors.
_LEAST_GRID_SIDE, _LEAST_FLOAT_SIDE, _LEAST_TABLE_SIDE = 3, 5, 24
_LEAST_CAMERA_SIDE = 32


class ImageAxes(NamedTuple):
    """The sizes of an image, in the order of its values. Frames and colours are both channels."""

    frames: int
    height: int
    width: int
    colours: int


class Image(NamedTuple):
    """An image within a flat observation."""

    name: str  # for messages
    start: int  # the position of its first value
    axes: ImageAxes
    is_bytes: bool  # whether each value is an integer from 0 to 255

    @property
    def columns(self) -> slice:
        """The slice of a flat observation that holds the image."""
        return slice(self.start, self.start + math.prod(self.axes))

    @property
    def is_camera(self) -> bool:
        """Whether it is large enough to be a picture, where a pixel's position means little."""
        return min(self.axes.height, self.axes.width) >= _LEAST_CAMERA_SIDE


def find_images(env: Env, layout: ObservationLayout) -> list[Image]:
    """List the arrays of an observation that are pictures or grids. Goals never count."""
    images, is_stacked = [], stacked_frames(env) > 1
    for leaf, columns in zip(layout.leaves, layout.slices, strict=True):
        frame_shape = leaf.shape[is_stacked:]
        is_goal = layout.goal_size and leaf.path[0] in GOAL_KEYS
        if leaf.classes or is_goal or not 2 <= len(frame_shape) <= 4:
            continue
        frames, *others = _axes_of(frame_shape)
        axes = ImageAxes(frames * math.prod(leaf.shape[:is_stacked]), *others)
        least = _LEAST_FLOAT_SIDE if len(frame_shape) > 2 else _LEAST_TABLE_SIDE
        if np.dtype(leaf.dtype).kind != "f":
            least = _LEAST_GRID_SIDE
        if min(axes.height, axes.width) >= least:
            images.append(Image(leaf.name, columns.start, axes, _holds_bytes(env, leaf)))
    return images


def sole_uint8_image(layout: ObservationLayout) -> Image | None:
    """Return an observation as an image if it is one uint8 array of 2 to 4 axes, or else None."""
    first, *others = layout.leaves
    if others or first.dtype != "uint8" or first.classes or not 2 <= len(first.shape) <= 4:
        return None
    return Image(first.name, 0, colour_axes(first.shape), is_bytes=True)


def colour_axes(shape: Sequence[int]) -> ImageAxes:
    """Read a shape as ending in height and width, or in those and up to 4 colours."""
    has_colours = len(shape) > 2 and shape[-1] <= _MAX_COLOURS
    *leading, height, width, colours = shape if has_colours else (*shape, 1)
    return ImageAxes(math.prod(leading), height, width, colours)


def _axes_of(shape: Sequence[int]) -> ImageAxes:
    """Read a shape as `colour_axes` does, but for a grid that has many channels after its sides."""
    if len(shape) > 2:
        *leading, first, second, last = shape
        if first == second or (second != last and last < first):
            return ImageAxes(math.prod(leading), first, second, last)
    return colour_axes(shape)


def _holds_bytes(env: Env, leaf: Leaf) -> bool:
    if np.dtype(leaf.dtype).kind == "f":
        return False
    space: Any = reduce(getitem, leaf.path, env.observation_space)  # type: ignore[arg-type]
    is_box = isinstance(space, gymnasium.spaces.Box)
    return not is_box or bool(space.low.min() >= 0 and space.high.max() <= 255)


def stacked_frames(env: Env) -> int:
    """Return the number of frames that `FrameStackObservation` puts in an observation.

    It is 1 without that wrapper, or if a later wrapper changes the observation's shapes.
    """
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.FrameStackObservation):
            return env.stack_size
        if _shapes(env) != _shapes(env.env):
            break
        env = env.env
    return 1


def _shapes(env: Env) -> list[tuple[int, ...]] | None:
    """Return the shapes of an environment's observed arrays but its action mask, if it has any."""
    try:
        leaves = ObservationLayout.of(env.observation_space).leaves
    except ValueError:  # a wrapper is there to replace such a space
        return None
    return [leaf.shape for leaf in leaves if leaf.path != (MASK_KEY,)]
