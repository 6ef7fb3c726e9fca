"""Recognizes the launcher that started this process, and prepares launches of new local ranks."""

import functools
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from mpirl.errors import UsageError

INSTALL_HINT = "load your site's MPI (on a Cray, cray-mpich-abi), or pip install 'mpirl[mpich]'"
# Variables rather than flags, because each MPI's launcher rejects the others' flags.
NO_BINDING = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PALS_CPU_BIND": "none",
}
# What a local launch gets unless the user or the site has said otherwise.
_LOCAL_DEFAULTS = NO_BINDING | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# These make a launcher ignore a batch allocation, of which this host need not be a part.
_STAY_ON_THIS_HOST = {
    "HYDRA_LAUNCHER": "fork",
    "OMPI_MCA_ras": "^slurm,tm,lsf,gridengine",
    "PRTE_MCA_ras": "^slurm,pbs,lsf,gridengine",
}

# Size and rank, innermost launcher first: under mpirun in a Slurm job, Slurm's are misleading.
_SIZE_AND_RANK = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_RANK_WITHOUT_SIZE = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID")
# Every mpirun sets one of these, and srun none.
_SIGNS_OF_MPIRUN = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PALS_RANKID")
# How the variables begin that launchers give to a rank. Others with the same prefixes are settings.
_JOB_VARIABLE = re.compile(
    r"""
    OMPI_(COMM_WORLD_|WORLD_|UNIVERSE_|APP_CTX_|NUM_APP_CTX|FIRST_RANKS|ARGV|COMMAND|FILE_LOCATION)
    | OMPI_MCA_(ess|pmix$|initial_wdir|mpi_oversubscribe|num_procs|cpu_type|shmem_RUNTIME)
    | OMPI_MCA_orte_(app_num|bound_at|ess_|launch$|num_|precondition|\w+_uri|\w+_session_dir)
    | PRTE_LAUNCHED | OPAL_USER_PARAMS_GIVEN
    | PMIX_(RANK|ID|NAMESPACE|HOSTNAME|VERSION|SERVER_|SYSTEM_TMPDIR|PARAM_FILE_PASSED)
    | PMIX_(DSTORE_|GDS_MODULE|PTL_MODULE|SECURITY_MODE|BFROP_)
    | PMI_(RANK|SIZE|FD|PORT|ID|JOBID|KVSNAME|HOSTNAME|SPAWNED|LOCAL_|UNIVERSE_|CONTROL_|SHARED_)
    | PALS_(APID|APINFO|RANKID|NODEID|LOCAL_|SPOOL_DIR|FD)
    | MPI_LOCAL(NRANKS|RANKID) | HYDI_CONTROL_FD | MV2_COMM_WORLD_ | SLURM_STEP_NUM_TASKS
    """,
    re.VERBOSE,
)


def launcher_size() -> int:
    """Return how many processes the MPI launcher started, or 1 without a launcher."""
    if in_interactive_step():
        return 1
    return next((int(os.environ[size]) for size in _SIZE_AND_RANK if os.environ.get(size)), 1)


def launcher_rank() -> int:
    """Return the rank that the launcher gave this process, or 0. It does not start MPI."""
    for size, rank in _SIZE_AND_RANK.items():
        if os.environ.get(size):
            return int(os.environ.get(rank, "0"))
    return next((int(os.environ[rank]) for rank in _RANK_WITHOUT_SIZE if os.environ.get(rank)), 0)


def in_interactive_step() -> bool:
    """Return whether this process was started, without a launcher, in the shell of `srun --pty`.

    That shell has the variables of rank 0 of a whole job step, whose other tasks have ended.
    """
    variables = os.environ
    if "SLURM_PTY_PORT" not in variables or variables.get("SLURM_PROCID", "0") != "0":
        return False
    if any(name in variables for name in _SIGNS_OF_MPIRUN):
        return False
    if variables.get("PMI_SIZE") not in (None, variables.get("SLURM_STEP_NUM_TASKS")):
        return False
    if "SLURM_TASK_PID" not in variables:
        return True
    import psutil

    # The ranks of an srun that is typed into that shell inherit SLURM_PTY_PORT. But only a shell
    # has a terminal and gives each command a process group of its own.
    task = int(variables["SLURM_TASK_PID"])
    with suppress(psutil.Error, OSError):
        return os.getpgid(task) != os.getpgrp() and psutil.Process(task).terminal() is not None
    return False


def job_variables() -> list[str]:
    """Return the names of the environment variables that tie this process to its launcher's job."""
    return [name for name in os.environ if _JOB_VARIABLE.match(name)]


def child_environment() -> dict[str, str]:
    """Return the environment variables for a child process, be it a launcher or a plain program.

    They keep the user's and the site's MPI settings, but omit this rank's own variables: a child
    that inherits those takes itself for that rank, and crashes or hangs.
    """
    inherited = job_variables()
    kept = {name: value for name, value in os.environ.items() if name not in inherited}
    return _LOCAL_DEFAULTS | kept | _STAY_ON_THIS_HOST


def find_mpirun() -> str | None:
    """Return the path of the `mpiexec` or `mpirun` that mpirl uses, or None if there is none."""
    # An MPI wheel puts its launcher beside Python, and mpi4py prefers that wheel's library.
    for path in (str(Path(sys.executable).parent), None):
        for name in ("mpiexec", "mpirun"):
            if program := shutil.which(name, path=path):
                return program
    return None


def mpirun_command(ranks: int, program: str | None = None) -> list[str]:
    """Return the mpirun prefix of a command that runs ``ranks`` processes on this host.

    Run it with the variables of ``child_environment()``. ``program`` is the launcher, if it is not
    to be that of ``find_mpirun()``.
    """
    program = program or find_mpirun()
    if program is None:
        raise UsageError(f"found no mpiexec: {INSTALL_HINT}")
    # Only -n is the same everywhere. The other flags keep the ranks here in a batch allocation.
    version = _version_text(program)
    here = []
    if "Intel" in version.partition("\n")[0]:
        here = ["-hosts", "localhost"]
    elif re.search("HYDRA|Open MPI|OpenRTE", version):
        here = ["-host", f"localhost:{ranks}"]
    elif "pals" in Path(program).resolve().parts:  # Cray's, which begins with the job's first node
        here = ["--ppn", str(ranks)]
    return [program, *here, "-n", str(ranks)]


@functools.cache
def _version_text(program: str) -> str:
    """Return what a launcher prints for `--version`, which tells whose it is."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            [program, "--version"],
            env=child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=30,
        ).stdout
    return ""
