import json
import shutil
from pathlib import Path

import pytest

from mpirl import UsageError
from mpirl.commands import eval as evaluate


@pytest.fixture
def result(capsys):
    def as_json(run, *flags):
        assert evaluate.main([str(run), "--json", "--episodes=4", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return as_json


def test_the_runs_own_seed_repeats_its_last_test(trained, result):
    scores = result(trained.path / "policy_latest.pt", "--seed=3")
    assert scores["env_kwargs"] == {"speed": 0.5}
    for key in ("return", "length", "success_rate"):
        assert scores[key] == trained.metrics[f"test/{key}"]


@pytest.mark.slow
def test_two_ranks_give_the_result_of_one(trained, result, mpirun):
    flags = ["--env=toy_envs:RewardNeedsInfo-v0", "--episodes=5"]
    alone = result(trained.path, *flags)
    assert len(set(alone["returns"])) == 5
    assert alone["returns"] != result(trained.path, *flags, "--seed=1")["returns"]
    spread = mpirun(2, "-m", "mpirl", "eval", trained.path, "--json", *flags)
    assert json.loads(spread.stdout) == alone


def test_a_run_of_the_first_format_is_scored_in_words(capsys):
    run = Path(__file__).parents[1] / "fixtures/run-format-1"
    evaluate.main([str(run), "--episodes=2", "--max_steps=3"])
    assert "length        3\n  success rate" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--env=Pendulum-v1", r"does not fit Pendulum-v1: it observes observation\[2\], .* \[3\]"),
        ("--env=Nothing-v0", "unknown environment"),
        ("--env_kwargs=speed", "should be a JSON object"),
        ("--episodes=0", "no whole number from 1"),
    ],
)
def test_bad_input(flag, message, trained, result):
    with pytest.raises(UsageError, match=message):
        result(trained.path, flag)


def test_a_policy_without_its_run_needs_an_environment(trained, result, tmp_path):
    with pytest.raises(UsageError, match="policy_best.pt does not exist"):
        result(tmp_path)
    policy = shutil.copy(trained.path / "policy_best.pt", tmp_path)
    with pytest.raises(UsageError, match="name an --env"):
        result(policy)
    assert result(policy, "--env=toy_envs:PointGoal-v0")["lengths"] == [20] * 4
