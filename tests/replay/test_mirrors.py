import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import last_stage, sample_of, tiny

import mpirl
from mpirl.config.presets import find_preset
from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv
from mpirl.replay.mirrors import fitting, reflect


def preset_mirrors(name):
    env = FlatEnv(make_env(name, {}), "test")
    mirrors = find_preset("her", name, None)[1]["mirrors"]
    reflections = fitting(mirrors, env.layout, env.actions.size)
    assert len(reflections) == len(mirrors) > 0
    return env, reflections


@given(st.integers(0, 1000))
def test_a_mirrored_push_is_what_the_environment_does(seed):
    env, reflections = preset_mirrors("mpirl/PointPush-v0")
    actions = np.random.default_rng(seed).uniform(-1, 1, (20, 2)).astype(np.float32)
    for reflection in reflections:
        env.reset(seed)
        start, seen = env.obs, [env.step(action).next_obs for action in actions]
        env.reset(seed)
        point = env.env.unwrapped
        point.pushers[0], point.puck, *_, point.goal = reflection.of_obs(start).reshape(5, 2)
        mirrored = [env.step(reflection.of_action(action)).next_obs for action in actions]
        np.testing.assert_allclose(mirrored, reflection.of_obs(np.array(seen)), atol=1e-5)


@pytest.mark.parametrize("name", ["FetchPush-v4", "FetchPickAndPlace-v4", "FetchSlide-v4"])
def test_the_mirrors_of_fetch_match_its_simulation(name):
    """The arm is only roughly symmetric. A wrong sign would be off by twice the value."""
    env, _ = preset_mirrors(name)
    robot = env.env.unwrapped

    def spin_past(place, turn, velocity, spin, action):
        env.reset(0)
        robot.data.joint("object0:joint").qpos = [*place, 1, *turn]
        robot.data.joint("object0:joint").qvel = [*velocity, *spin]
        return env.step(action).next_obs[:25]

    place, turn, velocity, spin = np.array([[1.5, 0.9, 1], [0.1, 0.2, 0.3], [2, 3, 1], [4, 5, 6]])
    action = np.array([0.8, -0.9, 0.5, 1], dtype=np.float32)
    seen = np.append(spin_past(place, turn, velocity, spin, action), np.zeros(6))
    for mirror in find_preset("her", name, None)[1]["mirrors"]:
        start = robot.reset()[0]["observation"][mirror["goal"][0]]
        assert mirror["plane"] == pytest.approx(start, abs=0.03)
        (reflection,) = fitting([mirror | {"plane": start}], env.layout, 4)
        flip = reflection.of_action(np.ones(4))[:3]
        there = reflection.of_obs(np.concatenate([np.zeros(25), place, place]))[-3:]
        got = spin_past(
            there, -flip * turn, flip * velocity, -flip * spin, reflection.of_action(action)
        )
        np.testing.assert_allclose(got, reflection.of_obs(seen)[:25], atol=0.012)


def test_each_mirror_takes_half_of_the_rows_whole():
    _, reflections = preset_mirrors("mpirl/PointPush-v0")
    rows = {"obs": np.ones((4000, 10)), "next_obs": np.ones((4000, 10))}
    rows = reflect(rows | {"action": np.ones((4000, 2))}, reflections, np.random.default_rng(0))
    np.testing.assert_array_equal(rows["obs"], np.tile(rows["action"], 5))
    np.testing.assert_array_equal(rows["obs"], rows["next_obs"])
    counts = np.unique(rows["action"], axis=0, return_counts=True)[1]
    np.testing.assert_allclose(counts, [1000] * 4, rtol=0.1)


@pytest.mark.parametrize(
    ("mirror", "message"),
    [
        ({"vectors": [2]}, "the observation has 2 values, so it has no index 2"),
        ({"action": [5]}, "the action has 2 values"),
        ({"vector": [0]}, "mirrors=.* is not valid"),
        ({"swapped": [[0]]}, "mirrors=.* is not valid"),
    ],
)
def test_a_bad_mirror_is_refused(mirror, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path, mirrors=[mirror])


def test_a_mirror_for_other_sizes_is_left_out_aloud(tmp_path):
    tiny(tmp_path, mirrors=[{"sizes": [25, 3, 4], "vectors": [7]}])
    assert "are left out" in (tmp_path / "log.txt").read_text()


def target(**kwargs):
    return {"env": "toy_envs:Target", "env_kwargs": kwargs}


@pytest.mark.parametrize(
    ("alg", "task", "mirror", "message"),
    [
        ("dqn", {}, {"action": [0, 1]}, "a Discrete action has no negative"),
        ("td3", target(low=[-1], high=[3]), {"action": [0]}, "index 0 of the action has the bo"),
        ("td3", target(low=[0, 0], high=[1, 2]), {"swapped_actions": [[0, 1]]}, "RescaleAction"),
        ("td3", target(observations="discrete"), {"vectors": [1]}, "index 1 .* is 0 or 1"),
        ("td3", target(observations="nested"), {"positions": [5], "plane": 0.4}, "5 .* is 0 or 1"),
        ("td3", target(observations="nested"), {"swapped": [[0, 6]]}, "index 0 .* is 0 or 1"),
        ("td3", target(observations="image"), {"vectors": [3]}, "index 3 .* lies outside"),
    ],
)
def test_a_mirror_that_leaves_the_spaces_is_refused(alg, task, mirror, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path, alg, mirrors=[mirror], resume=True, **task)  # which begins a new run


def test_a_mirror_may_swap_classes_flip_a_bit_and_negate_a_number():
    env = FlatEnv(make_env("toy_envs:Target", {"observations": "nested"}), "test")
    mirror = {"swapped": [[0, 1]], "positions": [4], "plane": 0.5, "vectors": [6], "action": [0]}
    (reflection,) = fitting([mirror], env.layout, 1)
    assert reflection.fault(env.env.observation_space, env.layout, env.actions) is None


def test_swapped_discrete_actions_lead_where_the_mirrored_observations_do(tmp_path):
    mirror = {"vectors": [0], "goal": [0], "swapped_actions": [[0, 1]]}
    worker = last_stage(tmp_path, "dqn", mirrors=[mirror], total_exploration_steps=10**6).workers[0]
    rows = sample_of(worker.experience, 400, worker.rng)
    motion = rows["action"] @ np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
    expected = (rows["obs"][:, :2] + 0.2 * motion).clip(-1, 1)
    np.testing.assert_allclose(rows["next_obs"][:, :2], expected, atol=1e-6)
    stored = worker.experience.buffer.take(rows["number"][:, 0])
    assert 0.1 < (stored["action"] != rows["action"]).any(axis=1).mean() < 0.5
