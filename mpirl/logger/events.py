"""The tensorboard format. Of the optional package it uses only the messages and their framing."""

import time
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mpirl.logger.values import Row
from mpirl.logger.writers import FileWriter

# A record is the event's length and a checksum, then the event and a checksum.
_LENGTH, _CHECKSUM = 8, 4
_HEAD = _LENGTH + _CHECKSUM


def _whole_records(file: BinaryIO) -> Iterator[bytes]:
    data, start = file.read(), 0
    while True:
        length = int.from_bytes(data[start : start + _LENGTH], "little")
        end = start + _HEAD + length + _CHECKSUM
        if length == 0 or end > len(data):
            return
        yield data[start:end]
        start = end


def read_events(path: Path) -> list[Any]:
    from tensorboard.compat.proto.event_pb2 import Event

    with path.open("rb") as file:
        return [Event.FromString(record[_HEAD:-_CHECKSUM]) for record in _whole_records(file)]


class TensorBoardWriter(FileWriter):
    # One file for all of a folder's runs, so that it can be cut back like the others.
    file_name = "tb{}/events.out.tfevents.0.mpirl"

    def whole_records(self, file: BinaryIO) -> Iterator[bytes]:
        return _whole_records(file)

    def prepare(self) -> None:
        super().prepare()
        events = read_events(self.path)
        if not events:
            self._append_event(file_version="brain.Event:2")
        self._step = events[-1].step if events else 0

    def write_row(self, row: Row, number: int) -> None:
        self._step = max(number, self._step + 1)  # goes on after an earlier run's steps
        scalars = [
            {"tag": key, "simple_value": float(value)}
            for key, value in row.items()
            if not isinstance(value, str)
        ]
        self._append_event(step=self._step, summary={"value": scalars})

    def write_histograms(self, arrays: Mapping[str, Any]) -> None:
        for tag, array in arrays.items():
            values = np.ravel(array).astype(float)
            counts, edges = np.histogram(values, bins=30)
            histogram = {"bucket": counts, "bucket_limit": edges[1:], "num": len(values)}
            histogram |= {"min": edges[0], "max": edges[-1]}
            histogram |= {"sum": values.sum(), "sum_squares": values @ values}
            self._append_event(
                step=self._step, summary={"value": [{"tag": tag, "histo": histogram}]}
            )

    def _append_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.append(record.getvalue())
