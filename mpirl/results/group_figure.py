"""Plots the learning curves of many runs: a line per experiment, with a band over its seeds."""

import textwrap
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mpirl.errors import UsageError
from mpirl.files import Replaceable, always
from mpirl.results.curves import Curve
from mpirl.results.estimates import confidence_interval, interquartile_mean
from mpirl.results.figures import (
    COLOURS,
    MAX_LINE_POINTS,
    columns_for,
    drawing,
    label_axes,
    label_of,
)
from mpirl.results.groups import RunGroup, env_names
from mpirl.results.text import note

# A line style for each group: first all colours, then all colours again with other dashes.
_STYLES: list[dict[str, Any]] = [
    {"linestyle": dashes, "color": colour}
    for dashes, colour in product(("-", "--", ":", "-."), COLOURS)
]
_RESAMPLES = 1000
_LEGEND_CHARACTERS = 48  # that fit under one panel


def draw_groups(
    groups: Sequence[RunGroup],
    path: Path,
    axis: str,
    keys: Sequence[str],
    smooth: int = 1,
    may_replace: Replaceable = always,
) -> None:
    """Plot and save the learning curves of groups of seeds, a panel per key and environment."""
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
    with drawing(path, len(cells), columns, may_replace) as (figure, axes):
        panels = dict(zip(cells, axes, strict=True))
        has_thin_lines = False
        for group in groups:
            curves = [run.curves(keys, [axis], smooth) for run in group.runs]
            for key in keys:
                seeds = [of_run[key, axis] for of_run in curves if len(of_run[key, axis].x)]
                if len(seeds) < len(curves):
                    note(f"{group.label}: {len(curves) - len(seeds)} runs have no value of {key}")
                if seeds:
                    _draw_seeds(panels[key, group.env], seeds, key, styles[group.label])
                    has_thin_lines |= len({curve.x[-1] for curve in seeds}) > 1
        for (key, env), panel in panels.items():
            label_axes(panel, axis, label_of(key))
            panel.set_title(env)
        named_envs = set(env_names([run for group in groups for run in group.runs]).values())
        if len(named_envs) == 1:
            figure.suptitle(named_envs.pop())
        legend_width = _LEGEND_CHARACTERS * columns
        entries = [textwrap.fill(_legend_entry(label, groups), legend_width) for label in labels]
        figure.legend(
            [Line2D([], [], **styles[label]) for label in labels],
            entries,
            title=textwrap.fill(_caption(groups, smooth, has_thin_lines), legend_width),
            title_fontsize=8,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.01),
            borderaxespad=0,
            ncols=max(1, legend_width // (max(map(len, entries)) + 8)),
        )


def _caption(groups: Sequence[RunGroup], smooth: int, has_thin_lines: bool) -> str:
    """Return the figure's caption, which says what its lines and bands are."""
    most_seeds = max(len(group.runs) for group in groups)
    sentences = []
    if most_seeds > 1:
        mean = "interquartile mean" if most_seeds > 3 else "mean"
        sentences.append(f"Line: {mean} of the seeds. Band: 95% confidence interval.")
    if has_thin_lines:
        sentences.append("Thin lines: seeds that ran longer than others.")
    if smooth > 1:
        sentences.append(f"Smoothed over {smooth} logged values.")
    return " ".join(sentences)


def _legend_entry(label: str, groups: Sequence[RunGroup]) -> str:
    """Return a legend entry with the number of seeds, which may differ between environments."""
    counts = sorted({len(group.runs) for group in groups if group.label == label})
    seeds = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    noun = "seed" if counts == [1] else "seeds"
    return f"{label} ({seeds} {noun})"


def _draw_seeds(panel: Axes, seeds: list[Curve], key: str, style: dict[str, Any]) -> None:
    """Plot the mean and confidence band of several seeds' curves, as far as all of them go.

    Beyond that, each seed gets a thin line.
    """
    seeds = [curve.downsampled(MAX_LINE_POINTS) for curve in seeds]
    start = max(curve.x[0] for curve in seeds)
    end = min(curve.x[-1] for curve in seeds)
    if start <= end:
        x = np.unique(np.clip(np.concatenate([curve.x for curve in seeds]), start, end))
        if len(x) > MAX_LINE_POINTS:
            x = np.linspace(start, end, MAX_LINE_POINTS)
        scores = np.array([np.interp(x, *curve) for curve in seeds])
        panel.plot(x, interquartile_mean(scores), marker="o" if len(x) == 1 else "", **style)
        if len(seeds) > 1:
            low, high = confidence_interval(scores, key, _RESAMPLES)
            # The axis fits the seeds: the band of two or three is so wide that it would flatten
            # the lines.
            panel.update_datalim([(x[0], scores.min()), (x[-1], scores.max())])
            limits = panel.dataLim.frozen()
            panel.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
            panel.dataLim.set(limits)
    for curve in seeds:
        if curve.x[-1] > end:
            x = np.append(max(end, curve.x[0]), curve.x[curve.x > end])
            panel.plot(x, np.interp(x, *curve), linewidth=0.6, alpha=0.6, **style)
