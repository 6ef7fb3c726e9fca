"""A worker's monitor file: one line per finished episode."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

from mpirl.errors import UsageError
from mpirl.logger import csv_text
from mpirl.logger.values import Value, encode, plain


class MonitorFile:
    """Appends to `path`, after cutting it back to `keep_bytes` (an earlier `size()`) if given."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        env_id: str | None,
        extra_keys: Iterable[str] = (),
        keep_bytes: int | None = None,
    ) -> None:
        path = Path(path)
        self._extra_keys = [key for key in dict.fromkeys(extra_keys) if key not in ("r", "l", "t")]
        header = csv_text.format_header(["r", "l", "t", *map(csv_text.defused, self._extra_keys)])
        kept = BytesIO(path.read_bytes()[:keep_bytes] if path.exists() else b"")
        comment, records = kept.readline(), list(csv_text.whole_records(kept))
        if not records:
            comment = encode(f"# {json.dumps({'t_start': time.time(), 'env_id': env_id})}\n")
        elif records[0] != header:
            columns = header.decode().strip()
            raise UsageError(f"cannot add episodes to {path}: its columns are not {columns}")
        self._start: float = json.loads(comment[1:])["t_start"]
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab")
        if records:
            self._file.truncate(len(comment) + sum(map(len, records)))
        else:
            self._file.truncate(0)
            self._append(comment + header)

    def write(
        self, episode_return: float, length: int, extras: Mapping[str, Any]
    ) -> dict[str, Value]:
        """Record an episode. Returns `r`, `l`, `t` and those extra keys that `extras` has."""
        seconds = round(time.time() - self._start, 6)
        episode: dict[str, Value] = {"r": float(episode_return), "l": int(length), "t": seconds}
        episode |= {k: plain(extras[k]) for k in self._extra_keys if extras.get(k) is not None}
        self._append(csv_text.format_row(map(episode.get, ["r", "l", "t", *self._extra_keys])))
        return episode

    def size(self) -> int:
        """The bytes written so far, which are safely on disk when this returns."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
