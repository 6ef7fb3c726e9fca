"""Starts trainers, pins them to cores, and lets them take turns at a block of steps.

A trainer stays alive between its turns, blocked on a socket. So start-up and compilation are paid
once and never timed, and a drift in the machine's speed meets all trainers alike.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from select import select
from statistics import median
from typing import Any, TextIO

from mpirl.mpi.launcher import child_environment, mpirun_command
from mpirl.mpi.processes import kill_tree

HERE = Path(__file__).parent
Figures = dict[str, float]


@dataclass(frozen=True)
class Entrant:
    name: str
    command: list[str]
    task: dict[str, Any]
    cores: int
    processes: int = 1


def mpirl_entrant(name: str, ranks: int, cores: int, **task: Any) -> Entrant:
    command = [*mpirun_command(ranks), sys.executable, str(HERE / "enter_mpirl.py")]
    return Entrant(name, command, task, cores, ranks)


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


@contextmanager
def _started(entrant: Entrant) -> Iterator[list[TextIO]]:
    """A line to each of its processes."""
    cpus = sorted(os.sched_getaffinity(0))[: entrant.cores]
    environment = child_environment() | {"OPENAI_LOG_FORMAT": ""}
    environment.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/turns")
        server.listen(entrant.processes)
        process = subprocess.Popen(
            [*entrant.command, folder, json.dumps(entrant.task)],
            env=environment,
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        )
        try:
            lines: list[TextIO] = []
            while len(lines) < entrant.processes:
                if process.poll() is not None:
                    sys.exit(f"{entrant.name} ended before its first turn")
                if select([server], [], [], 1)[0]:
                    lines.append(server.accept()[0].makefile("rw"))
            yield lines
            for line in lines:
                line.close()
            process.wait()
        finally:
            kill_tree(process)


def _turn(lines: list[TextIO]) -> Figures:
    for line in lines:
        print(file=line, flush=True)
    reports = [json.loads(line.readline()) for line in lines]
    return {key: max(report[key] for report in reports) for key in reports[0]}


def compete(entrants: list[Entrant], warm_up: int, rounds: int) -> dict[str, Figures]:
    """By name: the median of each figure over the rounds, after `warm_up` blocks of learning."""
    with ExitStack() as stack:
        lines = {entrant.name: stack.enter_context(_started(entrant)) for entrant in entrants}
        played = [{name: _turn(lines[name]) for name in lines} for _ in range(warm_up + rounds)]
    return {
        name: {key: median(turns[name][key] for turns in played[warm_up:]) for key in figures}
        for name, figures in played[0].items()
    }
