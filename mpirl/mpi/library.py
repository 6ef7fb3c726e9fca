"""Finds which MPI library mpi4py loads, without starting MPI, which a login node may forbid."""

import subprocess
import sys

from mpirl.mpi.launcher import child_environment

_PROBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(name, ".".join(map(str, version)))
"""


def find_library() -> str | None:
    """Return the MPI library's name and version, such as "MPICH 5.0.2", or None if none loads."""
    # In a child, because a process that imports MPI this way would not start it later.
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE],
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    return probe.stdout.splitlines()[-1] if probe.returncode == 0 else None
