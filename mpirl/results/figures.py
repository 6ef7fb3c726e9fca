"""The plotting code that all figures share: the style, the grid of panels, the axes and saving."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from mpirl.errors import UsageError
from mpirl.files import SIGNATURE, Replaceable, always, writing
from mpirl.results.keys import EPISODES, SECONDS, STEPS, normalized
from mpirl.results.text import printable

SUFFIXES = (".png", ".svg", ".pdf")
MAX_LINE_POINTS = 250  # of a line; longer logs are averaged down to it
MAX_PANELS = 36
# Okabe and Ito's colours, which readers with any common colour blindness tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_PANEL_INCHES = (3.6, 2.7)
_STYLE: dict[str, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "figure.titlesize": 11,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.xmargin": 0,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.linewidth": 1.6,
    "savefig.dpi": 170,
    "savefig.bbox": "tight",
    "text.parse_math": False,  # a $ in a run's name is no formula
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
}
_LABELS = {
    STEPS: "Environment steps",
    SECONDS: "Wall time (s)",
    EPISODES: "Training episodes",
    "test/return": "Test return",
    "test/success_rate": "Test success rate",
    "train/return": "Training return",
    "train/success_rate": "Training success rate",
    "loss/actor": "Actor loss",
    "loss/critic": "Critic loss",
    "loss/value": "Value loss",
}


@contextmanager
def drawing(
    path: Path, panels: int, columns: int, may_replace: Replaceable = always
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a new figure and its panels, then save it to `path`. pyplot's state is left alone."""
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"cannot write a figure as {path.name}: use {', '.join(SUFFIXES)}")
    if panels > MAX_PANELS:
        raise UsageError(f"{panels} panels are too many for one figure; the most is {MAX_PANELS}")
    rows = math.ceil(panels / columns)
    width, height = _PANEL_INCHES
    with style.context(["default", _STYLE]):
        figure = Figure((width * columns, height * rows + 0.3), layout="constrained")
        yield figure, [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
        kind = path.suffix[1:].lower()
        # The names that mpirl chooses end in .png, and there it replaces only its own pictures.
        metadata = {"Software": SIGNATURE} if kind == "png" else None
        with writing(path, may_replace) as file:
            figure.savefig(file, format=kind, metadata=metadata)


def columns_for(panels: int) -> int:
    """Return the number of columns in a figure's grid of panels: up to 3, but 2 for four panels."""
    return 2 if panels == 4 else min(panels, 3)


def label_of(key: str) -> str:
    """Return the words that label a logged key on an axis."""
    return _LABELS.get(normalized(key), printable(key))


def label_axes(panel: Axes, axis: str, y_label: str) -> None:
    """Label a panel whose x axis is the key `axis`, and set ticks and limits that suit it."""
    panel.set(xlabel=label_of(axis), ylabel=y_label)
    panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if axis == STEPS:
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    if axis in (STEPS, SECONDS):
        panel.set_xlim(left=0)
    if y_label.lower().endswith("success rate"):
        panel.set_ylim(-0.03, 1.03)
