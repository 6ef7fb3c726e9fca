"""Reading columns of numbers from a log, while it is written or after a spreadsheet saved it."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mpirl.errors import UsageError
from mpirl.results.keys import normalized
from mpirl.results.text import note

LogColumns = dict[str, np.ndarray]  # by key, all of one length; NaN where a row has no value
NumberedCells = tuple[int, list[str]]  # a line's number and its cells
MAX_LOG_BYTES = 256 * 2**20
_DELIMITERS = ",;\t"
# What a cell may hold in place of a number. A monitor file's is_success is often True or False.
_WORDS = {"": np.nan, "true": 1.0, "false": 0.0}


class NoRowsError(UsageError):
    """A log has no complete row yet, as happens while its run is starting."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has no whole row yet")


def read_keys(path: Path) -> list[str]:
    """Return the names of a CSV or JSON log's columns, as the file spells them."""
    with opened(path) as file:
        if path.suffix.lower() == ".json":
            return list({key: None for row in _json_rows(path, file) for key in row})
        return [key for key in _header(path, file)[0] if key]


def read_columns(path: Path, keys: Sequence[str]) -> LogColumns:
    """Read those columns of a CSV or JSON log that `keys` names, in whatever letter case."""
    with opened(path) as file:
        if path.suffix.lower() == ".json":
            return _json_columns(path, _json_rows(path, file), keys)
        header, delimiter, header_line = _header(path, file)
        lines = file.readlines()
    if delimiter != ",":
        lines = _with_decimal_points(path, lines, delimiter)
    found = _find_columns(path, header, keys)
    # The first column comes twice, since with a single index itemgetter would give no tuple.
    pick = itemgetter(0, 0, *found.values())
    rows = _rows(path, lines, delimiter, header_line, header)
    picked = [(number, *pick(cells)) for number, cells in rows]
    if not picked:
        raise NoRowsError(path)
    line_numbers, first_column, _, *columns = zip(*picked, strict=True)
    if _is_number(first_column[0]):  # refuse a spreadsheet's row of totals, which has a word there
        _numbers(path, header[0], first_column, line_numbers)
    return {
        key: _numbers(path, key, cells, line_numbers)
        for key, cells in zip(found, columns, strict=True)
    }


def has_rows(path: Path) -> bool:
    """Whether a log has a complete row. Of a long log, only the start is read."""
    with opened(path) as file:
        start = list(islice(file, 4))
    if 0 < len(start) < 4:  # may be no more than a comment, a header and half a row
        try:
            read_columns(path, [])
        except NoRowsError:
            return False
    return bool(start)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Open a log as text, and turn a failure to read it into a one-line UsageError."""
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            raise UsageError(f"{path} is larger than {MAX_LOG_BYTES // 2**20} MiB")
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"cannot read {path}: save it as CSV in UTF-8") from error
    except csv.Error as error:
        raise UsageError(f"cannot read {path} as CSV: {error}") from error


def _find_columns(path: Path, header: list[str], keys: Sequence[str]) -> dict[str, int]:
    """Return the column index of each key in a log's header. An exact spelling is preferred."""
    positions = {}
    for key in keys:
        exact = [i for i, name in enumerate(header) if name == key]
        matches = exact or [
            i for i, name in enumerate(header) if normalized(name) == normalized(key)
        ]
        if len(matches) > 1:
            raise UsageError(f"{path} has two columns named {key}")
        if matches:
            positions[key] = matches[0]
    return positions


def _header(path: Path, file: TextIO) -> tuple[list[str], str, int]:
    """Find a CSV log's header below any comments; return its keys, delimiter and line number."""
    is_empty = True
    for number, line in enumerate(file, start=1):
        is_empty &= line.isspace()
        delimiter = max(_DELIMITERS, key=line.count)
        keys = [key.strip() for key in next(csv.reader([line], delimiter=delimiter), [])]
        if sum(map(bool, keys)) > 1 and not keys[0].startswith("#"):
            if all(_is_number(key) for key in keys if key):
                raise UsageError(f"{path}, line {number}: numbers stand in place of the header")
            return keys, delimiter, number
    if is_empty:
        raise UsageError(f"{path} is empty: the run has logged nothing yet")
    raise UsageError(f"{path} has no header of keys separated by commas, semicolons or tabs")


