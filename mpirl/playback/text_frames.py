"""Draws the output of a text environment as a picture, with its terminal colours."""

import math
import re
from functools import cache

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

_CELL = (15, 28)  # pixels of one character
_CODE = re.compile(r"\x1b\[([\d;]*)([A-Za-z])")
_PALETTE = ("#555555", "#D8453C", "#3FA650", "#D9B030", "#4A80E0", "#B45FC9", "#35AEB8", "#FFFFFF")
_INK, _PAPER = "#DDDDDD", "#181A1F"


def text_frame(text: str) -> np.ndarray:
    """Draw text with ANSI colour codes as a terminal would, shape [height, width, 3]."""
    lines = _CODE.sub("", text).expandtabs().rstrip().split("\n")
    columns = _cells_for(max(map(len, lines)), least=16, most=160)
    rows = _cells_for(len(lines), least=8, most=60)
    width, height = _CELL
    image = Image.new("RGB", ((columns + 2) * width, (rows + 1) * height), _PAPER)
    pen = ImageDraw.Draw(image)
    ink = _INK
    paper = _PAPER
    column = 0
    row = 0
    for token in re.finditer(f"{_CODE.pattern}|.", text, re.DOTALL):
        if token[2] == "m":
            ink, paper = _colours(token[1], ink, paper)
        elif token[0] == "\n":
            column = 0
            row = row + 1
        elif token[0] == "\t":
            column += 8 - column % 8
        elif token[0].isprintable():
            x = (column + 1) * width
            y = (row + 0.5) * height
            pen.rectangle((x, y, x + width - 1, y + height - 1), paper)
            pen.text((x, y), token[0], ink, _font())
            column += 1
    return np.asarray(image)


def _cells_for(needed: int, least: int, most: int) -> int:
    """Return a text picture's width or height in characters, within `least` and `most`.

    It is rounded up to a multiple of 4, so that a passing status line seldom changes the size.
    """
    return min(max(4 * math.ceil(needed / 4), least), most)


def _colours(codes: str, ink: str, paper: str) -> tuple[str, str]:
    """Apply ANSI colour codes, and return the new colours of the text and its background."""
    for code in (int(part or 0) for part in codes.split(";")):
        kind, colour = divmod(code, 10)
        if code == 0:
            ink = _INK
            paper = _PAPER
        elif kind in (3, 9):
            ink = _PALETTE[colour] if colour < 8 else _INK
        elif kind in (4, 10):
            paper = _PALETTE[colour] if colour < 8 else _PAPER
    return ink, paper


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSansMono.ttf", 24)
