"""The writers of the log formats stdout, log, json and csv.

A writer holds no file open. So every write is flushed, nothing needs closing, and two loggers that
take turns in one folder see each other's rows.
"""

import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from tqdm import tqdm

from mpirl.files import replacing, reporting_full_disk
from mpirl.logger import csv_text
from mpirl.logger.values import LogRow, LogValue, encode_text

_WIDEST_VALUE = 30


def _table_cell(value: LogValue) -> str:
    """Return a value as it appears in a table: on one line, and shortened if it is long."""
    text = " ".join(value.splitlines()) if isinstance(value, str) else f"{value:<8.3g}"
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."


def format_table(row: LogRow) -> str:
    """Return a row as a text table with one line for each key, in alphabetical order."""
    cells = {key: _table_cell(row[key]) for key in sorted(row, key=str.lower)}
    key_width = max(len(key) for key in cells)
    value_width = max(len(cell) for cell in cells.values())
    lines = [f"| {key:{key_width}} | {cell:{value_width}} |" for key, cell in cells.items()]
    rule = "-" * len(lines[0])
    return "\n".join([rule, *lines, rule])


class Writer:
    """The base of all log formats. A writer ignores what its format cannot hold."""

    def write_row(self, row: LogRow, step: int) -> None:
        """Write a row of logged values, by default as a text table. `step` is its x in plots."""
        self.write_text(format_table(row))

    def write_text(self, text: str) -> None:
        """Write a log message and a line end."""

    def write_histograms(self, arrays: Mapping[str, Any]) -> None:
        """Write the distribution of each named array, as part of the row just written."""


class StdoutWriter(Writer):
    """Prints messages and tables to standard output."""

    def write_text(self, text: str) -> None:
        """Print a log message at once, above any progress bar."""
        # Lifts a progress bar out of the way. One write keeps other ranks' lines out of a table.
        with (
            reporting_full_disk("standard output"),
            tqdm.external_write_mode(file=sys.stdout, nolock=True),
        ):
            sys.stdout.write(text + "\n")
            sys.stdout.flush()


class FileWriter(Writer):
    """The base of log writers that append to one file, which a resume can cut back."""

    file_name: ClassVar[str]  # with {} in place of the suffix

    def __init__(self, directory: Path, suffix: str) -> None:
        self.name = self.file_name.format(suffix)
        self.path = directory / self.name

    def prepare(self) -> None:
        """Create the log file, or drop a half-written record that a killed run left at its end."""
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, self.whole_records(file))))

    def whole_records(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the log file's records, leaving out a last one that was cut short."""
        return (line for line in file if line.endswith(b"\n"))

    def append(self, data: bytes) -> None:
        """Add bytes to the end of the log file."""
        with reporting_full_disk(self.path), self.path.open("ab") as file:
            file.write(data)

    def sync(self) -> None:
        """Make sure that all that was written to the log file is on disk."""
        with reporting_full_disk(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def end(self) -> dict[str, int]:
        """Return where the log file ends now, so that `rewind` can later cut it back to there."""
        return {"bytes": self.path.stat().st_size}

    def rewind(self, end: dict[str, int]) -> None:
        """Cut the log file back to an earlier result of `end()`, or with `{}` empty it."""
        os.truncate(self.path, min(end.get("bytes", 0), self.path.stat().st_size))


class LogWriter(FileWriter):
    """Writes messages and tables to `log.txt`."""

    file_name = "log{}.txt"

    def prepare(self) -> None:
        """Create the text log, or end the half-written line that a killed run left in it."""
        # Unlike half a row, half a line of text is still worth reading.
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            last_byte = file.read(1)
        if last_byte not in (b"", b"\n"):
            self.append(b"\n")

    def write_text(self, text: str) -> None:
        """Append a message and a line end to the text log."""
        self.append(encode_text(text + "\n"))


class JsonWriter(FileWriter):
    """Writes each row as one line of JSON to `progress.json`."""

    file_name = "progress{}.json"

    def write_row(self, row: LogRow, step: int) -> None:
        """Append a log row as a line of JSON. NaN and infinity, which JSON lacks, become null."""
        valid = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in row.items()
        }
        self.append(encode_text(json.dumps(valid, sort_keys=True) + "\n"))


class CsvWriter(FileWriter):
    """Writes the rows to `progress.csv`, whose header grows when a new key appears."""

    file_name = "progress{}.csv"

    def whole_records(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the whole CSV records, of which one may span several lines."""
        return csv_text.whole_records(file)

    def write_row(self, row: LogRow, step: int) -> None:
        """Append a log row to the CSV file, after adding columns for any new keys to the file."""
        cells = {csv_text.escape_formula(key): value for key, value in row.items()}
        columns = self._columns()
        if added := sorted(cells.keys() - columns):
            columns += added
            self._rewrite(columns, [old + b"," * len(added) for old in self._rows()])
        self.append(csv_text.format_row(map(cells.get, columns)))

    def end(self) -> dict[str, int]:
        """Return the CSV log's current numbers of rows and columns, for a later `rewind`."""
        # Not a size: a new column moves every row.
        return {"rows": len(self._rows()), "columns": len(self._columns())}

    def rewind(self, end: dict[str, int]) -> None:
        """Cut the CSV log back to the earlier numbers of rows and columns in `end`."""
        columns = self._columns()
        kept = end.get("columns", 0)
        padding = b"," * (len(columns) - kept)  # the empty cells of columns that came later
        rows = self._rows()[: end.get("rows", 0)]
        self._rewrite(columns[:kept], [row.removesuffix(padding) for row in rows])

    def _columns(self) -> list[str]:
        with self.path.open("rb") as file:
            return csv_text.parse_header(next(self.whole_records(file), b""))

    def _rows(self) -> list[bytes]:
        with self.path.open("rb") as file:
            return [record.rstrip(b"\r\n") for record in self.whole_records(file)][1:]

    def _rewrite(self, columns: list[str], rows: list[bytes]) -> None:
        with replacing(self.path) as file:
            if columns:
                file.write(csv_text.format_header(columns))
                file.writelines(row + b"\n" for row in rows)
