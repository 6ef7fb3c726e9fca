"""Which relabelled steps end their episode, in tasks that have no `compute_terminated`."""

import numpy as np
import pytest
import toy_envs
from gymnasium.wrappers import TimeLimit
from replays import ALWAYS, filled
from runs import record, sample_of

from mpirl.datasets.files import load_episodes
from mpirl.envs.goals import GoalTask
from mpirl.envs.stepping import FlatEnv
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.replay import Replay
from mpirl.replay.samplers import HindsightSampler
from mpirl.replay.transfer import fill

RADIUS = 0.4


class DenseGoal(toy_envs.PointGoal):
    def __init__(self, ends=True):
        super().__init__(ends=ends, radius=RADIUS)

    def compute_reward(self, achieved, desired, info):
        return 3 - np.linalg.norm(achieved - desired, axis=-1) - info["effort"]


class LenientSuccess(toy_envs.PointGoal):
    """Its reward is sparse, and it ends with success from farther away than that pays."""

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) >= 0.1).astype(float)


def relabelled(replay):
    rows = sample_of(replay, 4000, np.random.default_rng(0))
    distance = np.linalg.norm(rows["next_obs"][:, 2:4] - rows["next_obs"][:, 4:], axis=1)
    return distance, rows["terminated"][:, 0] > 0


def assert_ends_within_radius(replay):
    distance, ended = relabelled(replay)
    assert ended[distance < 0.95 * RADIUS].all()
    assert not ended[distance >= RADIUS].any()


def test_a_dense_task_ends_within_its_tolerance_also_after_a_resume():
    replay = filled(lambda: TimeLimit(DenseGoal(), 20), 800, 800, "episode")
    assert_ends_within_radius(replay)
    resumed = HindsightSampler(replay.sampler.task, "episode", ALWAYS)
    resumed.load_state_dict(replay.sampler.state_dict())
    assert_ends_within_radius(Replay(replay.buffer, resumed))


def test_a_dataset_shows_the_tolerance(tmp_path):
    path = record(tmp_path / "a.npz", "toy_envs:PointGoal-v0", 60, ends=True, radius=RADIUS)
    episodes = load_episodes(path)
    sampler = HindsightSampler(GoalTask(FlatEnv(DenseGoal(), "probe")), "episode", ALWAYS)
    buffer = ReplayBuffer(len(episodes), sampler.widths(6, 2))
    fill(buffer, sampler, episodes, range(len(episodes)))
    assert_ends_within_radius(Replay(buffer, sampler))


def test_a_dense_task_that_goes_on_at_its_goal_never_ends():
    replay = filled(lambda: TimeLimit(DenseGoal(ends=False), 20), 200, 200, "episode")
    assert not relabelled(replay)[1].any()


@pytest.mark.parametrize("radius", [0.1, RADIUS])
def test_a_sparse_task_ends_only_where_it_pays(radius):
    replay = filled(
        lambda: TimeLimit(LenientSuccess(ends=True, radius=radius), 20), 800, 800, "episode"
    )
    distance, ended = relabelled(replay)
    np.testing.assert_array_equal(ended, distance < 0.1)
