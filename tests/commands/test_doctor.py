"""tests/cluster/open_mpi.sh also crosses two real MPIs."""

import os
import re

import pytest

from mpirl.commands import diagnostics, doctor
from mpirl.mpi.world import World


@pytest.fixture
def examine(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_RENDER_SCRIPT", "")  # the test on two ranks tries the real one
    return lambda: (doctor.main([]), capsys.readouterr().out)


def test_under_a_launcher_the_first_rank_reports_on_all(mpirun):
    result = mpirun(2, "-m", "mpirl", "doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    topics = re.findall(r"^(?:ok|note) +(\S+)", result.stdout, re.MULTILINE)
    assert (
        " ".join(topics)
        == "library launcher ranks Allreduce cores threads kernels bfloat16 CUDA rendering"
    )
    assert re.search(r"ranks +2 on ", result.stdout)
    assert result.stdout.count("\nnote ") == result.stdout.count(" cure: ")


def test_alone_it_tries_each_launcher(examine, tmp_path, monkeypatch):
    ours = doctor.mpirun_command(2)
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho ----; echo unsupported PMI version; exit 1")
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    status, report = examine()
    assert status == 1
    assert f"{ours[0]} matches the library" in report
    assert re.search(f"FAIL launcher +{tmp_path}/mpirun cannot run .*: unsupported PMI", report)
    assert f"cure: put {os.path.dirname(ours[0])} first on PATH" in report


def test_lone_copies_are_diagnosed(examine, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")  # as under a plain srun
    status, report = examine()
    assert status == 1
    assert re.search(r"FAIL launcher .* 2 lone copies.*\n +cure: .* srun --mpi=", report)
    assert "bfloat16" in report


def test_a_missing_library_is_diagnosed(examine, tmp_path, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path))
    status, report = examine()
    assert status == 1
    assert re.search(r"FAIL library .*\n +cure: .*mpirl\[mpich\]", report)
    assert "bfloat16" in report


def test_a_hanging_launcher_is_given_up(monkeypatch):
    monkeypatch.setattr(doctor, "PROBE_SECONDS", 0.2)
    (finding,) = doctor._run_ranks("mpirun", ["sleep", "60"], os.environ, "MPICH", "a cure")
    assert finding.level == "FAIL" and "no answer" in finding.text


def test_the_rendering_cure_is_one_that_works(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(
        doctor, "_RENDER_SCRIPT", "import os; assert os.environ['MUJOCO_GL'] == 'osmesa'"
    )
    assert doctor._check_rendering().cure == "export MUJOCO_GL=osmesa"


def test_shared_and_idle_cores_are_noted(monkeypatch):
    def noted():
        return {
            found.topic for found in diagnostics.hardware_findings(world) if found.level == "note"
        }

    world = World(None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    world.cores, world.oversubscribed = 1, True
    assert noted() & {"cores", "threads"} == {"cores"}
    world.cores, world.oversubscribed = 4, False
    assert noted() & {"cores", "threads"} == {"threads"}
