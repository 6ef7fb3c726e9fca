"""The child process that follows a run's `progress.csv`, and sends each new row to one tracker.

It reads a `TrackedRun` from its input, and finishes when that is closed. The tracker says how many
rows it has, so after a kill or an outage none is missed, and none is sent twice.
"""

import csv
import fcntl
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from mpirl.errors import one_line
from mpirl.logger import csv_text
from mpirl.mpi.processes import kill_descendants
from mpirl.tracking.children import FINISHED, GRACE_SECONDS, TrackedRun
from mpirl.tracking.services import MLflow, Row, WeightsAndBiases

_POLL_SECONDS = 5
_RETRY_SECONDS = 60


class Ending(threading.Event):
    """The end of a launch, as an event that also tells whether the run is complete."""

    is_finished = False


def rows_from(path: Path, first: int) -> Iterator[Row]:
    """Yield the numbers in each whole row of a CSV log, from the row with this index on."""
    with path.open("rb") as file:
        records = csv_text.whole_records(file)
        columns = csv_text.parse_header(next(records, b""))
        for cells in csv.reader(each.decode() for each in islice(records, first, None)):
            row = {}
            for key, cell in zip(columns, cells, strict=True):
                with suppress(ValueError):  # text, or an empty cell
                    row[key] = float(cell)
            yield row


def follow(service: str, run: TrackedRun, is_over: Ending) -> bool:
    """Send the log's rows until training is over, and tell whether the tracker has them all."""
    tracker = {"wandb": WeightsAndBiases, "mlflow": MLflow}[service](run)
    sent, has_warned = None, False
    while True:
        is_last_pass = is_over.is_set()
        try:
            sent = tracker.open() if sent is None else sent
            for row in rows_from(Path(run.folder, "progress.csv"), sent):
                tracker.send(row, sent)
                sent += 1
            if is_last_pass:
                tracker.close(is_finished=is_over.is_finished)
                return True
        except Exception as error:
            if not has_warned:
                cause = one_line(error)
                print(f"mpirl: training goes on, but {service} failed: {cause}", file=sys.stderr)
            if is_last_pass:
                return False
            sent, has_warned = None, True
        is_over.wait(_RETRY_SECONDS if sent is None else _POLL_SECONDS)


def _await_end_of_training(commands: IO[bytes], is_over: Ending) -> None:
    is_over.is_finished = commands.read() == FINISHED
    is_over.set()
    time.sleep(GRACE_SECONDS)
    kill_descendants(os.getpid())
    os._exit(1)


def _await_predecessor(lock: IO[str]) -> None:
    """Let the sender of a killed launch finish, which takes it no longer than its grace."""
    for _ in range(GRACE_SECONDS):
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(1)
        except OSError:  # the file system has no locks
            break
    return None


def main(service: str) -> int:
    """Follow the run that the input describes, and return the exit status."""
    # Unbuffered, or the thread that waits on it would hold a lock that Python needs at exit.
    commands = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    run, is_over = TrackedRun(**json.loads(commands.readline())), Ending()
    threading.Thread(target=_await_end_of_training, args=[commands, is_over], daemon=True).start()
    run.own_folder.mkdir(exist_ok=True)
    with (run.own_folder / f"{service}.lock").open("a") as lock:
        _await_predecessor(lock)
        return 0 if follow(service, run, is_over) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
