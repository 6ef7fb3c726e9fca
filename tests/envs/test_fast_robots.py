"""The faster Fetch and Hand classes give the bits of gymnasium-robotics, or are not used."""

import pickle
import shutil
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.registration import load_env_creator
from runs import last_stage, rows, tiny

from mpirl.config.resolver import SettingsResolver
from mpirl.datasets.experts import expert_for
from mpirl.envs.fast_robots import angles, stock
from mpirl.envs.making import make_env
from mpirl.envs.robots import fetch, mujoco_utils, rotations

REACH = "FetchReach-v4"
QUICK = [
    (REACH, {}),
    ("FetchPush-v4", {}),
    ("FetchSlideDense-v4", {}),
    ("FetchPickAndPlace-v4", {"reward_type": "dense", "max_episode_steps": 5}),
    ("HandReach-v3", {"distance_threshold": 0.1}),
    ("HandManipulateBlockRotateZ-v1", {"rotation_threshold": 1.5}),
    ("HandManipulatePenDense-v1", {}),
    ("HandManipulateEgg_ContinuousTouchSensors-v1", {"touch_get_obs": "log"}),
]
EVERY_ID = [
    name
    for name, spec in gymnasium.registry.items()
    if name.startswith(("Fetch", "Hand")) and "MujocoPy" not in spec.entry_point
]


def bits(value):
    """A form of a result that equals another's only with the same types, order and bytes."""
    if isinstance(value, dict):
        return [(key, bits(part)) for key, part in value.items()]
    if isinstance(value, tuple):
        return [bits(part) for part in value]
    array = np.asarray(value)
    return type(value), array.dtype, array.shape, array.tobytes()


def is_fast(env):
    return type(env.unwrapped).__module__ == stock.__name__


def simulator_state(env):
    data = env.unwrapped.data
    controls = data.ctrl, data.mocap_pos, data.mocap_quat
    return bits((data.qpos, data.qvel, data.qacc_warmstart, data.efc_force, *controls))


class Pair:
    """The fast and the stock form of a task, which must agree after every call."""

    def __init__(self, name, kwargs):
        self.fast, self.stock = make_env(name, kwargs).env, gymnasium.make(name, **kwargs)
        assert is_fast(self.fast), "the installed gymnasium-robotics is not the mirrored one"

    def call(self, method, *args, **kwargs):
        result = getattr(self.fast, method)(*args, **kwargs)
        assert bits(result) == bits(getattr(self.stock, method)(*args, **kwargs))
        assert simulator_state(self.fast) == simulator_state(self.stock)
        return result


def compare_random_episodes(name, kwargs, steps):
    pair, rng = Pair(name, kwargs), np.random.default_rng(0)
    forms = (np.float32, np.float64, list, np.int64)
    seen = []
    for seed in (0, None):
        pair.call("reset", seed=seed)
        for step in range(steps):
            action = rng.uniform(-1.5, 1.5, pair.fast.action_space.shape)  # a third is out of range
            observation = pair.call("step", forms[step % 4](action))[0]
            seen.append((observation, bits(observation)))
    assert all(bits(observation) == first for observation, first in seen)  # no reused arrays
    goals = np.array([observation["achieved_goal"] for observation, _ in seen])
    for dtype in (np.float64, np.float32):
        goals = goals.astype(dtype)
        for a, b in [(goals, goals[::-1]), (goals[0], goals[0]), (goals[0], goals[-1])]:
            ours, theirs = (env.unwrapped.compute_reward(a, b, {}) for env in vars(pair).values())
            assert bits(ours) == bits(theirs)
    with pytest.raises(ValueError, match="dimension"):
        pair.fast.step(np.zeros(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "kwargs"), QUICK, ids=[name for name, _ in QUICK])
def test_it_gives_the_stock_bits(name, kwargs):
    compare_random_episodes(name, kwargs, steps=8)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EVERY_ID)
def test_every_id_gives_the_stock_bits(name):
    compare_random_episodes(name, {}, steps=50)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["FetchPush-v4", "FetchPickAndPlace-v4"])
def test_it_gives_the_stock_bits_while_pushing_and_grasping(name):
    pair, expert = Pair(name, {}), expert_for(name)
    observation, _ = pair.call("reset", seed=1)
    start = observation["achieved_goal"]
    for _ in range(50):
        observation, _, _, _, info = pair.call("step", expert(observation))
    moved = observation["achieved_goal"] - start
    assert info["is_success"] and np.linalg.norm(moved) > 0.05
    assert name == "FetchPush-v4" or moved[2] > 0.05


