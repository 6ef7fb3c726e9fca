"""What mpirun or srun says in the environment, and how to start processes apart from it."""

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
    """How many processes the launcher started; 1 without a launcher."""
    return next((int(os.environ[size]) for size in _SIZE_AND_RANK if os.environ.get(size)), 1)


def launcher_rank() -> int:
    """This process's rank according to the launcher, without starting MPI; 0 without one."""
    for size, rank in _SIZE_AND_RANK.items():
        if os.environ.get(size):
            return int(os.environ.get(rank, "0"))
    return int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK") or 0)


def job_variables() -> list[str]:
    """The variables that tie this process to its launcher's job."""
    # OPAL_PREFIX only says where a relocated Open MPI is installed.
    return [name for name in os.environ if name.startswith(_JOB_PREFIXES) and name != "OPAL_PREFIX"]


def child_environment() -> dict[str, str]:
    """The environment for any child process, be it a launcher or a plain program.

    A child that inherits a rank's variables takes itself for that rank, and crashes or hangs.
    """
    inherited = job_variables()
    return {k: v for k, v in os.environ.items() if k not in inherited} | _LOCAL_LAUNCH


def mpirun_command(ranks: int) -> list[str]:
    """The start of a command that runs ``ranks`` processes here, in ``child_environment()``."""
    # An MPI wheel puts its launcher beside Python, and mpi4py prefers that wheel's library.
    for path in (str(Path(sys.executable).parent), None):
        for name in ("mpiexec", "mpirun"):
            if program := shutil.which(name, path=path):
                # Naming the host keeps the ranks here, inside a batch allocation too.
                return [program, "-host", f"localhost:{ranks}", "-n", str(ranks)]
    raise UsageError("found no mpiexec: load your site's MPI, or pip install 'mpirl[mpich]'")
