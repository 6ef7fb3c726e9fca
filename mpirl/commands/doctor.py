"""Check MPI, the hardware and rendering, and say how to cure what is wrong.

Run it alone, or as you would train: `mpirun -np 8 mpirl doctor`, `srun mpirl doctor`.
It exits with status 1 if a finding says FAIL. A note is no obstacle to training.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress

from mpirl.commands import diagnostics
from mpirl.commands.diagnostics import REPORT_PREFIX, Finding, hardware_findings
from mpirl.commands.parser import Parser
from mpirl.errors import UsageError
from mpirl.mpi.launcher import (
    INSTALL_HINT,
    child_environment,
    launcher_rank,
    launcher_size,
    mpirun_command,
)
from mpirl.mpi.library import find_library, srun_advice
from mpirl.mpi.processes import kill_tree
from mpirl.mpi.world import World

PROBE_SECONDS = 120
_RANK_COMMAND = [sys.executable, "-m", diagnostics.__name__]
_RENDER_SCRIPT = """
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
with mujoco.Renderer(model, 8, 8) as renderer:
    renderer.render()
"""


def main(arguments: list[str]) -> int:
    """Run `mpirl doctor` with these command-line arguments, and return the exit status."""
    Parser("doctor", __doc__).parse_args(arguments)
    if launcher_rank() > 0:
        _probe([*_RANK_COMMAND, "hardware"], os.environ)
        return 0  # whatever happened, or the launcher would end the first rank before it reports
    failed = False
    for finding in _examine():
        print(f"{finding.level:5}{finding.topic:11}{finding.text}", flush=True)
        if finding.cure:
            print(f"{'':16}cure: {finding.cure}", flush=True)
        failed |= finding.level == "FAIL"
    return int(failed)


def _examine() -> Iterator[Finding]:
    """Run all checks of `mpirl doctor`, and yield their results in the order of the report."""
    library = find_library()
    launched = launcher_size() > 1
    found: list[Finding] = []
    if library is None:
        text = "no MPI library loads, so only a single process can train"
        yield Finding("library", text, INSTALL_HINT, "FAIL")
    else:
        yield Finding("library", library)
        found = _join_job(library) if launched else _try_launchers(library)
    yield from found
    if not any(finding.topic == "cores" for finding in found):
        yield from hardware_findings(World(None))
    yield _check_rendering()


def _join_job(library: str) -> list[Finding]:
    """Check the MPI launcher that started this process, through a child that joins its job.

    The child inherits the launcher's variables and socket, and so becomes the rank.
    """
    cure = (
        f"start the job with the mpirun that belongs to {library}, or with {srun_advice(library)}"
    )
    return _run_ranks("this launcher", [*_RANK_COMMAND, "hardware"], os.environ, library, cure)


def _try_launchers(library: str) -> list[Finding]:
    """Test MPI by starting two ranks with mpirl's launcher, and with any other `mpirun` on PATH."""
    try:
        chosen, *options = mpirun_command(2)
    except UsageError:
        return [Finding("launcher", "found no mpirun", f"use srun, {INSTALL_HINT}", "note")]
    environment = child_environment()
    on_path = shutil.which("mpirun")
    cure = f"put the mpirun that belongs to {library} first on PATH"
    found = _run_ranks(chosen, [chosen, *options, *_RANK_COMMAND], environment, library, cure)
    if on_path and not os.path.samefile(os.path.dirname(on_path), os.path.dirname(chosen)):
        if found[0].level == "ok":
            cure = f"put {os.path.dirname(chosen)} first on PATH"
        command = [*mpirun_command(2, on_path), *_RANK_COMMAND]
        verdict, *_ = _run_ranks(on_path, command, environment, library, cure)
        found.insert(1, verdict)
    return found


def _run_ranks(
    launcher: str, command: list[str], environment: Mapping[str, str], library: str, cure: str
) -> list[Finding]:
    """Run a command that starts MPI ranks, and return the results of their checks.

    The first result says whether the launcher works with the MPI library.
    """
    status, lines = _probe(command, environment)
    if report := next((line for line in lines if line.startswith(REPORT_PREFIX)), None):
        measured = [Finding(*fields) for fields in json.loads(report.removeprefix(REPORT_PREFIX))]
        return [Finding("launcher", f"{launcher} matches the library"), *measured]
    # mpirl's own line says most. Otherwise, MPI's first words do.
    said = [line for line in lines if line.startswith("mpirl: ")] or lines or [f"status {status}"]
    cause = said[0].removeprefix("mpirl: ").partition(", because")[0]
    cause = f"no answer in {PROBE_SECONDS} s" if status is None else cause
    return [Finding("launcher", f"{launcher} cannot run {library}: {cause}", cure, "FAIL")]


def _check_rendering() -> Finding:
    """Try to draw a frame with MuJoCo, and if that fails, look for a backend that can."""

    def works(**variables: str) -> bool:
        return (
            _probe([sys.executable, "-c", _RENDER_SCRIPT], child_environment() | variables)[0] == 0
        )

    if works():
        return Finding("rendering", "MuJoCo draws a frame")
    cure = next(
        (f"export MUJOCO_GL={name}" for name in ("egl", "osmesa") if works(MUJOCO_GL=name)),
        "install OSMesa (Debian: libosmesa6), and export MUJOCO_GL=osmesa",
    )
    return Finding("rendering", "MuJoCo cannot draw; training does not need it", cure, "note")


def _probe(command: list[str], environment: Mapping[str, str]) -> tuple[int | None, list[str]]:
    """Run a command. Return its exit status (None after a hang) and its output's lines of words."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            close_fds=False,
        )
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = child.wait(PROBE_SECONDS)
        kill_tree(child)
        output.seek(0)
        return status, [line.strip() for line in output if any(map(str.isalpha, line))]
