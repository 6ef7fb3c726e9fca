import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import (
    TINY,
    assert_same_run,
    checkpoints,
    episodes,
    params,
    policy_weights,
    rows,
    rows_on_any_layout,
    saved,
    tiny,
    weights,
)
from toy_envs import Target, Unseeded

import mpirl
from mpirl import UsageError
from mpirl.errors import TrainingError
from mpirl.extend import Learner
from mpirl.rollout import worker
from mpirl.training.checkpoints import CHECKPOINT_FILE

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def resume(folder, **settings):
    return mpirl.train(log_path=folder, resume=True, **settings)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("whole"), workers=2, policy_save_interval=1).path


@pytest.fixture
def stopped(tmp_path):
    """The same run, with checkpoints at the steps 48 and 96."""
    for epoch in (1, 2):
        stop = {"resume": True, "callback": lambda row, epoch=epoch: row["epoch"] == epoch}
        tiny(tmp_path / "run", workers=2, policy_save_interval=1, **stop)
    return tmp_path / "run"


def test_a_larger_budget_extends_a_run_and_a_smaller_one_is_refused(whole, tmp_path):
    tiny(tmp_path, workers=2, total_timesteps=96)
    assert resume(tmp_path).finished
    assert rows(tmp_path)[-1]["total/steps"] == 96
    resume(tmp_path, total_timesteps=144)
    assert_same_run(tmp_path, whole)
    with pytest.raises(UsageError, match="has taken 144 steps"):
        resume(tmp_path, total_timesteps=96)
    assert params(tmp_path)["totals"]["total_timesteps"] == 144


def test_a_moved_run_resumes(whole, stopped, tmp_path):
    assert_same_run(resume(stopped.rename(tmp_path / "moved")).path, whole)


@pytest.mark.parametrize("change", [{"gamma": 0.5}, {"workers": 3}, {"alg": "td3"}, {"seed": 1}])
def test_a_changed_experiment_is_refused_by_name(change, stopped):
    before = files(stopped)
    with pytest.raises(UsageError, match=f"cannot change {next(iter(change))} from"):
        resume(stopped, **change)
    assert files(stopped) == before


def test_a_changed_precision_is_allowed_aloud(stopped, capsys):
    assert resume(stopped, precision="bf16").finished
    assert "precision float32 to bfloat16" in capsys.readouterr().out


def test_only_the_last_two_checkpoints_are_kept(tmp_path):
    tiny(tmp_path, checkpoint_seconds=1e-9)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] in (
        ["000012", "000013"],
        ["000013", "000012"],
    )


@pytest.mark.parametrize("damage", ["cut", "gone", "flipped"])
def test_a_damaged_checkpoint_falls_back_aloud_and_rewinds_the_folder(
    damage, whole, stopped, capsys
):
    file = checkpoints(stopped)[-1] / "worker-1.pt"
    data = bytearray(file.read_bytes())
    data[
        data.index(
            saved(stopped, file.name)["0"]["experience"]["buffer"]["table"].numpy().tobytes()
        )
    ] ^= 1
    file.unlink()
    if damage != "gone":
        file.write_bytes(data[:-99] if damage == "cut" else data)
    assert not resume(stopped, max_seconds=1e-9).finished
    assert "skipped a damaged checkpoint" in capsys.readouterr().out
    assert rows(stopped) == rows(whole)[:2]
    np.testing.assert_array_equal(
        policy_weights(stopped / "policy_latest.pt"), policy_weights(whole / "policy_1.pt")
    )
    assert [path.name for path in checkpoints(stopped)] == ["000001", "000003"]
    assert_same_run(resume(stopped).path, whole)


def test_without_a_whole_checkpoint_nothing_is_deleted(stopped):
    for checkpoint in checkpoints(stopped):
        (checkpoint / "learner.pt").write_bytes(b"")
    before = files(stopped)
    with pytest.raises(UsageError, match="no checkpoint in .* is whole"):
        resume(stopped)
    assert files(stopped) == before


def test_a_newer_format_is_refused_by_name(stopped):
    file = checkpoints(stopped)[-1] / "learner.pt"
    torch.save(torch.load(file) | {"version": 99}, file)
    with pytest.raises(UsageError, match="learner.pt has format version 99"):
        resume(stopped)


def test_a_run_without_a_checkpoint_starts_again_and_keeps_its_old_files(whole, stopped):
    old_log = rows(stopped)
    shutil.rmtree(stopped / "checkpoints")
    assert_same_run(resume(stopped).path, whole)
    assert rows(stopped / "abandoned-1") == old_log