def test_single_rotations_have_the_bits_of_the_librarys():
    upright = [rotations.euler2quat(euler) for euler in rotations.get_parallel_rotations()]
    random = np.random.default_rng(0).normal(size=(200, 4))
    quaternions = np.array([*upright, *random, np.zeros(4)])  # with gimbal locks, and no rotation
    for first, second in zip(quaternions, np.roll(quaternions, 1, axis=0), strict=True):
        with np.errstate(all="ignore"):
            matrix, other = rotations.quat2mat(first), rotations.quat2euler(second)
        euler = rotations.mat2euler(matrix)
        assert bits(np.array(angles.euler_angles(matrix.ravel().tolist()))) == bits(euler)
        euler[2] = other[2]
        assert bits(angles.with_z_angle_of(second, first)) == bits(rotations.euler2quat(euler))


def test_it_keeps_the_stock_spec_and_pickles_as_the_stock_class():
    env = make_env("FetchReachDense-v4", {})
    spec = gymnasium.spec("FetchReachDense-v4")
    assert (env.spec.id, env.spec.entry_point) == (spec.id, spec.entry_point)
    unpickled = pickle.loads(pickle.dumps(env.unwrapped))
    assert type(unpickled) is load_env_creator(spec.entry_point)
    assert unpickled.reward_type == "dense"


def test_it_follows_a_model_that_is_replaced():
    pair = Pair(REACH, {})
    pair.call("reset", seed=0)
    for env in (pair.fast.unwrapped, pair.stock.unwrapped):
        env.model = mujoco.MjModel.from_xml_path(env.fullpath.replace("reach.xml", "push.xml"))
        env.data = mujoco.MjData(env.model)
    pair.call("step", np.ones(4, np.float32))


def test_a_users_subclass_or_wrapper_keeps_the_stock_class():
    class Subclass(load_env_creator(gymnasium.spec(REACH).entry_point)):
        pass

    class Wrapper(gymnasium.Wrapper):
        pass

    assert type(make_env(Subclass, {}).unwrapped) is Subclass
    assert not is_fast(make_env(lambda: Wrapper(gymnasium.make(REACH)), {}))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(fetch.MujocoFetchEnv, "generate_mujoco_observations"), (mujoco_utils, "get_site_xvelp")],
)
def test_a_patched_library_keeps_the_stock_class(owner, name, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: original(*args))
    assert not is_fast(make_env(REACH, {}))


@pytest.mark.parametrize("edited", ["envs/fetch/fetch_env.py", "envs/assets/fetch/robot.xml"])
def test_an_edited_library_has_an_unknown_digest(edited, tmp_path):
    library = Path(mujoco_utils.__file__).parents[1]
    for pattern in stock._MIRRORED_FILES:
        for path in library.glob(pattern):
            copy = tmp_path / path.relative_to(library)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    assert stock.digest_of.__wrapped__(tmp_path) in stock._KNOWN_DIGESTS
    (tmp_path / edited).write_text((library / edited).read_text().replace("0.05", "0.06"))
    assert stock.digest_of.__wrapped__(tmp_path) not in stock._KNOWN_DIGESTS


def test_an_unknown_release_keeps_the_stock_class(monkeypatch):
    monkeypatch.setattr(stock, "_KNOWN_DIGESTS", {"of another release"})
    assert not is_fast(make_env(REACH, {}))


def test_a_run_is_the_same_without_it_and_may_switch_on_resume(tmp_path):
    task = {"env": REACH, "env_kwargs": {"max_episode_steps": 10}, "total_test_rollouts": 1}
    fast = last_stage(tmp_path / "fast", "her", total_timesteps=96, **task)
    slow = last_stage(tmp_path / "mixed", "her", total_timesteps=48, fast_simulator=False, **task)
    assert is_fast(fast.workers[0].env.env) and not is_fast(slow.workers[0].env.env)
    tiny(tmp_path / "mixed", "her", total_timesteps=96, fast_simulator=True, resume=True, **task)
    assert rows(tmp_path / "mixed") == rows(tmp_path / "fast")


@pytest.mark.parametrize("alg", ["sac", "her", "ppo"])
def test_the_plain_preset_keeps_the_stock_simulator(alg):
    assert SettingsResolver.from_flags({"alg": alg, "env": REACH}, 1)["fast_simulator"]
    plain = SettingsResolver.from_flags({"alg": alg, "env": REACH, "preset": "plain"}, 1)
    assert not plain["fast_simulator"]
