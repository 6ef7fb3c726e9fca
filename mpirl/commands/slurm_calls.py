"""Calls sbatch and squeue so that neither a busy controller nor the user's variables mislead."""

import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from mpirl.commands.slurm_script import LOG, ONE_NODE, PAUSES, options_of
from mpirl.errors import UsageError
from mpirl.mpi.launcher import job_variables

_BUSY = re.compile(
    "timed out|unable to contact|temporarily|try again|zero bytes|connection|standby", re.IGNORECASE
)
# How the variables begin that would hide a job from squeue, or change what sbatch submits in a way
# that no option undoes.
_UNWANTED = ("SQUEUE_", "SBATCH_ARRAY_INX", "SBATCH_ERROR")
# A job that is submitted from within another would inherit these, and its srun would obey them.
_OF_THE_OUTER_JOB = re.compile(
    "SLURM_(CPU_BIND|MEM_BIND|MEM_PER_|CPUS_PER_|TRES_PER_|NTASKS_PER_|DISTRIBUTION|RESTART_COUNT"
    "|PTY_|STEP|ARRAY_)"
)
_ENDED = re.compile(
    "COMPLETED|CANCELLED|FAILED|TIMEOUT|NODE_FAIL|PREEMPTED|BOOT_FAIL|DEADLINE|OUT_OF_MEMORY"
)


def sbatch(script: str, folder: Path) -> tuple[str, str]:
    """Submit a script to Slurm as a job that logs to `folder`.

    Return the job, as `ID` or `ID;CLUSTER`, and the script as Slurm took it: without its request
    for a single node, if Slurm refused that.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOG).touch()  # Slurm fails a job without a word if it cannot open this
    except OSError as error:
        raise UsageError(f"cannot write to {error.filename}: {error.strerror}") from error
    mark = f"mpirl-{uuid.uuid4().hex}"
    for _ in _attempts():
        # SBATCH_ variables override a script's options, but not those on the command line.
        command = ["sbatch", "--parsable", f"--comment={mark}", *options_of(script)]
        result = _run(command, script)
        if result.returncode == 0:
            print(result.stderr, end="", file=sys.stderr)
            return "".join(result.stdout.split()[-1:]), script
        if not _BUSY.search(result.stderr):
            if ONE_NODE in script:
                return sbatch(script.replace(ONE_NODE, "", 1), folder)
            raise UsageError(f"Slurm refused the job: {_complaint(result)}")
        if job := _job_with_comment(mark):  # only the answer was lost
            return job, script
    raise UsageError(f"Slurm does not answer, so try again later: {_complaint(result)}")


def is_queued(job: str) -> bool:
    """Return whether a job, given as `ID` or `ID;CLUSTER`, has any task that has not ended."""
    number, _, cluster = job.partition(";")
    clusters = [f"--clusters={cluster}"] if cluster else []
    result = _squeue(f"--jobs={number}", "--format=%T", *clusters)
    if result.returncode and "Invalid job id" not in result.stderr:  # Slurm forgets ended jobs
        raise UsageError(f"cannot tell whether job {number} is still queued: {_complaint(result)}")
    return any(not _ENDED.match(state) for state in result.stdout.splitlines() if state.strip())


def _job_with_comment(comment: str) -> str | None:
    """Return the id of the user's job that has this comment, if squeue shows one."""
    listed = _squeue(f"--user={os.getuid()}", "--format=%F %k").stdout
    found = re.search(rf"(\d+) {comment}", listed)
    return found[1] if found else None


def _squeue(*options: str) -> subprocess.CompletedProcess[str]:
    """Call squeue, and again while the controller is busy."""
    for _ in _attempts():
        result = _run(["squeue", "--noheader", *options])
        if result.returncode == 0 or not _BUSY.search(result.stderr):
            break
    return result


def _attempts() -> Iterator[None]:
    """Yield once for each attempt to reach Slurm's controller, with pauses in between."""
    yield
    for pause in PAUSES:
        print(f"Slurm's controller is busy; trying again in {pause} s", file=sys.stderr)
        time.sleep(pause)
        yield


def _run(command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands on the input `text`, without the variables that would harm it."""
    dropped = {*job_variables(), "SBATCH_WAIT"}
    if "SLURM_JOB_ID" in os.environ:
        dropped.update(filter(_OF_THE_OUTER_JOB.match, os.environ))
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in dropped and not name.startswith(_UNWANTED)
    }
    try:
        return subprocess.run(command, input=text, env=variables, capture_output=True, text=True)
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")


def _complaint(result: subprocess.CompletedProcess[str]) -> str:
    return " ".join(result.stderr.split())
