import numpy as np
import pytest
import toy_envs
from hypothesis import given
from hypothesis import strategies as st
from replays import filled
from runs import sample_of

from mpirl.envs.goals import GoalTask
from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.replay import Replay
from mpirl.replay.transfer import merge_buffer, restored

EPISODES = st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=5)


def stored(replay):
    return replay.buffer.take(np.arange(replay.buffer.oldest, replay.buffer.added))


@given(
    EPISODES,
    st.integers(1, 90),
    st.integers(1, 40),
    st.sampled_from(["future", "final", "episode"]),
)
def test_a_goal_comes_from_the_right_part_of_the_same_episode(episodes, steps, capacity, strategy):
    replay = filled(lambda: toy_envs.Counter(episodes), steps, capacity, strategy)
    outcomes = {tuple(row) for row in stored(replay)["next_obs"][:, :2]}
    rows = sample_of(replay, 300, np.random.default_rng(1))
    for (episode, t, *goal), next_obs, (reward,) in zip(
        rows["obs"], rows["next_obs"], rows["reward"], strict=True
    ):
        assert tuple(goal) in outcomes
        assert goal[0] == episode
        assert list(next_obs) == [episode, t + 1, *goal]
        assert reward == (0 if goal[1] == t + 1 else -1)
        if strategy != "episode":
            assert goal[1] > t
        if strategy == "final":
            assert (episode, goal[1] + 1) not in outcomes


@given(EPISODES, st.integers(1, 90), st.integers(1, 40))
def test_time_limits_bootstrap_and_keep_the_true_last_observation(episodes, steps, capacity):
    rows = stored(filled(lambda: toy_envs.Counter(episodes), steps, capacity))
    everything = [
        (number, t, terminates and t + 1 == length)
        for number, (length, terminates) in enumerate(episodes * steps)
        for t in range(length)
    ]
    expected = everything[:steps][-capacity:]
    assert rows["obs"][:, :2].tolist() == [[number, t] for number, t, _ in expected]
    assert rows["next_obs"][:, :2].tolist() == [[number, t + 1] for number, t, _ in expected]
    assert rows["terminated"][:, 0].tolist() == [ended for *_, ended in expected]


@pytest.mark.parametrize(
    ("strategy", "goals"), [("future", [3, 4, 5]), ("episode", [1, 2, 3, 4, 5])]
)
def test_k_of_k_plus_one_goals_are_replaced_evenly(strategy, goals):
    replay = filled(lambda: toy_envs.Counter([(5, False)]), 10, 10, strategy, k=4)
    rows = replay.sampler.read(replay.buffer, np.full(20_000, 2), np.random.default_rng(0))
    values, counts = np.unique(rows["obs"][:, 3], return_counts=True)
    assert values.tolist() == [-1, *goals]
    np.testing.assert_allclose(counts / 20_000, [0.2] + [0.8 / len(goals)] * len(goals), atol=0.015)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "ends"),
    [
        ("TellsEnding-v0", {}, True),
        ("PointGoal-v0", {"ends": True}, True),
        ("PointGoal-v0", {}, False),
    ],
)
def test_termination_follows_the_new_goal(env_id, kwargs, ends):
    replay = filled(lambda: make_env(env_id, kwargs), 800, 800, "episode")
    assert stored(replay)["terminated"].any() == ends
    rows = sample_of(replay, 5000, np.random.default_rng(0))
    assert 0 < (rows["reward"] == 0).mean() < 1
    np.testing.assert_array_equal(rows["terminated"], (rows["reward"] == 0) & ends)


def test_a_reward_that_ignores_its_goal_is_pointed_out():
    env = toy_envs.PointGoal()
    env.compute_reward = lambda achieved, desired, info: info["is_success"] - 1.0
    (note,) = GoalTask(FlatEnv(env, "probe")).notes
    assert "ignore its goals" in note


def test_a_failure_ends_the_episode_whatever_the_goal():
    replay = filled(lambda: toy_envs.Counter([(4, True)]), 12, 12, "episode")
    rows = sample_of(replay, 200, np.random.default_rng(0))
    np.testing.assert_array_equal(rows["terminated"][:, 0], rows["next_obs"][:, 1] == 4)


@pytest.mark.parametrize(
    ("name", "cost", "row_by_row"),
    [
        ("RewardNeedsInfo", 0.1, False),
        ("OnlyBatches", 0.1, False),
        ("IndexesByInfo", 0, False),
        ("OptionalInfo", 0.1, True),
        ("WrongOnBatch", 0, True),
        ("RaisesOnBatch", 0, True),
    ],
)
def test_odd_reward_functions_give_right_rewards(name, cost, row_by_row):
    replay = filled(lambda: make_env(f"{name}-v0", {}), 100, 100)
    rows = sample_of(replay, 500, np.random.default_rng(0))
    missed = np.linalg.norm(rows["next_obs"][:, 2:4] - rows["next_obs"][:, 4:], axis=1) >= 0.15
    expected = -1.0 * missed - cost * np.square(rows["action"]).mean(axis=1)
    np.testing.assert_allclose(rows["reward"][:, 0], expected, atol=1e-6)
    assert any("row by row" in note for note in replay.sampler.task.notes) == row_by_row


