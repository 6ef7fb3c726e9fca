"""CSV as bytes, so that rows can be counted, padded and cut without being written differently."""

import csv
import re
from collections.abc import Iterable, Iterator

from mpirl.logger.values import Value, encode

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_BARE_NAME = re.compile(r"\w[\w/.-]*")


def defused(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if _FORMULA.match(text) else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _cell(value: Value | None) -> str:
    if value is None:
        return ""
    return _quoted(defused(value)) if isinstance(value, str) else repr(value)


def format_row(values: Iterable[Value | None]) -> bytes:
    return encode(",".join(map(_cell, values)) + "\n")


def format_header(names: Iterable[str]) -> bytes:
    return encode(",".join(n if _BARE_NAME.fullmatch(n) else _quoted(n) for n in names) + "\n")


def parse_header(record: bytes) -> list[str]:
    return next(csv.reader([record.decode("utf-8-sig")]))


def whole_records(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each record with its line end, leaving out a last one that was cut short."""
    record = b""
    for line in lines:
        record += line
        if record.endswith(b"\n") and record.count(b'"') % 2 == 0:
            yield record
            record = b""
