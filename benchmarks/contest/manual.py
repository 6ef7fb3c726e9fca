"""Prints Markdown tables, and writes them into docs/performance.md at comments that name them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
END = "<!-- end -->"


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def markdown_table(titles: Sequence[str], rows: Iterable[Iterable[object]] = ()) -> str:
    return "\n".join([_line(titles), "|---" * len(titles) + "|", *map(_line, rows)])


def print_head(*titles: str) -> None:
    print(markdown_table(titles), flush=True)


def print_row(*cells: object) -> None:
    print(_line(cells), flush=True)


def with_table(page: str, name: str, table: str) -> str:
    """Return the page's text, with `table` in place of the one of this name."""
    start = f"<!-- {name} -->"
    before, after = page.split(start)
    return f"{before}{start}\n\n{table.strip()}\n\n{after[after.index(END) :]}"


def write_table(name: str, table: str) -> None:
    PAGE.write_text(with_table(PAGE.read_text("utf-8"), name, table), "utf-8")
