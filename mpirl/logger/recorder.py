"""Defines the key-value `Logger`, which gathers a rank's values and writes them as rows."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpirl.errors import UsageError
from mpirl.logger.formats import FILE_WRITERS
from mpirl.logger.values import LogValue, as_log_value
from mpirl.logger.writers import FileWriter, StdoutWriter, Writer
from mpirl.mpi import mpi_weighted_mean
from mpirl.mpi.world import World

DEBUG, INFO, WARN, ERROR, DISABLED = 10, 20, 30, 40, 50


def _rank_suffix(rank: int) -> str:
    """Return the suffix of a rank's log file names, such as -rank001. Rank 0 has none."""
    return f"-rank{rank:03d}" if rank else ""


class Logger:
    """A key-value logger, which gathers a rank's values into rows and writes them in each format.

    With a `world`, rows are averaged over its ranks, and `dumpkvs`, `take_row` and `state_dict` are
    collective.
    """

    def __init__(
        self, directory: str, formats: list[str], world: World | None, rank: int, suffix: str
    ) -> None:
        self.dir = directory
        self.world = world
        self.level = INFO
        self.step_key: str | None = None  # of the x-axis, which is else the row's number
        self.values: dict[str, LogValue] = {}
        self.histograms: dict[str, Any] = {}  # arrays, for the formats that can show them
        self._counts: dict[str, float] = {}  # the samples behind each mean; other values weigh 1
        self._dumps = 0
        self._folder = Path(directory).absolute()
        self._rank = rank
        self._suffix = suffix
        self._files = [
            writer(self._folder, suffix + _rank_suffix(rank))
            for name, writer in FILE_WRITERS.items()
            if name in formats
        ]
        self._writers: list[Writer] = [*self._files]
        if "stdout" in formats:
            self._writers.append(StdoutWriter())
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for file in self._files:
                file.prepare()
        except OSError as fault:
            raise UsageError(f"cannot write logs to {directory}: {fault.strerror}") from fault

    def log(self, *args: object, level: int = INFO) -> None:
        """Log the arguments as one line of text, unless `level` is below the logger's."""
        if level >= self.level:
            text = " ".join(map(str, args))
            for writer in self._writers:
                writer.write_text(text)

    def logkv(self, key: str, val: Any) -> None:
        """Set the value of `key` in the next row of the log, or with None remove it."""
        key = str(key)
        self._counts.pop(key, None)
        if val is None:
            self.values.pop(key, None)
        else:
            self.values[key] = as_log_value(val)

    def logkv_mean(self, key: str, val: Any, count: float = 1) -> None:
        """Add `val`, with the weight of `count` samples, to a mean in the next row of the log."""
        value = as_log_value(val)
        weight = as_log_value(count)
        if isinstance(value, str):
            raise TypeError(f"the mean of {key!r} needs a single number, not {val!r}")
        if isinstance(weight, str) or not weight >= 0:
            raise ValueError(f"the count of {key!r} must be 0 or more, not {count!r}")
        if weight:
            self._merge(str(key), float(value), weight)

    def _merge(self, key: str, value: LogValue, count: float) -> None:
        """Combine a mean of `count` samples with the mean that `key` holds so far."""
        old = self.values.get(key)
        old_count = self._counts.get(key, 0)
        if old_count and isinstance(old, int | float) and not isinstance(value, str):
            total = old_count + count
            if value != old:  # equal samples keep their exact value
                value = (old * old_count + value * count) / total
            count = total
        self.values[key], self._counts[key] = value, count

    def dumpkvs(self) -> dict[str, LogValue]:
        """Write the values logged since the last dump as a row, clear them and return the row."""
        row = self.take_row()
        self.write_row(row)
        return row

    def take_row(self) -> dict[str, LogValue]:
        """Return the values logged since the last row and clear them, without writing them.

        With a `world`, rank 0 gets their means over the ranks, and the other ranks get `{}`.
        """
        row = dict(self.values)
        if self.world is not None:
            weighted = {key: (value, self._counts.get(key, 1)) for key, value in row.items()}
            row = dict(mpi_weighted_mean(self.world, weighted))
        self.values.clear()
        self._counts.clear()
        return row

    def write_row(self, row: dict[str, LogValue]) -> None:
        """Write a log row and the pending histograms in every format, unless the row is empty."""
        self._dumps += 1
        if row:
            step = int(row.get(self.step_key, 0)) if self.step_key else self._dumps
            for writer in self._writers:
                writer.write_row(row, step)
                writer.write_histograms(self.histograms)
        self.histograms = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the logger's state for a checkpoint: where each file ends, and unwritten values.

        The unwritten values are those of all ranks. The files are synced to disk first. The result
        is plain data, and equal on every rank.
        """
        ends = {}
        for file in self._owned_files():
            file.sync()
            ends[file.name] = file.end()
        own = ({"values": dict(self.values), "counts": dict(self._counts)}, ends)
        ranks = [own] if self.world is None else self.world.allgather(own)
        return {
            "dumps": self._dumps,
            "unwritten": [unwritten for unwritten, _ in ranks],
            "ends": {name: end for _, rank_ends in ranks for name, end in rank_ends.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the logger from a checkpoint: cut its files back, and reload unwritten values.

        With `{}`, the files are emptied. Call it on every rank; there may be more or fewer of them
        than when `state` was taken.
        """
        for file in self._owned_files():
            file.rewind(state.get("ends", {}).get(file.name, {}))
        for file in self._files:
            file.prepare()
        self._dumps = state.get("dumps", 0)
        self.values.clear()
        self._counts.clear()
        rank, size = (0, 1) if self.world is None else (self.world.rank, self.world.size)
        # The values that the earlier ranks had not yet written are dealt to the present ones.
        for unwritten in state.get("unwritten", [])[rank::size]:
            for key, value in unwritten["values"].items():
                if key in unwritten["counts"]:
                    self._merge(key, value, unwritten["counts"][key])
                else:
                    self.logkv(key, value)

    def _owned_files(self) -> Iterator[FileWriter]:
        """Yield the existing log files that this rank syncs and, on a resume, cuts back.

        These are its own, and for rank 0 also those of ranks that an earlier launch had and this
        one lacks.
        """
        ranks = {self._rank}
        if self.world is not None and self._rank == 0:
            for path in self._folder.iterdir():
                match = re.search(r"-rank(\d+)(\.|$)", path.name)
                if match and int(match[1]) >= self.world.size:
                    ranks.add(int(match[1]))
        for rank in sorted(ranks):
            for writer in FILE_WRITERS.values():
                file = writer(self._folder, self._suffix + _rank_suffix(rank))
                if file.path.exists():
                    yield file
