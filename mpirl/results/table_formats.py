"""Writing the table of `mpirl compare` as aligned text, CSV or Markdown."""

import re
from collections.abc import Callable

from mpirl.logger import csv_text
from mpirl.logger.values import LogValue
from mpirl.results.comparison import SummaryRow
from mpirl.results.text import printable

_NAME_COLUMNS = ("env", "group")  # aligned to the left; all others hold numbers


def as_csv(rows: list[SummaryRow]) -> str:
    """Format the comparison table of runs as CSV, with a header line."""
    lines = [csv_text.format_header(rows[0]), *(csv_text.format_row(row.values()) for row in rows)]
    return b"".join(lines).decode()


def as_table(rows: list[SummaryRow]) -> str:
    """Format the comparison table of runs as plain text in aligned columns."""
    return "".join("  ".join(line).rstrip() + "\n" for line in _aligned_lines(rows, str))


def as_markdown(rows: list[SummaryRow]) -> str:
    """Format the comparison table of runs as Markdown, with numbers aligned to the right."""
    header, *lines = _aligned_lines(rows, _escape_markdown)
    rule = []
    for title in header:
        last_character = "-" if title.strip() in _NAME_COLUMNS else ":"
        rule.append("-" * (len(title) - 1) + last_character)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))


FORMATS = {"table": as_table, "csv": as_csv, "markdown": as_markdown}


def _escape_markdown(text: str) -> str:
    """Escape what Markdown or HTML would interpret. An underscore within a word is harmless."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;")


def _aligned_lines(rows: list[SummaryRow], escape: Callable[[str], str]) -> list[list[str]]:
    """Return the cells of the header and of each row, padded to the width of their column."""
    cells = [_cells(row, escape) for row in rows]
    columns = []
    for title in cells[0]:
        column = [title, *(row[title] for row in cells)]
        width = max(map(len, column))
        pad = str.ljust if title in _NAME_COLUMNS else str.rjust
        columns.append([pad(cell, width) for cell in column])
    return [list(line) for line in zip(*columns, strict=True)]


def _cells(row: SummaryRow, escape: Callable[[str], str]) -> dict[str, str]:
    """Return the text of a row's cells, by the titles of their columns."""
    cells = {name: escape(str(row[name])) for name in _NAME_COLUMNS if row[name]}
    cells |= {
        "seeds": _number_text(row["seeds"]),
        "steps": _number_text(row["steps"]),
        f"final {escape(printable(str(row['key'])))}": _number_text(row["final"]),
        "95% interval": "-",
    }
    if row["low"] is not None:
        cells["95% interval"] = f"{_number_text(row['low'])} to {_number_text(row['high'])}"
    if "threshold" in row:
        verb = "fell to" if row["direction"] == "minimize" else "reached"
        cells |= {
            f"{verb} {row['threshold']:g}": f"{row['reached']} of {row['seeds']}",
            "after steps": _number_text(row["steps_to_threshold"]),
            "after seconds": _number_text(row["seconds_to_threshold"]),
        }
    return cells


def _number_text(value: LogValue | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(float(value)) >= 1000 else f"{value:.4g}"
