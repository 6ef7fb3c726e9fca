"""Recognizing launchers, and launching among a site's settings, allocations and containers."""

import os
import pty
import subprocess
import sys

import pytest

from mpirl.mpi import launcher, library
from mpirl.mpi.world import World, get_world

# What `srun -n 8 --pty bash` leaves in its shell, on a site whose default is pmi2.
PTY_SHELL = {
    "SLURM_PTY_PORT": "40000",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "0",
    "PMI_SIZE": "8",
    "PMI_RANK": "0",
    "PMI_FD": "99",
}
SUM = """
import numpy
from mpirl.mpi.world import get_world
world = get_world()
total = world.allreduce(numpy.ones(100_000))[-1]
if world.rank == 0:
    print(total)
"""


@pytest.mark.parametrize(("ranks", "expected"), [(None, "1.0"), (2, "2.0")])
def test_a_job_in_an_interactive_step_has_only_its_own_ranks(mpirun, ranks, expected):
    result = mpirun(ranks, "-c", SUM, env=PTY_SHELL, timeout=60)
    assert result.stdout.strip() == expected, result.stderr


@pytest.mark.parametrize(
    ("has_terminal", "job_control", "expected"),
    [(True, "-m", 1), (True, "+m", 8), (False, "-m", 8)],
    ids=["a shell", "a wrapper under srun --pty", "a task of an srun within the shell"],
)
def test_only_the_shell_of_srun_is_no_launcher(has_terminal, job_control, expected):
    ask = "from mpirl.mpi.launcher import launcher_size; raise SystemExit(launcher_size())"
    task = f'set {job_control}; SLURM_TASK_PID=$$ "$0" -c "$1"; exit $?'
    screen, terminal = pty.openpty()
    status = subprocess.call(
        ["bash", "-c", task, sys.executable, ask],
        env=launcher.child_environment() | PTY_SHELL,
        preexec_fn=(lambda: os.login_tty(terminal)) if has_terminal else os.setsid,
        timeout=60,
    )
    os.close(screen)
    os.close(terminal)
    assert status == expected


def test_children_keep_the_sites_settings_and_lose_the_ranks_identity(monkeypatch):
    settings = ["OMPI_MCA_btl", "OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_hwloc_base_binding_policy"]
    settings += ["PMIX_MCA_gds", "PRTE_PREFIX", "OPAL_LIBDIR", "HYDRA_IFACE", "PMI_NO_FORK"]
    identity = ["OMPI_COMM_WORLD_RANK", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"]
    identity += ["PMIX_RANK", "PMIX_SERVER_URI41", "PMI_FD", "PALS_APID"]
    for name in settings + identity:
        monkeypatch.setenv(name, "given")
    kept = [name for name, value in launcher.child_environment().items() if value == "given"]
    assert sorted(kept) == sorted(settings)


def test_local_ranks_start_on_a_login_node_outside_the_allocation(mpirun, tmp_path):
    (tmp_path / "srun").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "srun").chmod(0o755)
    salloc = {"SLURM_JOBID": "7", "SLURM_JOB_ID": "7", "SLURM_TASKS_PER_NODE": "2"}
    salloc |= {"SLURM_NODELIST": "node.invalid", "SLURM_JOB_CPUS_PER_NODE": "2"}
    salloc |= {"SLURM_NNODES": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = mpirun(2, "-c", SUM, env=salloc, timeout=60)
    assert result.stdout.strip() == "2.0", result.stderr


@pytest.mark.parametrize(
    ("folder", "version", "expected"),
    [
        ("pals", "mpiexec version 1.7.1", "--ppn 2 -n 2"),
        ("intel", "Intel(R) MPI Library for Linux* OS", "-hosts localhost -n 2"),
        ("prrte", "mpiexec (Open MPI) 5.0.8", "-host localhost:2 -n 2"),
        ("other", "unrecognized option", "-n 2"),
    ],
)
def test_each_launcher_gets_only_flags_that_it_knows(tmp_path, folder, version, expected):
    program = tmp_path / folder / "mpiexec"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\necho '{version}'\n")
    program.chmod(0o755)
    assert " ".join(launcher.mpirun_command(2, str(program))[1:]) == expected


def test_srun_is_told_what_each_library_needs(tmp_path, monkeypatch):
    text = "MPI VERSION    : CRAY MPICH version 8.1.28.2 (ANL base 3.4a2)"
    cray = library.library_name(("MPICH", (3, 4, 0)), text)
    assert (cray, library.srun_needs(cray)) == ("Cray MPICH 8.1.28.2", (None, {}))
    for name in ("bin/srun", "lib64/libpmi2.so"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("I_MPI_PMI_LIBRARY", raising=False)
    expected = f"I_MPI_PMI_LIBRARY={tmp_path}/lib64/libpmi2.so srun --mpi=pmi2"
    assert library.srun_advice("Intel MPI 2021.9") == expected
    monkeypatch.setenv("I_MPI_PMI_LIBRARY", "/site/libpmix.so.2")
    assert library.srun_needs("Intel MPI 2021.9")[0] == "pmix"


def test_ranks_in_user_namespaces_of_their_own_exchange_large_messages(mpirun):
    """As under Apptainer without setuid."""
    if subprocess.call("unshare -Ur true", shell=True):
        pytest.skip("this machine allows no user namespaces")
    enter = "import os, sys; os.execvp('unshare', ['unshare', '-Ur', *sys.argv[1:]])"
    result = mpirun(2, "-c", enter, sys.executable, "-c", SUM, timeout=60)
    assert result.stdout.strip() == "2.0", result.stderr


def test_mpi_gets_gpu_memory_only_if_the_user_says_so(monkeypatch):
    if (comm := get_world().comm) is None:
        pytest.skip("needs an MPI library")
    monkeypatch.delenv("MPIRL_CUDA_AWARE_MPI", raising=False)
    assert not World(comm).cuda_aware
    monkeypatch.setenv("MPIRL_CUDA_AWARE_MPI", "1")
    assert World(comm).cuda_aware
