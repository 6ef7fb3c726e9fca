"""The figure of many runs: a line for each group, with a band over its seeds."""

import textwrap
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mpirl.errors import UsageError
from mpirl.results.curves import Curve
from mpirl.results.estimates import interquartile_mean, interval
from mpirl.results.figures import COLOURS, MOST_POINTS, columns_for, drawing, label_axes, label_of
from mpirl.results.groups import Group
from mpirl.results.text import note, shown

_STYLES: list[dict[str, Any]] = [
    {"linestyle": dashes, "color": colour}
    for dashes, colour in product(("-", "--", ":", "-."), COLOURS)
]
_RESAMPLES = 1000
_LEGEND_CHARACTERS = 48  # that fit under one panel


def draw_groups(
    groups: Sequence[Group], path: Path, axis: str, keys: Sequence[str], smooth: int = 1
) -> None:
    """A panel for each key and environment."""
    labels = list(dict.fromkeys(group.label for group in groups))
    if len(labels) > len(_STYLES):
        raise UsageError(
            f"the runs form {len(labels)} groups, and a figure tells only {len(_STYLES)} apart: "
            "name fewer runs, or group them --by fewer settings"
        )
    styles = dict(zip(labels, _STYLES, strict=False))
    envs = list(dict.fromkeys(group.env for group in groups))
    cells = list(product(keys, envs))
    columns = len(envs) if len(keys) > 1 and len(envs) > 1 else columns_for(len(cells))
    with drawing(path, len(cells), columns) as (figure, places):
        panels = dict(zip(cells, places, strict=True))
        for group in groups:
            curves = [run.curves(keys, [axis], smooth) for run in group.runs]
            for key in keys:
                seeds = [its[key, axis] for its in curves if len(its[key, axis].x)]
                if len(seeds) < len(curves):
                    note(f"{group.label}: {len(curves) - len(seeds)} runs have no value of {key}")
                if seeds:
                    _draw_seeds(panels[key, group.env], seeds, styles[group.label])
        for (key, env), panel in panels.items():
            label_axes(panel, axis, label_of(key))
            panel.set_title(env)
        if len(envs) == 1 and len(named := _named_envs(groups)) == 1:
            figure.suptitle(named.pop())
        room = _LEGEND_CHARACTERS * columns
        entries = [textwrap.fill(_entry(label, groups), room) for label in labels]
        figure.legend(
            [Line2D([], [], **styles[label]) for label in labels],
            entries,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.01),
            borderaxespad=0,
            ncols=max(1, room // (max(map(len, entries)) + 8)),
        )


def _named_envs(groups: Sequence[Group]) -> set[str]:
    return {shown(run.params.get("env")) for group in groups for run in group.runs if run.params}


def _entry(label: str, groups: Sequence[Group]) -> str:
    counts = sorted({len(group.runs) for group in groups if group.label == label})
    seeds = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    return f"{label} ({seeds} seed{'s' * (counts != [1])})"


def _draw_seeds(panel: Axes, seeds: list[Curve], style: dict[str, Any]) -> None:
    """Where all seeds have values, their estimate. Beyond that, each one's own thin line."""
    seeds = [curve.thinned(MOST_POINTS) for curve in seeds]
    start, end = max(curve.x[0] for curve in seeds), min(curve.x[-1] for curve in seeds)
    if start <= end:
        x = np.unique(np.clip(np.concatenate([curve.x for curve in seeds]), start, end))
        x = x if len(x) <= MOST_POINTS else np.linspace(start, end, MOST_POINTS)
        scores = np.array([np.interp(x, *curve) for curve in seeds])
        panel.plot(x, interquartile_mean(scores), marker="o" if len(x) == 1 else "", **style)
        if len(seeds) > 1:
            low, high = interval(scores, _RESAMPLES)
            panel.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    for curve in seeds:
        if curve.x[-1] > end:
            x = np.append(max(end, curve.x[0]), curve.x[curve.x > end])
            panel.plot(x, np.interp(x, *curve), linewidth=0.6, alpha=0.6, **style)
