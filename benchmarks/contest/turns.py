"""A trainer's side of the contest. The peers import it too, so it needs only Python itself."""

import json
import resource
import socket
import sys
import time
from typing import Any

FOLDER = sys.argv[1]
TASK: dict[str, Any] = json.loads(sys.argv[2])
BLOCK: int = TASK.pop("block")  # steps in a turn, and random steps before the first


class Turns:
    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"{FOLDER}/turns")
        self._line = connection.makefile("rw")

    def wait(self) -> bool:
        """False once the contest is over."""
        go = bool(self._line.readline())
        self._began = time.perf_counter()
        return go

    def report(self, **figures: float) -> None:
        figures["seconds"] = time.perf_counter() - self._began
        figures["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(json.dumps(figures), file=self._line, flush=True)
