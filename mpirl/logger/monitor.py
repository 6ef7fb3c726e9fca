"""A worker's monitor file, which has one line for each finished episode, as in baselines."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO, FileIO
from pathlib import Path
from typing import Any
from weakref import WeakSet

from mpirl.errors import UsageError
from mpirl.files import reporting_full_disk
from mpirl.logger import csv_text
from mpirl.logger.values import LogValue, as_log_value, encode_text

_STANDARD_COLUMNS = ("r", "l", "t")  # an episode's return, length and seconds since the start

# Opening is slow on a network file system, but a process may have only about 1,000 files open.
# So this many monitor files stay open, and any further ones are opened for each write.
MAX_KEPT_OPEN = 64
_kept_open: WeakSet[FileIO] = WeakSet()


class MonitorFile:
    """A CSV file of episodes, whose first line is a JSON comment with the start time.

    An existing file is continued. With `keep_bytes`, a result of `size()`, it is first cut back to
    that size, as a resume needs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        env_id: str | None,
        extra_keys: Iterable[str] = (),
        keep_bytes: int | None = None,
    ) -> None:
        self._path = path = Path(path).absolute()
        self._extra_keys = [k for k in dict.fromkeys(extra_keys) if k not in _STANDARD_COLUMNS]
        self._columns = [*_STANDARD_COLUMNS, *self._extra_keys]
        header = csv_text.format_header(map(csv_text.escape_formula, self._columns))
        kept = BytesIO(path.read_bytes()[:keep_bytes] if path.exists() else b"")
        comment = kept.readline()
        records = list(csv_text.whole_records(kept))
        if not records:
            comment = encode_text(f"# {json.dumps({'t_start': time.time(), 'env_id': env_id})}\n")
        elif records[0] != header:
            columns = header.decode().strip()
            raise UsageError(f"cannot add episodes to {path}: its columns are not {columns}")
        self._start: float = json.loads(comment[1:])["t_start"]

        self._file: FileIO | None = None
        with reporting_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if len(_kept_open) < MAX_KEPT_OPEN:
                self._file = FileIO(path, "a")
                _kept_open.add(self._file)
        with self._opened() as file:
            file.truncate(len(comment) + sum(map(len, records)) if records else 0)
        if not records:
            self._append(comment + header)

    def write(
        self, episode_return: float, length: int, extras: Mapping[str, Any]
    ) -> dict[str, LogValue]:
        """Append a finished episode to the monitor file, and return the values written.

        They are its return `r`, length `l` and time `t`, and those extra keys that `extras` has.
        """
        seconds = round(time.time() - self._start, 6)
        episode: dict[str, LogValue] = {"r": float(episode_return), "l": int(length), "t": seconds}
        episode |= {
            k: as_log_value(extras[k]) for k in self._extra_keys if extras.get(k) is not None
        }
        self._append(csv_text.format_row(map(episode.get, self._columns)))
        return episode

    def size(self) -> int:
        """Sync the monitor file to disk, and return its size in bytes."""
        with self._opened() as file:
            os.fsync(file.fileno())
            return os.fstat(file.fileno()).st_size

    def close(self) -> None:
        """Close the monitor file, if it was kept open."""
        if self._file is not None:
            _kept_open.discard(self._file)
            self._file.close()

    @contextmanager
    def _opened(self) -> Iterator[FileIO]:
        """Yield the monitor file, open and unbuffered, so that a failed write fails only once."""
        with reporting_full_disk(self._path):
            if self._file is not None:
                yield self._file
            else:
                with FileIO(self._path, "a") as file:
                    yield file

    def _append(self, data: bytes) -> None:
        with self._opened() as file:
            while data:  # a disk that is filling up takes only a part, and refuses the next
                data = data[file.write(data) :]
