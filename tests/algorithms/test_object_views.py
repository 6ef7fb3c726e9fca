"""What the object methods show their networks: views under a new goal, and the episode's mode."""

from contextlib import ExitStack
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch
from runs import batch_of, last_stage, rows, sample_of, tiny

import mpirl
from mpirl.envs.making import make_env
from mpirl.envs.objects.actuation import ObjectAlone
from mpirl.envs.objects.point_push import PointPush
from mpirl.envs.objects.views import ObjectViews
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.training.loop import Loop

PUSH = {"env": "mpirl/PointPush-v0", "preset": "none", "total_test_rollouts": 0}
MODE = {"env_kwargs": {"observe_obj_grp": True}, "ai_object_rate": 0.5}


class SeesDistance(PointPush):
    """Its view is no linear function of the goal."""

    def object_views(self, observation):
        offset = observation["desired_goal"] - self.position_in(observation)
        return [observation | {"observation": np.linalg.norm(offset, axis=-1, keepdims=True)}]

    def position_in(self, observation):
        return observation["achieved_goal"]

    def object_tasks(self):
        return [lambda: ObjectAlone(type(self)(actuated=True), 0.0, 20)]


class SeesDistanceOfOwnValues(SeesDistance):
    def position_in(self, observation):
        return observation["observation"][..., 2:4]


class AloneWithSwappedGoals(ObjectAlone):
    """A wrapper that changes the goals needs a `compute_reward` of its own."""

    def compute_reward(self, achieved, desired, info):
        return self.unwrapped.compute_reward(achieved[..., ::-1], desired[..., ::-1], info)


class SeesSwappedGoals(SeesDistance):
    """The goal of its view is not the start of the robot's."""

    def object_views(self, observation):
        goals = {key: observation[key][..., ::-1] for key in ("achieved_goal", "desired_goal")}
        return [goals | {"observation": goals["desired_goal"] - goals["achieved_goal"]}]

    def object_tasks(self):
        return [lambda: AloneWithSwappedGoals(type(self)(actuated=True), 0.0, 20)]


def limited(kind):
    return lambda: gymnasium.wrappers.TimeLimit(kind(), 20)


def object_samples(folder, alg, **settings):
    with patch.object(Loop, "run", autospec=True, side_effect=Loop.run) as run:
        tiny(folder, alg, total_timesteps=0, **PUSH | settings)
    worker = run.call_args.args[0].stages[0].workers[0]
    drawn = sample_of(worker.experience, 200, worker.rng)
    assert drawn["relabelled"].any()
    return np.concatenate([drawn["obs"], drawn["next_obs"]])


@pytest.mark.parametrize("alg", ["ddpg_bd", "ppo_bd", "maddpg_bd", "follow_object"])
def test_the_object_learns_from_views_of_the_new_goal(alg, tmp_path):
    offset, achieved, desired = np.split(object_samples(tmp_path, alg), 3, axis=1)
    np.testing.assert_allclose(offset, desired - achieved, atol=1e-6)


def test_any_function_of_the_two_goals_follows_the_new_one(tmp_path):
    views = object_samples(tmp_path, "ddpg_bd", env=limited(SeesDistance))
    distances = np.linalg.norm(views[:, 3:] - views[:, 1:3], axis=1)
    np.testing.assert_allclose(views[:, 0], distances, atol=1e-6)


def test_a_view_may_order_its_goal_in_its_own_way(tmp_path):
    views = object_samples(tmp_path, "ddpg_bd", env=limited(SeesSwappedGoals))
    np.testing.assert_allclose(views[:, :2], views[:, 4:] - views[:, 2:4], atol=1e-6)


def test_a_whole_task_with_observations_of_its_own_is_left_as_it_is():
    views = ObjectViews(FlatEnv(PointPush(), "a test"), "PointPush", ExitStack())
    assert views.for_new_goal(0, ObservationLayout.flat(2, 2)) is not None
    assert views.for_new_goal(0, ObservationLayout.flat(5, 2)) is None


def test_a_view_that_cannot_follow_the_goal_is_refused(tmp_path):
    with pytest.raises(mpirl.UsageError, match="in a way that hindsight cannot follow"):
        object_samples(tmp_path, "ddpg_bd", env=limited(SeesDistanceOfOwnValues))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FetchPush-v4", "mpirl/FetchStack3-v0", "mpirl/FetchLongBar-v0"])
def test_the_offset_in_a_fetch_view_follows_the_new_goal(name):
    with ExitStack() as cleanup:
        env = FlatEnv(cleanup.enter_context(make_env(name, {})), "a test")
        views = ObjectViews(env, name, cleanup)
        task = FlatEnv(cleanup.enter_context(views.tasks[0]()), "a test")
        goal = task.obs[None, task.layout.desired] + 0.3
        expected = task.obs[: task.layout.own_size].copy()
        expected[6:9] += 0.3
        renewed = views.for_new_goal(0, task.layout)(task.obs[None], goal)
    np.testing.assert_allclose(renewed[0], expected, atol=1e-5)


def values_by_mode(stage):
    """For each critic, its values with the mode's input at -1 and at 1."""
    learner, place = stage.learner, stage.job.env.layout.own_size - 1
    joint = learner.object_agent.joined(batch_of(stage))
    shown = [joint.obs.index_fill(1, torch.tensor(place), mode) for mode in (-1, 1)]
    return [[side.values(obs, joint.action) for obs in shown] for side in learner.critic_groups]


@pytest.mark.parametrize(
    ("alg", "settings"),
    [
        ("maddpg", {"critic_inputs": "own"}),
        ("maddpg_r", {"env": "mpirl/PointPushTwo-v0"}),
        ("maddpg_rae", {}),
        ("maddpg_bd", {}),
    ],
)
def test_every_critic_sees_the_mode(alg, settings, tmp_path):
    stage = last_stage(tmp_path, alg, **PUSH | MODE | settings)
    assert not any(torch.equal(*values) for values in values_by_mode(stage))


def test_critics_that_were_stored_without_the_mode_keep_their_values_and_go_on(tmp_path):
    with patch("mpirl.envs.objects.views._mode_place", return_value=None):
        blind = last_stage(tmp_path, "maddpg_r", **PUSH | MODE)
    longer = last_stage(tmp_path, "maddpg_r", resume=True, total_timesteps=192, **PUSH | MODE)
    assert not any(torch.equal(*values) for values in values_by_mode(longer))

    joint = longer.learner.object_agent.joined(batch_of(longer))
    for old, new in zip(blind.learner.critic_groups, longer.learner.critic_groups, strict=True):
        new.load_state_dict(old.state_dict())
        torch.testing.assert_close(*(side.values(joint.obs, joint.action) for side in (old, new)))


def test_the_steps_of_probes_are_counted_and_survive_a_resume(tmp_path):
    """A probe plays 2 episodes of 40 steps after every 36, and an epoch has 48."""
    tiny(tmp_path, "follow_object", total_timesteps=96, **PUSH)
    tiny(tmp_path, "follow_object", resume=True, **PUSH)
    first, *later = (row["total/steps"] for row in rows(tmp_path) if "k_max" in row)
    assert [steps - first for steps in later] == [48 + 80, 96 + 160, 144 + 320]
