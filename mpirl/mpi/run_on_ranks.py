"""Implements ``mpirl.launch``, which runs a function on new ranks and collects their results."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from mpirl.errors import UsageError
from mpirl.mpi import abort, faults
from mpirl.mpi.launcher import child_environment, mpirun_command
from mpirl.mpi.processes import kill_tree

T = TypeVar("T")

_RANK_PROGRAM = """\
import sys
sys.path[:] = sys.argv[2:]
del sys.argv[2:]
from mpirl.mpi.run_on_ranks import serve
serve(sys.argv.pop())
"""


class LaunchError(RuntimeError):
    """Raised by ``launch`` when a rank has failed. The message holds that rank's traceback."""


def launch(fn: Callable[[], T], ranks: int, *, timeout: float | None = None) -> list[T]:
    """Call ``fn()`` on ``ranks`` new MPI ranks on this machine, and return their results in order.

    Works from a script, a notebook, or a rank of another job. The ranks share this process's
    ``sys.path``, working directory and output. Raises ``LaunchError`` if a rank fails,
    ``UsageError`` if all ranks raise it, and ``TimeoutError`` after ``timeout`` seconds.
    """
    if not isinstance(ranks, int) or ranks < 1:
        raise UsageError(f"ranks must be a positive integer, not {ranks!r}")
    if not callable(fn):
        raise UsageError(f"launch needs a function to call, not {fn!r}")
    with tempfile.TemporaryDirectory(prefix="mpirl-launch-") as name:
        folder = Path(name)
        (folder / "function").write_bytes(_pickle_function(fn))
        program = [sys.executable, "-c", _RANK_PROGRAM, name, *map(os.fspath, sys.path)]
        job = subprocess.Popen(
            [*mpirun_command(ranks), *program], env=child_environment(), stdin=subprocess.DEVNULL
        )
        try:
            status = job.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{ranks} ranks did not finish within {timeout} s") from None
        finally:
            kill_tree(job)
        results = [folder / f"result-{rank}" for rank in range(ranks)]
        if status == 0 and all(result.exists() for result in results):
            return [pickle.loads(result.read_bytes()) for result in results]
        report = (folder / "report").read_text() if (folder / "report").exists() else ""
        if status == 2 and report:
            raise UsageError(report.removeprefix("mpirl: ").strip())
        raise LaunchError(f"the job ended with status {status}\n{report}".strip())


@functools.cache
def why_no_mpi() -> str | None:
    """Return why MPI ranks cannot be launched on this machine, or None if they can."""
    try:
        mpirun_command(1)
    except UsageError as error:
        return str(error)
    probe = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False)
    return "mpi4py or its MPI library is missing" if result.returncode else None


def serve(name: str) -> None:
    """Run one launched rank: call the function pickled in the folder ``name``, save its result."""
    folder = Path(name)
    abort.report_descriptor = os.open(folder / "report", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def main() -> int:
        from mpirl.mpi.world import get_world

        world = get_world()
        with faults.abort_on_error():
            result = pickle.loads((folder / "function").read_bytes())()
            (folder / f"result-{world.rank}").write_bytes(cloudpickle.dumps(result))
        return 0

    faults.run_main(main)


def _pickle_function(fn: Any) -> bytes:
    """Pickle a function, with its module's helpers too if the ranks could not import them."""
    inner = fn
    while isinstance(inner, functools.partial):
        inner = inner.func
    module = sys.modules.get(getattr(inner, "__module__", ""))
    if module is None or module.__name__ == "__main__" or _is_importable(module.__name__):
        return bytes(cloudpickle.dumps(fn))
    cloudpickle.register_pickle_by_value(module)  # such as a test that pytest loaded by its path
    try:
        return bytes(cloudpickle.dumps(fn))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _is_importable(name: str) -> bool:
    package = name.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)
