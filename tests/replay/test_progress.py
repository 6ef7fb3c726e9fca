"""The reward for progress towards a sample's goal."""

import numpy as np
import pytest
import toy_envs
from hypothesis import given
from hypothesis import strategies as st
from replays import filled
from runs import sample_of, tiny

import mpirl
from mpirl.engine.off_policy.symptoms import values_diverged
from mpirl.mpi.world import World


def test_a_step_earns_the_weighted_distance_that_it_gains():
    replay = filled(lambda: toy_envs.PointGoal(speed=0), 1, 1, k=0, progress_reward=[3, 2])
    step = replay.buffer.take(np.array([0]))
    step["obs"][0, 2:] = 0, 0, 1, 2  # at a distance of |(3, 4)|
    step["next_obs"][0, 2:] = 1, 1, 9, 9  # of |(0, 2)|; the task has moved its goal since
    step["reward"][0] = -1
    replay.buffer.extend(step, np.array([True]))
    assert sample_of(replay, 1, np.random.default_rng(0))["reward"].item() == -1 + 5 - 2


@given(st.integers(1, 5), st.sampled_from([0, 1, 1e12]), st.booleans())
def test_progress_over_several_steps_sums_to_that_from_first_to_last(n_step, k, ends):
    def drawn(weight):
        task = {"k": k, "progress_reward": weight, "goal_noise": 0.1, "other_goal_share": 0.3}
        replay = filled(lambda: toy_envs.PointGoal(ends=ends, radius=0.4), 40, 40, **task)
        replay.n_step = n_step
        rows = sample_of(replay, 100, np.random.default_rng(1))
        rewards = rows.get("n_step_rewards", rows["reward"]).sum(axis=1)
        return rows["obs"], rows.get("n_step_obs", rows["next_obs"]), rewards

    (first, last, with_progress), (*_, plain) = drawn(7), drawn(0)
    before, after = (np.hypot(*(obs[:, 2:4] - first[:, 4:]).T) for obs in (first, last))
    np.testing.assert_allclose(with_progress - plain, 7 * (before - after), atol=1e-4)


def test_large_values_are_not_called_diverged_where_progress_explains_them():
    plain, shaped = (filled(toy_envs.PointGoal, 9, 9, progress_reward=each) for each in (0, 500))
    assert "Q diverged" in values_diverged([plain], World(None), 400, 20)
    assert values_diverged([shaped], World(None), 400, 20) is None


@pytest.mark.parametrize("weight", [0, 3])
def test_the_banner_says_when_rewards_are_shaped(weight, tmp_path):
    tiny(tmp_path, progress_reward=weight)
    assert ("note: progress_reward" in (tmp_path / "log.txt").read_text()) == bool(weight)


@pytest.mark.parametrize(
    ("alg", "flags", "message"),
    [
        ("her", {"progress_reward": [1, 2, 3]}, "progress_reward has 3 values, but a goal has 2"),
        ("her", {"progress_reward": [1, -2]}, "should be greater than or equal to 0"),
        ("ddpg_bd", {"progress_reward": 1, "aux_form": "masked"}, "aux_form=masked needs"),
    ],
)
def test_progress_is_refused_where_it_cannot_apply(alg, flags, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path, alg, **flags)
