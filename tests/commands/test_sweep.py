"""Plans and real local sweeps. tests/cluster/slurm_sweep.sh has the job array on a real Slurm."""

import csv
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from runs import TINY, as_flags, assert_same_run, params, rows, tiny

from mpirl import UsageError
from mpirl.commands import slurm_script, sweep
from mpirl.mpi.launcher import child_environment
from mpirl.mpi.processes import is_alive

SMALL = {name: value for name, value in TINY.items() if name != "hidden"}
FLAGS = ["--log_path=s", *as_flags(SMALL)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dry_run(capsys):
    def lines(*arguments):
        assert sweep.main([*arguments, "--dry_run"]) == 0
        return capsys.readouterr().out.splitlines()[:-1]

    return lines


def table():
    with open("s/compare.csv") as file:
        return {row["group"]: int(row["seeds"]) for row in csv.DictReader(file)}


def test_a_file_and_flags_give_the_same_points_once_each(tmp_path, dry_run):
    (tmp_path / "a.toml").write_text(
        'alg = "sac"\nlog-path = "s"\nseeds = [4, 7]\n[grid]\nlr = [1e-3]\nhidden = [8, 16, 8.0]'
    )
    expected = [f"hidden={n},lr=0.001/seed={seed}" for seed in (4, 7) for n in (8, 16)]
    assert dry_run("a.toml") == expected
    flags = ["--alg", "sac", "--grid", "hidden=8, 16", "--grid=lr=1e-3,0.001", "--seeds=4,7,4"]
    assert dry_run(*flags, "--log_path=s") == expected
    assert dry_run("a.toml", "--hidden=4", "--seeds=1") == ["lr=0.001/seed=0"]
    assert os.listdir() == ["a.toml"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=hiden=8,16"], "did you mean hidden"),
        (["--grid=gamma=0.9,2"], "gamma=2/seed=0: gamma=2 is not valid"),
        (["--grid=hidden"], "as in --grid hidden=64,256"),
        (["--grid=hidden=8,"], "needs a list of values"),
        (["--grid=layers=1,2"], "layers is both fixed and in the grid"),
        (["--grid=seed=1,2"], "use seeds"),
        (["--save_path=a.pt"], "the same file"),
        (["--seeds=0"], "seeds=0 is not valid"),
        (["--seeds=501", "--grid=hidden=8,16"], "1,002 points are too many"),
        (["--search=gamma=0.5:1.5"], "gamma=1.5 is not valid"),
        (["--search=lr=0:1:log"], "above 0 on a log scale"),
        (["--search=lr=0.1:1", "--grid=hidden=8"], "a grid or a search"),
        (["--search=lr=0.1:1", "--slurm", "--time=1", "--dry_run"], "cannot be a job array"),
        (["--search=lr=0.1:1", "--key=info/distance"], "add --direction=maximize or"),
        (["--trials=3"], "only with search"),
        (["--slurm"], "--slurm needs --time"),
        (["--status"], "holds no sweep"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(flags, message):
    with pytest.raises(UsageError, match=message):
        sweep.main([*FLAGS, *flags])
    assert not os.listdir()


def test_a_search_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(UsageError, match=r"mpirl\[optuna\]"):
        sweep.main([*FLAGS, "--search=lr=0.1:1"])


def test_a_task_of_the_array_gets_its_own_flags_as_text(tmp_path, monkeypatch, capsys):
    for name, body in {
        "mpiexec": r"""printf '%s\0' "$@" >arguments; exit 75""",
        "python": "echo 1",
        "squeue": "echo RUNNING None",
        "scontrol": 'echo "$*" >requeued',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(slurm_script, "find_library", lambda: "MPICH 5.0")
    values = ['{"a": "../.."}', """{"a": "'$(touch made)' ;; `touch made`", "b": 1}"""]
    grid = f"--grid=env_kwargs={','.join(values)}"
    sweep.main([*FLAGS, grid, "--slurm", "--time=5", "--jobs=3", "--dry_run"])
    script = capsys.readouterr().out
    assert "#SBATCH --array=0-1%3\n" in script
    slurm = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    env = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run(["bash", "-c", script], env=env, timeout=30).returncode == 75
    received = (tmp_path / "arguments").read_text().split("\0")
    (folder,) = tmp_path.glob("s/env_kwargs=*/seed=0")
    assert {f"--env_kwargs={values[1]}", f"--log_path={folder}"} < set(received)
    assert (tmp_path / "requeued").read_text() == "requeue 7_1\n"
    assert not (tmp_path / "made").exists()


def test_a_failed_point_stops_no_other_and_a_resume_skips_what_is_finished(capsys, dry_run):
    grid = '--grid=env_kwargs={"typo": 1},{"speed": 0.5}'
    assert sweep.main([*FLAGS, grid, "--hidden=8", "--jobs=1"]) == 1
    said = capsys.readouterr().out
    assert "FAILED   env_kwargs=_typo" in said and "unexpected keyword argument 'typo'" in said
    assert table() == {"her": 1}
    with pytest.raises(UsageError, match="already holds a sweep: add --resume"):
        sweep.main([*FLAGS, grid])
    with pytest.raises(UsageError, match="cannot change hidden from 8 to 9"):
        sweep.main(["--log_path=s", "--resume", "--hidden=9"])
    assert ["typo" in name for name in dry_run("--log_path=s", "--resume")] == [True]
    assert len(dry_run("--log_path=s", "--resume", "--total_timesteps=200")) == 2
    assert sweep.main(["--log_path=s", "--status"]) == 1
    with pytest.raises(UsageError, match="no run has logged retrun: add --resume"):
        sweep.main(["--log_path=s", "--status", "--key=retrun"])
    sweep.main(["--log_path=s", "--resume", '--grid=env_kwargs={"speed": 0.5}', "--dry_run"])
    assert "1 earlier points, such as env_kwargs=_typo" in capsys.readouterr().err


def interrupt(flags, when, how):
    """Signal a sweep once a file matches `when`. Returns its status, when its runs are gone too."""
    command = [sys.executable, "-m", "mpirl", "sweep", *flags]
    with subprocess.Popen(command, env=child_environment()) as job:
        try:
            deadline = time.monotonic() + 120
            while not any(path.stat().st_size for path in when()):
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            runs = psutil.Process(job.pid).children(recursive=True)
            job.send_signal(how)
            status = job.wait(60)
        finally:
            job.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, runs)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return status


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_bits_of_unbroken_runs(tmp_path):
    longer = {"total_timesteps": 1200, "total_epoch_steps": 300}
    flags = [*FLAGS, *as_flags(longer), "--grid=hidden=8,16", "--seeds=2", "--jobs=2"]
    second_seed = lambda: tmp_path.glob("s/*/seed=1/progress.csv")  # noqa: E731
    assert interrupt(flags, second_seed, signal.SIGKILL) == -signal.SIGKILL
    logs = [log.read_text() for log in tmp_path.glob("s/*/*/output.log")]
    assert any("stopped by a signal" in log for log in logs)
    assert sweep.main(["--log_path=s", "--resume"]) == 0
    assert table() == {"hidden=8": 2, "hidden=16": 2}
    for folder in tmp_path.glob("s/*/seed=*"):
        assert (folder / "output.log").read_text().count("finished after") == 1
        point = {name: params(folder)[name] for name in ("hidden", "seed")}
        assert_same_run(folder, tiny(tmp_path / str(point), **longer, **point).path)


@pytest.mark.slow
def test_a_stopped_search_on_two_ranks_goes_on_and_names_its_best_trial(tmp_path, capsys):
    space = ["--search=lr=1e-4:0.1:log", "--search=hidden=4:16", "--trials=2", "--key=loss/critic"]
    flags = [*FLAGS, "--total_timesteps=960", *space, "-np", "2", "--jobs=1"]
    assert interrupt(flags, lambda: tmp_path.glob("s/*/*/progress.csv"), signal.SIGINT) == 75
    assert sweep.main(["--log_path=s", "--resume", "--jobs=1"]) == 0
    runs = list(tmp_path.glob("s/*/seed=0"))
    assert [(rows(run)[-1]["total/steps"], params(run)["ranks"]) for run in runs] == [(960, 2)] * 2
    best = params(min(runs, key=lambda run: rows(run)[-1]["loss/critic"]))
    named = capsys.readouterr().out.splitlines()[-1].split()[-2:]
    assert set(named) == {f"--lr={best['actor_lr']}", f"--hidden={best['hidden']}"}

    with pytest.raises(UsageError, match="cannot change the search over hidden"):
        sweep.main(["--log_path=s", "--resume", "--search=hidden=4,8"])
    assert (
        sweep.main(["--log_path=s", "--resume", "--key=total/steps", "--direction=maximize"]) == 0
    )
    assert "best of 2 trials, 960:" in capsys.readouterr().out
