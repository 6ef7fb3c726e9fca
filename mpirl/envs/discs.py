"""Renders the environments that take place in a 2D plane, with everything as coloured discs."""

from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw

PIXELS = 400
GOAL, OBJECT, ROBOT = "#f4b6b0", "#30343c", "#3b7dd8"  # colours
Disc = tuple[np.ndarray, float, str]  # centre, radius, colour


class Plane(gymnasium.Env[Any, Any]):
    """A base for environments in a plane, which renders the discs that a subclass lists."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    extent: float  # from the middle of the picture to its edge

    def discs(self) -> Iterable[Disc]:
        """Return the centre, radius and colour of each disc to render. Later ones lie on top."""
        raise NotImplementedError

    def render(self) -> Any:
        """Render the 2D scene of coloured discs as an RGB array."""
        picture = Image.new("RGB", (PIXELS, PIXELS), "#f6f6f2")
        scale = PIXELS / 2 / self.extent  # pixels per unit of length
        for centre, radius, colour in self.discs():
            middle = PIXELS / 2 + scale * centre * [1, -1]  # a picture's y points down
            reach = scale * radius
            ImageDraw.Draw(picture).ellipse([*middle - reach, *middle + reach], colour)
        return np.array(picture)
