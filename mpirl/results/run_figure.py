"""Plots one run's return, success rate, losses, gradient norm and where its time went."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from mpirl.errors import UsageError
from mpirl.files import Replaceable, always
from mpirl.results.curves import Curve
from mpirl.results.figures import (
    COLOURS,
    MAX_LINE_POINTS,
    columns_for,
    drawing,
    label_axes,
    label_of,
)
from mpirl.results.runs import LoggedRun
from mpirl.results.text import setting_text

PICTURE = "progress.png"
# The keys that hold an epoch's seconds, with their labels in the chart of where the time went.
_ACTIVITIES = {
    "time/learn": "learning",
    "time/env": "collecting",
    "time/test": "testing",
    "time/save": "saving",
    "time/wait": "waiting",
}


def draw_run(
    run: LoggedRun,
    path: Path,
    axis: str,
    keys: Sequence[str] = (),
    smooth: int = 1,
    may_replace: Replaceable = always,
) -> None:
    """Plot and save one run's curves: those of `keys`, or by default scores, losses and times."""
    wanted = {label_of(key): {key: ""} for key in keys} or _default_panels(run)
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
    seconds = {} if keys else _seconds_spent(run, axis)
    count = len(panels) + 1 if seconds else len(panels)
    with drawing(path, count, columns_for(count), may_replace) as (figure, axes):
        figure.suptitle(_title(run))
        for panel, (title, lines) in zip(axes, panels.items(), strict=False):
            _draw_lines(panel, lines, allow_log_scale=not keys)
            label_axes(panel, axis, title)
            panel.set_xlim(right=end or 1)
        figure.align_ylabels(axes[: len(panels)])
        if seconds:
            _draw_times(axes[-1], seconds)


def _seconds_spent(run: LoggedRun, axis: str) -> dict[str, float]:
    """Return the seconds that a run spent on each activity, such as learning or testing."""
    keys = [key for key in _ACTIVITIES if run.has(key)]
    curves = run.curves(keys, [axis]) if keys else {}
    return {_ACTIVITIES[key]: curves[key, axis].y.sum() for key in keys}


def _default_panels(run: LoggedRun) -> dict[str, dict[str, str]]:
    """Choose the default panels of a run's figure: each title, with its keys and legend names."""
    losses = [key for key in run.keys if "loss" in key.lower()]
    panels = {
        "Return": {"test/return": "test", "train/return": "training"},
        "Success rate": {"test/success_rate": "test", "train/success_rate": "training"},
        **{label_of(key): {key: ""} for key in losses[:6]},
        "Gradient norm": {"gradnorm": ""},
    }
    return {
        title: {key: name for key, name in lines.items() if run.has(key)}
        for title, lines in panels.items()
    }


def _title(run: LoggedRun) -> str:
    alg, env, seed = (setting_text(run.params.get(name)) for name in ("alg", "env", "seed"))
    return f"{alg} on {env}, seed {seed}" if run.params else run.name


def _draw_lines(panel: Axes, lines: dict[str, Curve], *, allow_log_scale: bool) -> None:
    """Plot curves in one panel, with their names in the legend. A lone curve has an empty name."""
    for (name, curve), colour in zip(lines.items(), COLOURS, strict=False):
        marker = "o" if len(curve.x) < 3 else ""
        panel.plot(*curve.downsampled(MAX_LINE_POINTS), color=colour, label=name, marker=marker)
    if any(lines):
        panel.legend()
    elif allow_log_scale and 0 < 100 * curve.y.min() < curve.y.max():  # a loss often spans decades
        panel.set_yscale("log")
        panel.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())


def _draw_times(panel: Axes, seconds: dict[str, float]) -> None:
    """Draw a bar chart of a run's seconds in each activity, labelled with percentages."""
    whole = sum(seconds.values()) or 1.0
    bars = panel.barh(list(seconds), list(seconds.values()), height=0.62, color=COLOURS[0])
    panel.bar_label(bars, [f"{part / whole:.0%}" for part in seconds.values()], padding=3)
    panel.set(xlabel="Time spent (s)", xmargin=0.15)
    panel.invert_yaxis()
    panel.grid(False, axis="y")
    panel.tick_params(axis="y", length=0)
