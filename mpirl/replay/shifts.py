"""Augments replayed camera images by shifting them a few pixels at random (Yarats et al. 2021)."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpirl.envs.images import Image
from mpirl.replay.buffer import Rows

_SIDE_PER_PIXEL = 21  # DrQ shifts images of 84 pixels by up to 4
_SHIFTED = "obs", "next_obs", "n_step_obs"


@dataclass(frozen=True)
class RandomShift:
    """A random shift of one image by up to `pixels` along each axis, which repeats its edges."""

    image: Image
    pixels: int

    @classmethod
    def of(cls, image: Image, pixels: int | None) -> "RandomShift":
        """Return the shift by so many pixels, or by default that which suits the image."""
        side = min(image.axes.height, image.axes.width)
        default = round(side / _SIDE_PER_PIXEL) if image.is_camera else 0
        return cls(image, min(default if pixels is None else pixels, side))

    def apply(self, rows: Rows, rng: np.random.Generator) -> None:
        """Shift the image in each observation of a sample, in place and each on its own."""
        axes, columns, margin = self.image.axes, self.image.columns, (self.pixels,) * 2
        for obs in (rows[name] for name in _SHIFTED if name in rows):
            images = obs[:, columns].reshape(len(obs), *axes)
            padded = np.pad(images, ((0, 0), (0, 0), margin, margin, (0, 0)), mode="edge")
            windows = sliding_window_view(padded, axes, axis=(1, 2, 3, 4))
            down, right = rng.integers(2 * self.pixels + 1, size=(2, len(obs)))
            obs[:, columns] = windows[np.arange(len(obs)), 0, down, right, 0].reshape(len(obs), -1)
