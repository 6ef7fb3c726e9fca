"""Meta-RL learns. Each threshold is a score that the untrained policy of the same run fails."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import mpirl
from mpirl.envs.making import make_env

pytestmark = pytest.mark.slow
ADAPTATION = Path(__file__).parents[2] / "benchmarks/contest/adaptation.py"
returns = runpy.run_path(str(ADAPTATION))["returns"]


def train(folder, alg, **settings):
    brief = {"total_test_rollouts": 0, "policy_save_interval": 1000}
    return mpirl.train(alg, log_path=folder, **brief, **settings).path


def assert_scores(folder, threshold):
    before, after = returns(folder / "policy_0.pt", 20), returns(folder / "policy_latest.pt", 100)
    assert before["score"] < threshold <= after["score"]


@pytest.fixture(scope="module")
def pearl(tmp_path_factory):
    return train(tmp_path_factory.mktemp("pearl"), "pearl", total_timesteps=40_000)


def test_pearl_adapts_by_its_context(pearl):
    assert_scores(pearl, 0.45)
    assert returns(pearl / "policy_latest.pt", 40, misled=True)["score"] <= 0.1


def test_fine_tuning_closes_half_of_the_gap_on_a_goal_beyond_the_training_range(pearl, tmp_path):
    beyond = {"meta_run": pearl, "env_kwargs": {"test_parameters": [[1.5, 1.5]]}}
    before, after = (
        returns(
            train(tmp_path / name, "pearl_finetune", **beyond, **budget) / "policy_latest.pt", 50
        )
        for name, budget in (("gathered", {"total_timesteps": 200}), ("tuned", {}))
    )
    assert after["oracle"] - after["return"] <= (before["oracle"] - before["return"]) / 2


def test_the_hierarchy_adapts(tmp_path):
    assert_scores(train(tmp_path, "pearl_hierarchy", total_timesteps=24_000), 0.3)


def test_a_neural_process_lets_sac_adapt_within_an_episode(tmp_path):
    brief = {"total_survey_steps": 32_000, "process_updates": 9000, "total_timesteps": 20_000}
    assert_scores(train(tmp_path, "np_rl", meta_batch=32, **brief), 0.1)
    blind, informed = reward_errors(mpirl.load_policy(tmp_path / "policy_latest.pt").policy_state)
    assert informed < blind / 4


def reward_errors(process):
    """On held-out goals, after no context and after 20 independent transitions."""
    rng, env = np.random.default_rng(0), make_env("mpirl/PointGoal-v0", {}).unwrapped
    goals = env.parameters[env.test_tasks.start :, None].repeat(10, axis=0)
    obs, action = rng.uniform(-1, 1, (2, len(goals), 40, 2))
    reward = -np.linalg.norm(obs + 0.1 * action - goals, axis=-1, keepdims=True)
    rows = torch.tensor(np.concatenate([obs, action, 0.1 * action, reward], axis=-1)).float()
    context, targets = process.standardized(rows).chunk(2, dim=1)
    beliefs = (process.infer(context, torch.full_like(context[..., :1], used)) for used in (0, 1))
    return [process.errors(z, targets)[..., -1].square().mean().item() for z, _ in beliefs]
