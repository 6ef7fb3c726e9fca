"""The command on real ranks: what it prints and how it exits."""

import re
import signal
import subprocess
import sys
import time

import pytest
from runs import assert_same_run, rows, tiny, tiny_command

import mpirl
from mpirl.errors import TrainingError
from mpirl.mpi.launcher import child_environment


def faulty(folder, fault, **settings):
    kwargs = {"fault": fault, "rank": 1, "at": 50, "stamp": str(folder / "stamp")}
    settings["total_test_rollouts"] = 0  # or the test environment would reach the fault first
    return tiny_command(folder, alg="td3", env="toy_envs:Faulty", env_kwargs=kwargs, **settings)


def test_help_needs_no_torch_and_lists_an_algorithms_settings(mpirun):
    plain = mpirun(None, "-X", "importtime", "-m", "mpirl.run", "--help")
    assert (plain.returncode, "--total_batch_size" in plain.stdout) == (0, True)
    assert not re.search(r"\| +(torch|mpi4py)\b", plain.stderr)
    her = mpirun(None, "-X", "importtime", "-m", "mpirl", "train", "--alg=her", "--help")
    assert re.search(r"--action_l2 [^\[]*\[1.0\]", her.stdout)
    assert "torch._dynamo" not in her.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 3}, "unknown setting batchsize; did you mean batch_size"),
        pytest.param(
            {"env": "FetchPush-v3"}, "current version, FetchPush-v4", marks=pytest.mark.exhaustive
        ),
        ({"alg": "td3", "env": "toy_envs:odd_bounds_on_rank_one"}, "rank 1 on .*: action space is"),
    ],
)
def test_a_shared_fault_is_one_line_with_status_2(settings, message, tmp_path, mpirun):
    result = mpirun(2, *tiny_command(tmp_path, **settings))
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(f"mpirl: .*{message}.*\n", result.stderr)


@pytest.mark.parametrize(
    ("fault", "cause", "tracebacks"),
    [
        ("raise", "RuntimeError: the simulator broke", 1),
        pytest.param(
            "reward",
            "the reward is NaN or infinite at step 50 of worker 1",
            0,
            marks=pytest.mark.exhaustive,
        ),
        ("freeze", "", None),
        pytest.param("exit", "SystemExit", 1, marks=pytest.mark.slow),
        pytest.param("SIGSTOP", "", None, marks=pytest.mark.slow),
        pytest.param("segfault", None, None, marks=pytest.mark.slow),
        pytest.param("SIGKILL", None, None, marks=pytest.mark.slow),
    ],
)
def test_a_fault_on_one_rank_ends_the_job(fault, cause, tracebacks, tmp_path, mpirun):
    stall = 3 if fault in ("freeze", "SIGSTOP") else 0
    result = mpirun(2, *faulty(tmp_path, fault, stall_seconds=stall or 600))
    assert time.time() - float((tmp_path / "stamp").read_text()) < 10 + stall
    assert result.returncode not in (0, 2, 75)
    if cause is not None:
        (line,) = re.findall("mpirl: rank.*", result.stderr)
        assert re.match(rf"mpirl: rank 1 on \S+: {cause}", line)
    if tracebacks is not None:
        assert result.stderr.count("Traceback") == tracebacks


def test_an_environment_that_one_rank_cannot_make_gets_a_traceback(tmp_path, mpirun):
    result = mpirun(2, *tiny_command(tmp_path, alg="td3", env="toy_envs:broken_on_rank_one"))
    assert (result.returncode, result.stderr.count("Traceback")) == (1, 1)
    assert re.match("mpirl: rank 1 on .*no licence", result.stderr.splitlines()[-1])


@pytest.mark.parametrize("what", ["observation", "reward", "gradient"])
def test_what_is_not_finite_is_named_and_never_saved(what, tmp_path):
    settings = {"env_kwargs": {"fault": what, "at": 50}, "total_test_rollouts": 0}
    settings["normalize_rewards"] = False  # so that a huge reward overflows the loss
    with pytest.raises(TrainingError, match=rf"^the {what} is NaN or infinite .*step \d+"):
        tiny(tmp_path, "td3", env="toy_envs:Faulty", checkpoint_seconds=1e-9, **settings)
    assert abs(mpirl.load_policy(tmp_path / "policy_latest.pt")([1.0])) <= 1


@pytest.mark.parametrize(
    "name",
    ["SIGTERM", *(pytest.param(name, marks=pytest.mark.slow) for name in ("SIGUSR1", "SIGINT"))],
)
def test_a_signal_sent_twice_to_one_rank_checkpoints_with_status_75(name, tmp_path, mpirun):
    result = mpirun(2, *faulty(tmp_path, name))
    assert (result.returncode, result.stderr) == (75, "")
    assert "stopped by a signal at step 108" in result.stdout


def test_a_signal_during_start_up_loses_nothing(tmp_path):
    command = [sys.executable, "-X", "importtime", *tiny_command(tmp_path / "run")]
    with subprocess.Popen(
        command, env=child_environment(), stderr=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stderr if "torch" in line)
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=120)
    assert (job.returncode, len(rows(tmp_path / "run"))) == (75, 1)
    mpirl.train(log_path=tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tiny(tmp_path / "whole").path)


def test_one_process_trains_without_an_mpi_library(tmp_path, mpirun):
    result = mpirun(None, *tiny_command(tmp_path), env={"MPI4PY_LIBMPI": str(tmp_path / "none.so")})
    assert (result.returncode, "MPI: none" in result.stdout) == (0, True)
