"""Columns of numbers from a log file, as a logger is writing it or as a spreadsheet saved it."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mpirl.errors import UsageError
from mpirl.results.text import note

Columns = dict[str, np.ndarray]  # of one length; NaN where a row has no value
Record = tuple[int, list[str]]  # a line's number and its cells
MAX_LOG_BYTES = 256 * 2**20
_DELIMITERS = ",;\t"


class NoRowsError(UsageError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has no whole row yet")


def read_keys(path: Path) -> list[str]:
    with _opened(path) as file:
        if path.suffix == ".json":
            return list({key: None for row in _json_rows(path, file) for key in row})
        return [key for key in _header(path, file)[0] if key]


def read_columns(path: Path, keys: Sequence[str]) -> Columns:
    """Those of `keys` that the file has."""
    with _opened(path) as file:
        if path.suffix == ".json":
            return _json_columns(path, _json_rows(path, file), keys)
        header, delimiter, header_line = _header(path, file)
        lines = file.readlines()
    if delimiter != ",":
        lines = _with_decimal_points(path, lines, delimiter)
    found = [key for key in dict.fromkeys(keys) if key in header]
    if twice := [key for key in found if header.count(key) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]}")
    pick = itemgetter(0, 0, *map(header.index, found))  # with a single index, it gives no tuple
    rows = _rows(path, lines, delimiter, header_line, len(header))
    picked = [(number, *pick(cells)) for number, cells in rows]
    if not picked:
        raise NoRowsError(path)
    numbers, labels, _, *columns = zip(*picked, strict=True)
    if _is_number(labels[0]):  # a spreadsheet's row of totals has a word in the first column
        _numbers(path, header[0], labels, numbers)
    return {
        key: _numbers(path, key, cells, numbers) for key, cells in zip(found, columns, strict=True)
    }


def has_rows(path: Path) -> bool:
    """Reads no more than the start of a long log."""
    with _opened(path) as file:
        start = list(islice(file, 4))
    if 0 < len(start) < 4:  # may be no more than a comment, a header and half a row
        try:
            read_columns(path, [])
        except NoRowsError:
            return False
    return bool(start)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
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


def _header(path: Path, file: TextIO) -> tuple[list[str], str, int]:
    """The keys, the delimiter and the line's number. Comments and titles may stand above it."""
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
    """Spreadsheets that write 0,5 separate the cells with something else."""
    text = "".join(lines)
    cell = rf'(?m)(?:^|{delimiter})[ "]*([-+]?[\d.,]*\d[%s]\d[\d.,eE+-]*)[ "]*(?:$|{delimiter})'
    comma, point = re.search(cell % ",", text), re.search(cell % ".", text)
    if comma and point:
        raise UsageError(
            f"{path} has both {comma[1]} and {point[1]}: "
            "save it with one decimal mark and no thousands separators"
        )
    return [line.replace(",", ".") for line in lines] if comma else lines


def _rows(path: Path, lines: list[str], delimiter: str, above: int, width: int) -> Iterator[Record]:
    for number, cells in _records(lines, delimiter):
        if len(cells) == width and any(cells):
            yield above + number, cells
        elif len(cells) < width and number == len(lines) and not lines[-1].endswith("\n"):
            if number > 1:
                note(f"{path}: left out line {above + number}, which is half written")
        elif any(map(str.strip, cells)):
            raise UsageError(
                f"{path}, line {above + number}: {len(cells)} cells, but the header has {width}"
            )


def _records(lines: list[str], delimiter: str) -> Iterator[Record]:
    remaining, number = iter(lines), 0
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
    try:
        return np.array([float(cell.strip() or "nan") for cell in cells])
    except ValueError:
        bad = next(i for i, cell in enumerate(cells) if cell.strip() and not _is_number(cell))
        raise UsageError(
            f"{path}, line {lines[bad]}: {key} is {cells[bad][:40]!r}, "
            "and not a plain number such as 1234.5"
        ) from None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _json_rows(path: Path, file: TextIO) -> list[dict[str, Any]]:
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


def _json_columns(path: Path, rows: list[dict[str, Any]], keys: Sequence[str]) -> Columns:
    lines, logged = range(1, len(rows) + 1), set().union(*rows)
    return {
        key: _numbers(path, key, ["" if r.get(key) is None else str(r[key]) for r in rows], lines)
        for key in keys
        if key in logged
    }
