"""What bin/setup, bin/train and setup.py decide. Nothing is installed or built."""

import errno
import fcntl
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    """Runs bin/setup on an empty folder, and returns its commands that install torch."""
    script = runpy.run_path(str(ROOT / "bin/setup"))["main"].__globals__
    commands = []

    def succeeds(*command):
        commands.append(command)
        return "broken" not in command

    pinned = next(w for w in (ROOT / "constraints.txt").read_text().split() if "torch==" in w)
    for name in ("pip-1", pinned.replace("==", "-") + "+cpu"):
        (metadata := tmp_path / f"lib/python3/site-packages/{name}.dist-info").mkdir(parents=True)
        (metadata / "INSTALLER").touch()
    script.update(VENV=tmp_path, KERNELS=tmp_path, PYTHON=Path(sys.executable), succeeds=succeeds)
    script.update(STAMP=tmp_path / "setup.json", LOG=tmp_path / "setup.log")
    monkeypatch.setattr(sys, "argv", ["setup"])
    for name in ("MPIRL_MPI", "MPIRL_TORCH_INDEX"):
        monkeypatch.delenv(name, raising=False)

    def run(**variables):
        commands.clear()
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            script["main"]()
        return [command for command in commands if "torch" in command]

    return run


def test_another_torch_index_replaces_torch_once_and_is_remembered(set_up):
    assert set_up() == []
    for _ in range(2):
        with pytest.raises(SystemExit):
            set_up(MPIRL_TORCH_INDEX="broken")
    (command,) = set_up(MPIRL_TORCH_INDEX="cuda")
    assert {"--force-reinstall", "cuda"} < set(command)
    assert set_up(MPIRL_TORCH_INDEX="cuda") == set_up() == []


def test_a_cray_needs_neither_flock_nor_mpirun(set_up, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / "srun").touch(0o755)
    set_up(MPIRL_MPI="site", PATH=str(tmp_path))
    assert "fingerprint" in (tmp_path / "setup.json").read_text()


@pytest.mark.parametrize("free_threaded", [0, 1])
def test_only_a_python_with_a_stable_abi_gets_a_wheel_for_it(monkeypatch, free_threaded):
    given = {}
    setuptools = SimpleNamespace(Extension=lambda name, **options: options, setup=given.update)
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": free_threaded}.get)
    runpy.run_path(str(ROOT / "setup.py"))
    assert ("py_limited_api" in given["options"]["bdist_wheel"]) != free_threaded


@pytest.mark.parametrize(("launcher", "expected"), [("mpiexec", "none 1"), ("srun", "pmix 1")])
def test_bin_train_takes_the_launcher_that_there_is(tmp_path, launcher, expected):
    (folder := tmp_path / "bin").mkdir()
    shutil.copy(ROOT / "bin/train", folder)
    for name in ("bash", "dirname", "realpath"):
        (folder / name).symlink_to(shutil.which(name))
    for name, body in {"setup": "", launcher: "echo $2 $SLURM_MPI_TYPE $SLURM_OVERLAP"}.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    shell = {"SLURM_JOB_ID": "7", "SLURM_PTY_PORT": "40000", "SLURM_MPI_TYPE": "pmix"}
    said = subprocess.check_output([folder / "train", "-np", "2"], env=shell | {"PATH": folder})
    assert said.decode().strip() == f"2 {expected}"
