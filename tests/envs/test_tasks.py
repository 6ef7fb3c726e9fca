import numpy as np
import pytest

from mpirl.envs.making import make_env
from mpirl.envs.tasks.family import Family
from mpirl.errors import UsageError


def make(name, **kwargs):
    return make_env(f"mpirl/{name}-v0", kwargs)


@pytest.mark.parametrize(
    ("name", "training", "held_out"),
    [("PointGoal", 80, 20), ("HalfCheetahDirection", 2, 0), ("HalfCheetahVelocity", 100, 30)],
)
def test_tasks_are_the_same_everywhere_and_leave_the_global_generator(name, training, held_out):
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, second = make(name), make(name)
    np.testing.assert_array_equal(first.unwrapped.parameters, second.unwrapped.parameters)
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002
    family = Family(first)
    assert (len(family.training), len({*family.test} - {*family.training})) == (training, held_out)


@pytest.mark.parametrize(("target", "expected"), [("goal", -5.2), ("middle", -15.9)])
def test_the_points_oracle_and_blind_returns(target, expected):
    goals = np.random.default_rng(1).uniform(-1, 1, (600, 2))
    env, total = make("PointGoal", test_parameters=goals), 0.0
    for task, goal in enumerate(goals, 80):
        obs, _ = env.reset(seed=task, options={"task": task})
        for _ in range(20):
            obs, reward, terminated, truncated, _ = env.step(goal * (target == "goal") - obs)
            total += reward
        assert truncated and not terminated
    assert total / 600 == pytest.approx(expected, abs=0.6)


@pytest.mark.parametrize("name", ["HalfCheetahDirection", "HalfCheetahVelocity"])
@pytest.mark.parametrize("task", [0, 1])
def test_the_cheetahs_rewards(name, task):
    env, stock = make(name, task=task), make_env("HalfCheetah-v5", {})
    np.testing.assert_array_equal(env.reset(seed=0)[0], stock.reset(seed=0)[0])
    action, wanted = np.full(6, 0.5), env.unwrapped.parameters[task]
    velocity = stock.step(action)[-1]["x_velocity"]
    progress = (-1, 1)[task] * velocity if "Direction" in name else -abs(velocity - wanted)
    assert env.step(action)[1] == pytest.approx(progress - 0.05 * 1.5)


@pytest.mark.parametrize("workers", [1, 3, 80, 100])
def test_the_workers_tasks_cover_the_training_ones_evenly(workers):
    family = Family(make("PointGoal"))
    shares = [family.share(worker, workers) for worker in range(workers)]
    assert sorted(np.concatenate(shares[:80])) == family.training
    assert all(shares) and np.ptp([*map(len, shares)]) <= 1


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"task": 100}, "from 0 to 99, not 100"),
        ({"test_parameters": [1, 2]}, "must be a list like"),
    ],
)
def test_a_bad_option_is_refused(kwargs, message):
    with pytest.raises(UsageError, match=message):
        make("PointGoal", **kwargs)
