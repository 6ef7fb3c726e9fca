"""Formats and splits CSV as bytes, so that stored rows can be counted and cut back unchanged."""

import csv
import re
from collections.abc import Iterable, Iterator

from mpirl.logger.values import LogValue, encode_text

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_BARE_NAME = re.compile(r"\w[\w/.-]*")


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if _FORMULA.match(text) else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _cell(value: LogValue | None) -> str:
    if value is None:
        return ""
    return _quoted(escape_formula(value)) if isinstance(value, str) else repr(value)


def format_row(values: Iterable[LogValue | None]) -> bytes:
    """Return one line of CSV. Text is quoted, numbers keep all digits, and None is left empty."""
    return encode_text(",".join(map(_cell, values)) + "\n")


def format_header(names: Iterable[str]) -> bytes:
    """Return the line of column names, of which only unusual ones are quoted."""
    cells = (name if _BARE_NAME.fullmatch(name) else _quoted(name) for name in names)
    return encode_text(",".join(cells) + "\n")


def parse_header(record: bytes) -> list[str]:
    """Return the column names in the first record of a CSV file."""
    return next(csv.reader([record.decode("utf-8-sig")]))


def whole_records(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each CSV record with its line end, leaving out a last one that was cut short."""
    record = b""
    for line in lines:
        record += line
        # After an odd number of quotes, the line end lies within a cell.
        if record.endswith(b"\n") and record.count(b'"') % 2 == 0:
            yield record
            record = b""
