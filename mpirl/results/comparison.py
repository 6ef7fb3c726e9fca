"""The table of `mpirl compare`: its numbers, and three ways to write them."""

import math
import re
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np

from mpirl.errors import UsageError
from mpirl.logger import csv_text
from mpirl.logger.values import Value
from mpirl.results.estimates import interquartile_mean, interval
from mpirl.results.groups import Group
from mpirl.results.runs import SECONDS, STEPS, Run
from mpirl.results.text import note, printable

Row = dict[str, Value | None]
SUCCESS_THRESHOLD = 0.9
_RESAMPLES = 10_000


def final_score(runs: Sequence[Run], key: str) -> float:
    return float(_summarize(runs, key, None, 1)["final"] or 0.0)


def compare(groups: Sequence[Group], key: str, threshold: float | None, smooth: int) -> list[Row]:
    if key.endswith("success_rate"):
        threshold = SUCCESS_THRESHOLD if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise UsageError(f"{key} lies between 0 and 1: for that threshold, give another --key")
    return [
        {"env": group.env, "group": group.label} | _summarize(group.runs, key, threshold, smooth)
        for group in groups
    ]


def _summarize(runs: Sequence[Run], key: str, threshold: float | None, smooth: int) -> Row:
    timed = threshold is not None and all(SECONDS in run.keys for run in runs)
    curves = [run.curves([key], [STEPS, SECONDS] if timed else [STEPS], smooth) for run in runs]
    for run, its in zip(runs, curves, strict=True):
        if not len(its[key, STEPS].y):
            raise UsageError(f"{run.path} has no finite value of {key}")
    finals = np.array([its[key, STEPS].y[-1] for its in curves])
    ends = [round(its[key, STEPS].x[-1]) for its in curves]
    if min(ends) < 0.95 * max(ends):
        note(
            f"{runs[ends.index(min(ends))].path} ends at step {min(ends):,} and another seed at "
            f"{max(ends):,}; each counts with its last score"
        )
    low, high = map(float, interval(finals, _RESAMPLES)) if len(runs) > 1 else (None, None)
    row: Row = {
        "seeds": len(runs),
        "steps": min(ends),
        "key": key,
        "final": float(interquartile_mean(finals)),
        "low": low,
        "high": high,
    }
    if threshold is None:
        return row
    steps = [its[key, STEPS].first_at(threshold) for its in curves]
    seconds = [its[key, SECONDS].first_at(threshold) for its in curves] if timed else [math.inf]
    return row | {
        "threshold": threshold,
        "reached": sum(map(math.isfinite, steps)),
        "steps_to_threshold": _median_if_reached(steps),
        "seconds_to_threshold": _median_if_reached(seconds),
    }


def _median_if_reached(times: list[float]) -> float | None:
    """Seeds that never got there count as the slowest, so that failing does not flatter a group."""
    return middle if math.isfinite(middle := median(times)) else None


def as_csv(rows: list[Row]) -> str:
    lines = [csv_text.format_header(rows[0]), *(csv_text.format_row(row.values()) for row in rows)]
    return b"".join(lines).decode()


def as_table(rows: list[Row]) -> str:
    return "".join("  ".join(line).rstrip() + "\n" for line in _aligned(rows, str))


def as_markdown(rows: list[Row]) -> str:
    header, *lines = _aligned(rows, _markdown_text)
    names = 2 if rows[0]["env"] else 1
    rule = ["-" * (len(cell) - 1) + ("-" if i < names else ":") for i, cell in enumerate(header)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))


FORMATS = {"table": as_table, "csv": as_csv, "markdown": as_markdown}


def _markdown_text(text: str) -> str:
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;")


def _aligned(rows: list[Row], escape: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows, with names to the left and numbers to the right."""
    cells = [_cells(row, escape) for row in rows]
    columns = []
    for title in cells[0]:
        column = [title, *(row[title] for row in cells)]
        pad = str.ljust if title in ("env", "group") else str.rjust
        columns.append([pad(cell, max(map(len, column))) for cell in column])
    return [list(line) for line in zip(*columns, strict=True)]


def _cells(row: Row, escape: Callable[[str], str]) -> dict[str, str]:
    cells = {name: escape(str(row[name])) for name in ("env", "group") if row[name]}
    cells |= {
        "seeds": _number(row["seeds"]),
        "steps": _number(row["steps"]),
        f"final {escape(printable(str(row['key'])))}": _number(row["final"]),
        "95% interval": (
            "-" if row["low"] is None else f"{_number(row['low'])} to {_number(row['high'])}"
        ),
    }
    if "threshold" in row:
        cells |= {
            f"reached {row['threshold']:g}": f"{row['reached']} of {row['seeds']}",
            "after steps": _number(row["steps_to_threshold"]),
            "after seconds": _number(row["seconds_to_threshold"]),
        }
    return cells


def _number(value: Value | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(float(value)) >= 1000 else f"{value:.4g}"
