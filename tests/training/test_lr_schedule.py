"""`--lr_schedule` sets the learning rates of the last stage, and of nothing else."""

import math
from collections import defaultdict

import pytest
from runs import assert_same_run, tiny

from mpirl import UsageError
from mpirl.algorithms.td3 import TD3Learner
from mpirl.optim import MpiOptimizer

QUIET = {"total_test_rollouts": 0}


@pytest.fixture
def rates(monkeypatch):
    """The distinct rates with which each optimizer has stepped, in replayed updates too."""
    seen, apply_adam = defaultdict(dict), MpiOptimizer._apply_adam

    def spy(optimizer, *arguments):
        seen[optimizer][optimizer.lr] = None
        apply_adam(optimizer, *arguments)

    monkeypatch.setattr(MpiOptimizer, "_apply_adam", spy)
    return lambda: [[*each] for each in seen.values()]


@pytest.mark.parametrize(
    ("name", "factor"),
    [("linear", lambda x: 1 - x), ("cosine", lambda x: math.cos(math.pi * x / 2) ** 2)],
)
def test_each_optimizer_falls_from_its_own_rate(tmp_path, rates, name, factor):
    tiny(tmp_path, "td3", lr_schedule=name, critic_lr=0.01, actor_lr=0.002, **QUIET)
    factors = [factor(steps / 144) for steps in range(48, 144, 12)]
    assert rates() == [pytest.approx([lr * each for each in factors]) for lr in (0.01, 0.002)]


def test_a_fitting_stage_follows_it(tmp_path, rates):
    tiny(tmp_path / "run", "bc", lr_schedule="linear", lr=0.03, **QUIET)
    assert rates() == [pytest.approx([0.03, 0.02, 0.01])]


def test_ppo_falls_by_default_and_its_curiosity_does_not(tmp_path, rates):
    tiny(tmp_path, "ppo", lr=0.03, curiosity="icm", curiosity_lr=0.5, **QUIET)
    assert sorted(rates()) == [pytest.approx([0.03, 0.02, 0.01]), [0.5]]


def test_a_resume_goes_on_along_the_same_schedule(tmp_path):
    options = {"lr_schedule": "cosine", **QUIET}
    tiny(tmp_path / "whole", "sac", **options)
    tiny(tmp_path / "broken", "sac", callback=lambda row: row["epoch"] == 2, **options)
    tiny(tmp_path / "broken", "sac", resume=True, **options)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_learner_may_set_its_own_rate_only_under_the_constant_one(tmp_path, rates, monkeypatch):
    def halve(learner, batch):
        learner.critic_optimizer.lr /= 2

    monkeypatch.setattr(TD3Learner, "before_update", halve)
    tiny(tmp_path / "constant", "td3", critic_lr=0.01, **QUIET)
    assert rates()[0] == [0.01 / 2**number for number in range(1, 25)]
    with pytest.raises(UsageError, match="self.critic_optimizer, which --lr_schedule=linear"):
        tiny(tmp_path / "linear", "td3", lr_schedule="linear", **QUIET)
