"""Writes and reads TensorBoard's event files.

Of the optional package `tensorboard`, only the message types and their framing are used, since its
own writer starts a thread and a new file for each launch.
"""

import time
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mpirl.logger.values import LogRow
from mpirl.logger.writers import FileWriter

# A record is the event's length and a checksum, then the event and a checksum.
_LENGTH = 8
_CHECKSUM = 4
_HEAD = _LENGTH + _CHECKSUM


def _whole_records(file: BinaryIO) -> Iterator[bytes]:
    """Yield the records of an event file, leaving out a last one that was cut short."""
    data = file.read()
    start = 0
    while True:
        length = int.from_bytes(data[start : start + _LENGTH], "little")
        end = start + _HEAD + length + _CHECKSUM
        if length == 0 or end > len(data):
            return
        yield data[start:end]
        start = end


def read_events(path: Path) -> list[Any]:
    """Return the whole events of an event file, as TensorBoard's `Event` messages."""
    from tensorboard.compat.proto.event_pb2 import Event

    with path.open("rb") as file:
        return [Event.FromString(record[_HEAD:-_CHECKSUM]) for record in _whole_records(file)]


class TensorBoardWriter(FileWriter):
    """Writes each row's numbers as TensorBoard scalars, and arrays as histograms."""

    # One file for all of a folder's runs, so that it can be cut back like the others.
    file_name = "tb{}/events.out.tfevents.0.mpirl"

    def whole_records(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the complete records of a TensorBoard event file, with their framing."""
        return _whole_records(file)

    def prepare(self) -> None:
        """Create the TensorBoard event file, or find the step at which an existing one ends."""
        super().prepare()
        events = read_events(self.path)
        if not events:
            self._append_event(file_version="brain.Event:2")
        self._step = events[-1].step if len(events) > 1 else -1

    def write_row(self, row: LogRow, step: int) -> None:
        """Append a log row's numbers as one TensorBoard event. Text is left out."""
        self._step = max(step, self._step + 1)  # TensorBoard shows only the last row of a step
        scalars = [
            {"tag": key, "simple_value": float(value)}
            for key, value in row.items()
            if not isinstance(value, str)
        ]
        self._append_event(step=self._step, summary={"value": scalars})

    def write_histograms(self, arrays: Mapping[str, Any]) -> None:
        """Append a TensorBoard histogram of each array, at the step of the last row."""
        for tag, array in arrays.items():
            values = np.ravel(array).astype(float)
            counts, edges = np.histogram(values, bins=30)
            histogram = {
                "bucket": counts,
                "bucket_limit": edges[1:],
                "num": len(values),
                "min": edges[0],
                "max": edges[-1],
                "sum": values.sum(),
                "sum_squares": values @ values,
            }
            self._append_event(
                step=self._step, summary={"value": [{"tag": tag, "histo": histogram}]}
            )

    def _append_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.append(record.getvalue())
