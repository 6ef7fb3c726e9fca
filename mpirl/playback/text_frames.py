"""A picture of what a text environment prints, with its terminal colours."""

import math
import re
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

_CELL = (15, 28)  # pixels of one character
_LEAST, _MOST = (16, 8), (160, 60)  # columns and rows
_CODE = re.compile(r"\x1b\[([\d;]*)([A-Za-z])")
_PALETTE = ("#555555", "#D8453C", "#3FA650", "#D9B030", "#4A80E0", "#B45FC9", "#35AEB8", "#FFFFFF")
_INK, _PAPER = "#DDDDDD", "#181A1F"


def text_frame(text: str) -> np.ndarray:
    lines = _CODE.sub("", text).expandtabs().rstrip().split("\n")
    # In steps of 4, so that a status line which comes and goes seldom changes the size.
    columns, rows = (
        min(max(4 * math.ceil(needed / 4), least), most)
        for needed, least, most in zip(
            (max(map(len, lines)), len(lines)), _LEAST, _MOST, strict=True
        )
    )
    width, height = _CELL
    image = Image.new("RGB", ((columns + 2) * width, (rows + 1) * height), _PAPER)
    pen, ink, paper, column, row = ImageDraw.Draw(image), _INK, _PAPER, 0, 0
    for token in re.finditer(f"{_CODE.pattern}|.", text, re.DOTALL):
        if token[2] == "m":
            ink, paper = _colours(token[1], ink, paper)
        elif token[0] == "\n":
            column, row = 0, row + 1
        elif token[0] == "\t":
            column += 8 - column % 8
        elif token[0].isprintable():
            x, y = (column + 1) * width, (row + 0.5) * height
            pen.rectangle((x, y, x + width - 1, y + height - 1), paper)
            pen.text((x, y), token[0], ink, _font())
            column += 1
    return np.asarray(image)


def _colours(codes: str, ink: str, paper: str) -> tuple[str, str]:
    for code in (int(part or 0) for part in codes.split(";")):
        kind, colour = divmod(code, 10)
        if code == 0:
            ink, paper = _INK, _PAPER
        elif kind in (3, 9):
            ink = _PALETTE[colour] if colour < 8 else _INK
        elif kind in (4, 10):
            paper = _PALETTE[colour] if colour < 8 else _PAPER
    return ink, paper


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), 24)
