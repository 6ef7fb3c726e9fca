"""On-policy learners seek unusual states in rollouts whose rewards give them nothing to learn."""

import numpy as np
import pytest
from runs import last_stage

import mpirl
from mpirl.engine.on_policy.novelty import has_nothing_to_learn, with_novelty


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return last_stage(tmp_path_factory.mktemp("run"), "ppo")


@pytest.mark.parametrize(
    ("rewards", "terminates", "has_seen_reward", "expected"),
    [
        ([-1, -1], False, True, True),
        ([-1, -1], True, True, False),  # ending sooner is better
        ([-1, 0], False, True, False),
        ([1, 1], False, True, False),  # a pole that stays up
        ([0, 0], True, False, True),
        ([0, 0], False, True, False),  # penalties that are now avoided
    ],
)
def test_which_rollouts_teach_nothing(stage, rewards, terminates, has_seen_reward, expected):
    rollouts = [{"terminated": np.array([False, terminates]), "is_real": np.ones(2, bool)}]
    found = has_nothing_to_learn(
        stage.job, rollouts, np.array([rewards]), has_seen_reward=has_seen_reward
    )
    assert found == expected


def test_the_bonus_favours_the_unusual_state_and_keeps_the_mean_reward(stage):
    rollouts = [{"next_obs": np.float32([[0.1, -0.1], [2, 1]]), "is_real": np.ones(2, bool)}]
    rewards = with_novelty(stage.job, rollouts, np.float32([[-2, -2]]), lambda obs: obs)
    np.testing.assert_allclose(rewards, [[-3.4, -0.6]], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [100, 101])
def test_ppo_swings_acrobot_up_on_seeds_that_keep_still_without_the_bonus(seed, tmp_path):
    brief = {"total_timesteps": 16_384, "total_epoch_steps": 4096, "total_test_rollouts": 0}
    brief |= {"lr_schedule": "constant", "save_plot": False}
    run = mpirl.train("ppo", "Acrobot-v1", **brief, seed=seed, log_path=tmp_path)
    assert run.metrics["train/return"] > -400  # a random policy gets -499
