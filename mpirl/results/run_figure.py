"""The figure of one run: return, success, losses, gradient norm and where the time went."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from mpirl.errors import UsageError
from mpirl.results.curves import Curve
from mpirl.results.figures import COLOURS, MOST_POINTS, columns_for, drawing, label_axes, label_of
from mpirl.results.runs import Run
from mpirl.results.text import printable, shown

PICTURE = "progress.png"
_TIME = "Share of time"
_ACTIVITIES = {
    "time/learn": "learning",
    "time/env": "collecting",
    "time/test": "testing",
    "time/save": "saving",
    "time/wait": "waiting",
}


def draw_run(run: Run, path: Path, axis: str, keys: Sequence[str] = (), smooth: int = 1) -> None:
    """A panel for each of `keys`; without any, those of the usual ones that the run has."""
    wanted = {label_of(key): {key: ""} for key in keys} or _usual_panels(run)
    curves = run.curves([key for lines in wanted.values() for key in lines], [axis], smooth)
    panels = {
        title: {name: curves[key, axis] for key, name in lines.items() if len(curves[key, axis].x)}
        for title, lines in wanted.items()
    }
    panels = {title: lines for title, lines in panels.items() if lines}
    if not panels:
        raise UsageError(
            f"{run.path} has no finite value of {', '.join(keys) or 'a return, success or loss'}; "
            f"choose a --key from {', '.join(run.keys)}"
        )
    end = max(curve.x[-1] for lines in panels.values() for curve in lines.values())
    with drawing(path, len(panels), columns_for(len(panels))) as (figure, places):
        figure.suptitle(_title(run))
        for panel, (title, lines) in zip(places, panels.items(), strict=True):
            (_draw_shares if title == _TIME else _draw_lines)(panel, lines)
            label_axes(panel, axis, title)
            panel.set_xlim(right=end or 1)


def _usual_panels(run: Run) -> dict[str, dict[str, str]]:
    """Each panel's keys, with their names in its legend."""
    losses = [key for key in run.keys if "loss" in key.lower()]
    panels = {
        "Return": {"test/return": "test", "train/return": "training"},
        "Success rate": {"test/success_rate": "test", "train/success_rate": "training"},
        **{printable(key): {key: ""} for key in losses[:6]},
        "Gradient norm": {"gradnorm": ""},
        _TIME: _ACTIVITIES,
    }
    return {
        title: {key: name for key, name in lines.items() if key in run.keys}
        for title, lines in panels.items()
    }


def _title(run: Run) -> str:
    alg, env, seed = (shown(run.params.get(name)) for name in ("alg", "env", "seed"))
    return f"{alg} on {env}, seed {seed}" if run.params else run.name


def _draw_lines(panel: Axes, lines: dict[str, Curve]) -> None:
    for (name, curve), colour in zip(lines.items(), COLOURS, strict=False):
        marker = "o" if len(curve.x) < 3 else ""
        panel.plot(*curve.thinned(MOST_POINTS), color=colour, label=name, marker=marker)
    if any(lines):
        panel.legend()


def _draw_shares(panel: Axes, lines: dict[str, Curve]) -> None:
    """A row's times are those of the stretch that ends at it."""
    x = next(iter(lines.values())).thinned(MOST_POINTS).x
    seconds = np.array([np.interp(x, *curve.thinned(MOST_POINTS)) for curve in lines.values()])
    shares = seconds / np.maximum(seconds.sum(axis=0), 1e-12)
    overall = seconds.sum(axis=1) / max(seconds.sum(), 1e-12)
    labels = [f"{name} {share:.0%}" for name, share in zip(lines, overall, strict=True)]
    panel.stackplot(x, shares, labels=labels, colors=COLOURS, step="pre", linewidth=0)
    panel.set_ylim(0, 1)
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.legend(loc="lower right", reverse=True, frameon=True, framealpha=0.9, edgecolor="none")
