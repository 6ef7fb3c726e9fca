"""Reads the environment variables that mpirun or srun set, and removes them for child processes."""

import os
import shutil
import sys
from pathlib import Path

from mpirl.errors import UsageError

# Size and rank, innermost launcher first: under mpirun in a Slurm job, Slurm's are misleading.
_SIZE_AND_RANK = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_JOB_PREFIXES = ("OMPI_", "PMIX_", "PMI_", "PRTE_", "HYDRA_", "OPAL_", "SLURM_STEP_NUM_TASKS")
# Variables rather than flags, because each MPI's launcher rejects the other's flags.
_LOCAL_LAUNCH = {
    "HYDRA_LAUNCHER": "fork",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def launcher_size() -> int:
    """Return how many processes the MPI launcher started, or 1 without a launcher."""
    return next((int(os.environ[size]) for size in _SIZE_AND_RANK if os.environ.get(size)), 1)


def launcher_rank() -> int:
    """Return the rank that the launcher gave this process, or 0. It does not start MPI."""
    for size, rank in _SIZE_AND_RANK.items():
        if os.environ.get(size):
            return int(os.environ.get(rank, "0"))
    return int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK") or 0)


def job_variables() -> list[str]:
    """Return the names of the environment variables that tie this process to its launcher's job."""
    # OPAL_PREFIX only says where a relocated Open MPI is installed.
    return [name for name in os.environ if name.startswith(_JOB_PREFIXES) and name != "OPAL_PREFIX"]


def child_environment() -> dict[str, str]:
    """Return the environment variables for a child process, be it a launcher or a plain program.

    They omit this rank's own: a child that inherits those takes itself for that rank, and crashes
    or hangs.
    """
    inherited = job_variables()
    return {k: v for k, v in os.environ.items() if k not in inherited} | _LOCAL_LAUNCH


def mpirun_command(ranks: int) -> list[str]:
    """Return the mpirun prefix of a command that runs ``ranks`` processes on this host.

    Run it with the variables of ``child_environment()``.
    """
    # An MPI wheel puts its launcher beside Python, and mpi4py prefers that wheel's library.
    for path in (str(Path(sys.executable).parent), None):
        for name in ("mpiexec", "mpirun"):
            if program := shutil.which(name, path=path):
                # Naming the host keeps the ranks here, inside a batch allocation too.
                return [program, "-host", f"localhost:{ranks}", "-n", str(ranks)]
    raise UsageError("found no mpiexec: load your site's MPI, or pip install 'mpirl[mpich]'")
