"""Finds which MPI library mpi4py loads, and knows what each needs of srun and of containers."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from mpirl.mpi.launcher import child_environment

_PROBE = """
import json, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(json.dumps([MPI.get_vendor(), MPI.Get_library_version()]))
"""
_INTEL_PMI = "I_MPI_PMI_LIBRARY"
_NO_DIRECT_READS = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "UCX_POSIX_USE_PROC_LINK": "n",
}


def find_library() -> str | None:
    """Return the MPI library's name and version, such as "MPICH 5.0.2", or None if none loads.

    It does not start MPI, which a login node may forbid.
    """
    # In a child, because a process that imports MPI this way would not start it later.
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE],
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    return None if probe.returncode else library_name(*json.loads(probe.stdout.splitlines()[-1]))


def library_name(vendor: tuple[str, tuple[int, ...]], version_text: str) -> str:
    """Return a library's name and version, from mpi4py's `get_vendor` and `Get_library_version`."""
    if cray := re.search(r"CRAY MPICH version ([\d.]+)", version_text, re.IGNORECASE):
        return f"Cray MPICH {cray[1]}"  # mpi4py takes it for the MPICH that it derives from
    name, version = vendor
    return f"{name} {'.'.join(map(str, version))}"


def srun_needs(library: str) -> tuple[str | None, dict[str, str]]:
    """Return the value for `srun --mpi` and the environment variables that a library needs.

    None stands for the site's default.
    """
    if library.startswith("Cray"):
        return None, {}
    if library.startswith("Intel"):
        client = os.environ.get(_INTEL_PMI) or _slurms_pmi2_library()
        protocols = {"libpmi": "none", "libpmix": "pmix"}
        return protocols.get(Path(client).name.partition(".")[0], "pmi2"), {_INTEL_PMI: client}
    return "pmix" if library.startswith("Open MPI") else "pmi2", {}


def srun_advice(library: str) -> str:
    """Return the srun command that suits an MPI library, for a message."""
    protocol, variables = srun_needs(library)
    settings = "".join(f"{name}={value} " for name, value in variables.items())
    return f"{settings}srun --mpi={protocol or 'cray_shasta'}"


def adapt_to_container() -> None:
    """Keep MPI from reading other ranks' memory directly, if this rank is in a user namespace.

    Apptainer gives each rank its own, and Linux forbids such reads between them. MPICH 5 would then
    return wrong sums of large arrays, without an error. Call this before MPI starts.
    """
    with suppress(OSError):
        if Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
            for name, value in _NO_DIRECT_READS.items():
                os.environ.setdefault(name, value)


def _slurms_pmi2_library() -> str:
    """Return the path of Slurm's libpmi2, or else its bare name, for the loader to find."""
    prefix = Path(shutil.which("srun") or "/usr/bin/srun").resolve().parents[1]
    patterns = ("lib*/libpmi2.so*", "lib*/*/libpmi2.so*")
    found = [path for pattern in patterns for path in sorted(prefix.glob(pattern))]
    return str(found[0]) if found else "libpmi2.so"