def _with_decimal_points(path: Path, lines: list[str], delimiter: str) -> list[str]:
    """Turn decimal commas into points, in lines whose cells are not separated by commas."""
    text = "".join(lines)
    cell = rf'(?m)(?:^|{delimiter})[ "]*([-+]?[\d.,]*\d[%s]\d[\d.,eE+-]*)[ "]*(?:$|{delimiter})'
    comma = re.search(cell % ",", text)
    point = re.search(cell % ".", text)
    if comma and point:
        raise UsageError(
            f"{path} has both {comma[1]} and {point[1]}: "
            "save it with one decimal mark and no thousands separators"
        )
    return [line.replace(",", ".") for line in lines] if comma else lines


def _rows(
    path: Path, lines: list[str], delimiter: str, header_line: int, header: list[str]
) -> Iterator[NumberedCells]:
    """Yield the complete rows of a CSV log below its header, with their line numbers."""
    width = len(header)
    for number, cells in _records(lines, delimiter):
        if cells == header or cells[0].startswith(("#{", "# {")):
            continue  # a second job's log was appended with its heading
        if len(cells) == width and any(cells):
            yield header_line + number, cells
        elif len(cells) < width and number == len(lines) and not lines[-1].endswith("\n"):
            if number > 1:
                note(f"{path}: left out line {header_line + number}, which is half written")
        elif any(map(str.strip, cells)):
            raise UsageError(
                f"{path}, line {header_line + number}: "
                f"{len(cells)} cells, but the header has {width}"
            )


def _records(lines: list[str], delimiter: str) -> Iterator[NumberedCells]:
    """Split lines into cells, counting lines from 1. A quoted cell may span several lines."""
    remaining = iter(lines)
    number = 0
    for line in remaining:
        if '"' in line:
            reader = csv.reader(chain([line], remaining), delimiter=delimiter)
            cells = next(reader)
            number += reader.line_num
        else:  # several times quicker than the csv module
            cells = line.rstrip("\n").split(delimiter)
            number += 1
        yield number, cells


def _numbers(path: Path, key: str, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
    """Parse a log's column `key` as numbers, with NaN for empty cells. `lines` are for errors."""
    with suppress(ValueError):  # the quick way, for a column of nothing but numbers
        return np.array(list(map(float, cells)))
    values = []
    for line, cell in zip(lines, cells, strict=True):
        try:
            values.append(float(cell))
        except ValueError:
            word = cell.strip().lower()
            if word not in _WORDS:
                raise UsageError(
                    f"{path}, line {line}: {key} is {cell[:40]!r}, "
                    "and not a plain number such as 1234.5"
                ) from None
            values.append(_WORDS[word])
    return np.array(values)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _json_rows(path: Path, file: TextIO) -> list[dict[str, Any]]:
    """Read one JSON object per line, leaving out a last line that is half written."""
    rows = []
    for number, line in enumerate(file, start=1):
        try:
            rows.append({**json.loads(line)})
        except (ValueError, TypeError) as error:
            if line.endswith("\n"):  # otherwise it is being written
                raise UsageError(f"{path}, line {number} is no JSON object") from error
    if not rows:
        raise NoRowsError(path)
    return rows


def _json_columns(path: Path, rows: list[dict[str, Any]], keys: Sequence[str]) -> LogColumns:
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = range(1, len(rows) + 1)
    columns = {}
    for key, position in _find_columns(path, header, keys).items():
        values = (row.get(header[position]) for row in rows)
        cells = ["" if value is None else str(value) for value in values]
        columns[key] = _numbers(path, key, cells, lines)
    return columns