def test_a_save_that_runs_out_of_space_leaves_the_checkpoint_before(tmp_path):
    settings = {"hidden": 64, "resume": True}  # a policy fits the limit below; a learner does not
    tiny(tmp_path / "run", callback=lambda row: row["epoch"] == 1, **settings)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(TrainingError, match="cannot save a checkpoint .*: File too large"):
            resume(tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["000001"]
    assert_same_run(resume(tmp_path / "run").path, tiny(tmp_path / "whole", **settings).path)


@pytest.mark.parametrize("cause", ["unseeded", "too long"])
def test_an_episode_that_cannot_be_rebuilt_begins_anew_aloud(cause, tmp_path, capsys, monkeypatch):
    if cause == "too long":
        monkeypatch.setattr(worker, "MAX_REPLAYED_STEPS", 20)
    env = {
        "unseeded": {"env": Unseeded},
        "too long": {"env": Target, "env_kwargs": {"length": None}},
    }[cause] | {"total_test_rollouts": 0}
    tiny(tmp_path, "td3", total_timesteps=48, **env)
    resume(tmp_path, total_timesteps=60)
    assert "this resume is not exact" in capsys.readouterr().out
    starts = saved(tmp_path, "worker-0.pt")["0"]["experience"]["buffer"]["episodes"][:, 0]
    assert starts.tolist() == [0] * 48 + [48] * 12


def test_a_wrapper_that_remembers_earlier_episodes_makes_a_resume_inexact_aloud(tmp_path, capsys):
    tiny(tmp_path, "td3", env="toy_envs:growing_rewards", total_timesteps=48)
    resume(tmp_path, total_timesteps=60)
    assert "this resume is not exact" in capsys.readouterr().out


def test_a_budget_cut_to_the_steps_taken_still_ends_with_a_row(tmp_path):
    stop = {"env": "toy_envs:Faulty", "env_kwargs": {"fault": "SIGUSR1", "at": 60}}
    run = tiny(tmp_path, "td3", total_test_rollouts=0, save_path=tmp_path / "final", **stop)
    assert (run.finished, (tmp_path / "final").exists()) == (False, False)
    assert resume(tmp_path, total_timesteps=60).metrics["total/steps"] == 60
    assert (tmp_path / "final").exists()


def test_a_learners_numpy_numbers_and_lists_of_networks_are_saved(tmp_path):
    class Odd(Learner):
        def __init__(self, fill):
            self.number, self.text = np.float32(fill), "not state"
            self.parts = [torch.nn.Linear(1, 1), {"table": np.full(2, fill)}]

        update = None

    first, second = Odd(1), Odd(2)
    CHECKPOINT_FILE.write(tmp_path / "state", first.state_dict())
    second.load_state_dict(CHECKPOINT_FILE.read(tmp_path / "state"))
    assert (second.number, second.parts[1]["table"].tolist()) == (1, [1, 1])
    assert second.parts[0].weight == first.parts[0].weight


@pytest.mark.slow
def test_four_workers_go_from_4_ranks_to_1_to_2_and_lose_nothing(tmp_path):
    """Stopped by a signal within an epoch, so that the ranks hold unwritten sums."""
    settings = {
        "workers": 4,
        "total_timesteps": 480,
        "total_buffer_size": 480,
        "total_epoch_steps": 192,
        "eval_env_kwargs": {"rank": 99},  # so that only a worker's environment sends the signal
    }
    settings |= {"alg": "td3", "env": "toy_envs:Faulty", "resume": True}
    tiny(tmp_path / "whole", env_kwargs={"fault": "SIGUSR1", "rank": 99}, **settings)
    settings["env_kwargs"] = {"fault": "SIGUSR1", "at": 45}

    def train():
        return tiny(tmp_path / "elastic", **settings).finished

    assert mpirl.launch(train, 4, timeout=200) == [False] * 4
    assert not train()
    assert mpirl.launch(train, 2, timeout=200) == [True] * 2
    assert rows(tmp_path / "elastic") == rows_on_any_layout(tmp_path / "whole")
    for index in range(4):
        ours, theirs = (
            saved(tmp_path / run, f"worker-{index}.pt")["0"]["experience"]["buffer"]["table"]
            for run in ("elastic", "whole")
        )
        assert len(ours) == 120
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert [len(log) for log in episodes(tmp_path / "elastic")] == [12] * 4


def test_a_fork_keeps_what_fits_and_says_what_does_not(whole, tmp_path, capsys):
    def fork(name, **changes):
        run = mpirl.train(init_from=whole, log_path=tmp_path / name, total_timesteps=0, **changes)
        buffer = saved(run.path, "worker-0.pt")["0"]["experience"]["buffer"]
        return run.path, len(buffer["table"]), capsys.readouterr().out

    before = files(whole)
    folder, kept, said = fork("gamma", gamma=0.5, workers=1)
    np.testing.assert_array_equal(weights(folder), weights(whole))
    assert (params(folder)["gamma"], params(folder)["hidden"]) == (0.5, TINY["hidden"])
    assert (kept, "not kept" in said) == (96, False)
    assert resume(folder, total_timesteps=12).metrics["total/updates"] == 3  # no second warm-up

    _, kept, said = fork("wider", hidden=9, total_buffer_size=40)
    assert kept == 20
    assert "shapes differ: actor, critic, target_actor" in said
    assert "the oldest transitions" in said

    folder, kept, said = fork("td3", alg="td3", env_kwargs={"speed": 0.1})
    np.testing.assert_array_equal(
        policy_weights(folder), policy_weights(whole / "policy_latest.pt")
    )
    assert (kept, "environment changed: the buffers" in said) == (0, True)
    assert files(whole) == before


def test_a_run_folder_of_format_1_opens_and_resumes(tmp_path):
    """The figures are those of the release that wrote it. Never write the folder anew."""
    recorded_action, recorded_loss = [-0.016119, -0.002968], 0.469578
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    obs = {"observation": [0.5, -0.5], "achieved_goal": [0.5, -0.5], "desired_goal": [0, 0.25]}
    assert mpirl.load_policy(folder)(obs).tolist() == pytest.approx(recorded_action, abs=1e-5)
    old_log = rows(folder)
    assert resume(folder).finished
    assert rows(folder)[: len(old_log)] == old_log
    assert [row["total/steps"] for row in rows(folder)] == [0, 48, 96, 144]
    assert "not exact" not in (folder / "log.txt").read_text()
    assert rows(folder)[-1]["loss/critic"] == pytest.approx(recorded_loss, rel=1e-3)
