"""Turns the stored results of the learning claims into Markdown tables and a picture."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median

from contest.claims import CLAIMS, Claim
from contest.curves import NEVER, Point, arrival
from contest.manual import markdown_table
from contest.runs import Result

LISTED_SEEDS = 3  # more are shown as their median and range
NOT_MEASURED = "not measured"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(results: list[Result], key: str, unit: float = 1) -> str:
    values = [result[key] / unit for result in results if key in result]
    if len(values) > LISTED_SEEDS:
        return "{} ({} to {})".format(*(_number(each(values)) for each in (median, min, max)))
    return "; ".join(map(_number, values))


def _arrivals(claim: Claim, results: list[Result]) -> str:
    curves = [[Point(*point) for point in each["curve"]] for each in results if "curve" in each]
    if claim.target is None or claim.measure == "adaptation":
        return ""
    points = [arrival(curve, claim.target) for curve in curves]
    return "; ".join("no" if point is NEVER else _number(point.steps / 1000) for point in points)


def _untrained(_: Claim, results: list[Result]) -> str:
    values = [result["untrained"] for result in results if "untrained" in result]
    return _number(median(values)) if values else ""


def _also(claim: Claim, results: list[Result]) -> str:
    cells = {key: _cell(results, key) for key in claim.also}
    return ", ".join(f"`{key}` {cell}" for key, cell in cells.items() if cell)


COLUMNS: dict[str, Callable[[Claim, list[Result]], str]] = {
    "Untrained": _untrained,
    "Score": lambda _, results: _cell(results, "score"),
    "Target first reached": _arrivals,
    "Steps": lambda _, results: _cell(results, "steps", 1000),
    "CPU-minutes": lambda _, results: _cell(results, "cpu_minutes"),
    "Also": _also,
}


def _label(entry: str) -> str:
    return re.sub(r"=@\w+", "", entry)


def table(name: str) -> str:
    """Return a table with a row for each entry of its claims, and the columns that any fills."""
    rows = []
    for claim in (claim for claim in CLAIMS.values() if claim.table == name):
        task = claim.title + ("" if claim.target is None else f" ({_number(claim.target)})")
        for entry in claim.entries:
            results = [result for run in claim.runs(entry) if (result := run.result())]
            row = {"Task (target)": task, "Algorithm": f"`{_label(entry)}`"}
            row |= {title: cell(claim, results) for title, cell in COLUMNS.items()}
            rows.append(row if results else row | {"Steps": NOT_MEASURED})
            task = ""
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    return markdown_table(titles, [[row[title] for title in titles] for row in rows])


def draw(path: Path) -> None:
    """Draw the learning curves of the claims that ask for it, with a line for each seed."""
    from matplotlib.figure import Figure

    claims = [claim for claim in CLAIMS.values() if claim.is_drawn]
    rows = math.ceil(len(claims) / 3)
    figure = Figure(figsize=(10, 2.9 * rows), layout="constrained")
    for place, claim in enumerate(claims, start=1):
        axes = figure.add_subplot(rows, 3, place)
        for number, entry in enumerate(claim.entries):
            for run in claim.runs(entry):
                curve = run.curve()
                label = _label(entry) if run.settings["seed"] == 0 else None
                points = [p.steps / 1000 for p in curve], [p.score for p in curve]
                axes.plot(*points, color=f"C{number}", linewidth=1, label=label)
        axes.set_title(claim.title, fontsize="medium")
        axes.set(xlabel="thousands of steps", ylabel=run.key)
        axes.legend(fontsize="x-small", frameon=False)
    figure.savefig(path, dpi=100)