@pytest.mark.parametrize(
    ("env_id", "wrong"), [("FetchPush-v4", False), ("HandManipulatePen-v1", True)]
)
def test_the_stock_pen_is_found_to_be_wrong_on_a_batch(env_id, wrong):
    task = GoalTask(FlatEnv(make_env(env_id, {}), "probe"))
    assert any("compute_reward is wrong on a batch" in note for note in task.notes) == wrong


@given(EPISODES, st.integers(1, 60), st.integers(1, 30), st.integers(1, 70))
def test_absorbing_keeps_the_newest_rows_and_their_episodes_apart(episodes, steps, old, new):
    source = filled(lambda: toy_envs.Counter(episodes), steps, old)
    target = Replay(ReplayBuffer(new, source.buffer.widths), source.sampler)
    for _ in range(2):
        merge_buffer(target.buffer, restored(source.buffer.state_dict()))
    twice = np.tile(stored(source)["obs"], (2, 1))
    np.testing.assert_array_equal(stored(target)["obs"], twice[-new:])
    obs = sample_of(target, 200, np.random.default_rng(0))["obs"]
    assert ((obs[:, 2] == obs[:, 0]) & (obs[:, 3] > obs[:, 1])).all()


class MovesOnce(toy_envs.Counter):
    """The achieved goal changes in the third step of every other episode."""

    def observe(self):
        achieved = np.float32([self.episode, self.episode % 2 and self.t >= 3])
        return {"achieved_goal": achieved, "desired_goal": np.float32([-1, self.t])}


@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_the_moving_share_comes_from_steps_before_a_move(share):
    replay = filled(lambda: MovesOnce([(10, False)]), 200, 200, k=0, moving_share=share)
    episode, _, _, t = sample_of(replay, 20_000, np.random.default_rng(1))["obs"].T
    before_a_move = (episode % 2 == 1) & (t < 3)
    assert before_a_move.mean() == pytest.approx(share + (1 - share) * 3 / 20, abs=0.01)


def test_the_moving_share_is_uniform_while_nothing_has_moved():
    replay = filled(lambda: MovesOnce([(10, False)]), 10, 200, k=0, moving_share=1)
    assert set(sample_of(replay, 500, np.random.default_rng(1))["obs"][:, 3]) == set(range(10))


def test_other_goals_are_desired_ones_of_any_step():
    replay = filled(lambda: MovesOnce([(10, False)]), 200, 200, other_goal_share=0.3)
    rows = sample_of(replay, 20_000, np.random.default_rng(1))
    other = rows["obs"][:, 2] == -1
    assert other.mean() == pytest.approx(0.3, abs=0.01)
    assert set(rows["obs"][other, 3]) == set(range(10))
    assert (rows["reward"][other] == -1).all()


def test_goal_noise_spreads_the_new_goals_and_their_rewards_follow():
    replay = filled(lambda: toy_envs.PointGoal(speed=0), 20, 20, goal_noise=0.1)
    rows = sample_of(replay, 4000, np.random.default_rng(1))
    offset = rows["obs"][:, 4:] - rows["next_obs"][:, 2:4]
    np.testing.assert_allclose(offset.std(axis=0), 0.1, rtol=0.05)
    np.testing.assert_array_equal(rows["reward"][:, 0], -1.0 * (np.hypot(*offset.T) >= 0.15))


@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_frontier_leads_up_to_the_outcome_nearest_to_the_desired_goal(offset):
    replay = filled(lambda: toy_envs.PointGoal(offset=offset), 60, 60, frontier_share=1)
    steps = stored(replay)["next_obs"]
    nearest = np.hypot(*(steps[:, 2:4] - steps[:, 4:]).T).argmin()
    rows = sample_of(replay, 2000, np.random.default_rng(1))
    assert {*map(tuple, rows["obs"][:, 4:])} == {tuple(steps[nearest, 2:4])}
    assert {*map(tuple, rows["next_obs"][:, :2])} == {*map(tuple, steps[: nearest + 1, :2])}


def test_a_frontier_goal_is_of_the_same_episode_in_samples_of_three_states():
    replay = filled(lambda: toy_envs.Counter([(1, False), (4, False)]), 50, 50, frontier_share=0.3)
    replay.sampler.needs_successor = True
    episode, t, goal_episode, goal_t = sample_of(replay, 500, np.random.default_rng(0))["obs"].T
    assert (goal_episode == episode).all() and (goal_t > t).all()
