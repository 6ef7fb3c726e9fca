import pickle

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from runs import score

from mpirl.config.resolver import SettingsResolver
from mpirl.datasets.experts import expert_for
from mpirl.envs.making import make_env
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError

OWN = sorted(name for name in gymnasium.registry if name.startswith("mpirl/"))
STOCK = {
    "FetchPush": "FetchPush-v4",
    "FetchPickAndPlace": "FetchPickAndPlace-v4",
    "FetchSlide": "FetchSlide-v4",
    "HandBlockRotate": "HandManipulateBlockRotateXYZ-v1",
    "HandEggFull": "HandManipulateEggFull-v1",
    "HandPenRotate": "HandManipulatePenRotate-v1",
}


def make(name, **kwargs):
    return make_env(f"mpirl/{name}-v0", kwargs)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", OWN)
def test_gymnasium_accepts_it(name):
    check_env(make_env(name, {}).unwrapped, skip_render_check=True, skip_close_check=True)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", ["PointPush", "FetchStack3", "HandPenFull"])
def test_gymnasium_accepts_it_actuated_and_it_pickles(name):
    env = make(name, actuated=True, observe_obj_grp=True, obj_action_type=[1]).unwrapped
    check_env(env, skip_render_check=True, skip_close_check=True)
    assert pickle.loads(pickle.dumps(env)).action_space == env.action_space
    assert env.reset()[0]["observation"][-1] == 1
    assert env.reset(options={"actuated": False})[0]["observation"][-1] == 0


@pytest.mark.parametrize("name", STOCK)
def test_a_passive_episode_equals_the_stock_one_whatever_the_object_is_told(name):
    ours, stock = make(name, actuated=True), make_env(STOCK[name], {}, fast_simulator=False)
    ours.reset(seed=0)
    ours.step(np.ones(ours.action_space.shape))
    np.testing.assert_equal(ours.reset(seed=3, options={"actuated": False}), stock.reset(seed=3))
    ours.action_space.seed(0)
    for _ in range(50):
        action = ours.action_space.sample()
        np.testing.assert_equal(ours.step(action), stock.step(action[:-7]))


def test_an_actuated_cube_moves_as_measured():
    def positions(push):
        env = make("FetchPickAndPlace", actuated=True, obj_action_type=[0, 1, 2])
        env.reset(seed=0)
        place = env.unwrapped.data.joint("object0:joint").qpos[:3]
        place[:] = 1.6, 1.2, 0.8
        mujoco.mj_forward(env.unwrapped.model, env.unwrapped.data)
        path = [place.copy()]
        for _ in range(5):
            env.step(np.array([0, 0, 0, 0, push, 0, 0.0]))
            path.append(place.copy())
        return np.diff(path, axis=0)

    assert positions(1)[[0, 4], 0] == pytest.approx([0.031, 0.0325], abs=0.001)
    assert positions(0)[4, 2] == pytest.approx(-0.0003, abs=0.0001)


@pytest.mark.parametrize("name", ["FetchPickAndPlace", "FetchSlide", "PointPush"])
def test_going_straight_solves_the_objects_task(name):
    (task,) = make(name).unwrapped.object_tasks()
    env = task()
    for seed in range(10):
        view, _ = env.reset(seed=seed)
        over, action = False, np.zeros(env.action_space.shape)
        while not over:
            error = view["desired_goal"] - view["achieved_goal"]
            action[: len(error)] = np.clip(error / 0.05, -1, 1)
            view, reward, _, over, _ = env.step(action)
        assert reward == 0


def test_each_of_several_objects_has_the_view_of_a_single_one():
    one, three = make("FetchPush").unwrapped, make("FetchPush", n_objects=3).unwrapped
    tagged, goals = np.arange(55.0), 100 + np.arange(9.0)
    views = three.object_views({"observation": tagged, "desired_goal": goals})
    for i, view in enumerate(views):
        fields = [tagged[start + 3 * i : start + 3 * i + 3] for start in (3, 12, 23, 32, 41)]
        alone = np.concatenate([tagged[:3], *fields[:2], tagged[21:23], *fields[2:], tagged[50:]])
        single = {"observation": alone, "desired_goal": goals[3 * i : 3 * i + 3]}
        np.testing.assert_equal(view, one.object_views(single)[0])
    assert views[0]["observation"].tolist() == [
        *(0, 0, 0, 3, 4, 5, 97, 97, 97, 0, 0, 23, 24, 25),
        *(-82, -84, -86, 41, 42, 43, 0, 0, 0, 0, 0),
    ]


def test_several_objects_start_apart_and_each_follows_its_own_action():
    env = make("FetchPickAndPlace", n_objects=4, obj_range=0.1, actuated=True, obj_action_type=[2])
    for seed in range(20):
        start, _ = env.reset(seed=seed)
        places = start["achieved_goal"].reshape(4, 3)
        assert np.sort(np.linalg.norm(places - places[:, None], axis=-1))[:, 1].min() >= 0.07
        assert (start["desired_goal"][2::3] > places[0, 2] + 1e-3).sum() <= 1
    moved = env.step(np.array([0, 0, 0, 0, 0, 0, 1, 0.0]))[0]
    np.testing.assert_array_equal(moved["observation"][3:15], moved["achieved_goal"])
    lifted = (moved["achieved_goal"] - start["achieved_goal"])[2::3] > 0.01
    assert lifted.tolist() == [False, False, True, False]


def test_two_small_errors_miss_the_goal_but_cost_nothing_per_object():
    goal, achieved = np.zeros((2, 6)), np.array([[0.04, 0, 0, 0.04, 0, 0], [1, 0, 0, 1, 0, 0]])
    for reward_type, rewards in {"sparse": [-1, -1], "per_object": [0, -2]}.items():
        env = make("FetchPush", n_objects=2, reward_type=reward_type).unwrapped
        assert env.compute_reward(achieved, goal, {}).tolist() == rewards


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_stack_rises_from_a_block_that_stays(shuffled):
    env, bases = make("FetchStack3", stack_prob=1, change_stack_order=shuffled), set()
    for seed in range(12):
        obs, _ = env.reset(seed=seed)
        goals, places = obs["desired_goal"].reshape(3, 3), obs["achieved_goal"].reshape(3, 3)
        order = goals[:, 2].argsort()
        np.testing.assert_allclose(
            goals[order] - places[order[0]], [[0, 0, 0], [0, 0, 0.05], [0, 0, 0.1]], atol=1e-9
        )
        bases.add(order[0])
    assert bases == ({0, 1, 2} if shuffled else {0})
    flat = make("FetchStack3", stack_prob=0).reset(seed=0)[0]["desired_goal"]
    assert np.ptp(flat[2::3]) < 1e-3


@pytest.mark.parametrize("name", ["HandPenRotate", "HandBlockFull", "HandEggTranslate"])
def test_the_hands_reward_on_a_batch_equals_that_of_each_row(name):
    env, rng = make(name).unwrapped, np.random.default_rng(0)
    achieved = rng.normal(size=(200, 7))
    desired = achieved + rng.normal(size=(200, 7)) * ([0.005] * 3 + [0.06] * 4)
    for pose in (achieved, desired):
        pose[:, 3:] /= np.linalg.norm(pose[:, 3:], axis=1, keepdims=True)
    rewards = env.compute_reward(achieved, desired, {})
    assert rewards.tolist() == [*map(env.compute_reward, achieved, desired, [{}] * 200)]
    assert -0.95 < rewards.mean() < -0.05


def test_the_hands_full_pose_has_a_task_for_each_part():
    env = make("HandBlockFull").unwrapped
    rotate, translate = (task().unwrapped for task in env.object_tasks())
    pose, shifted, turned = np.array([[0, 0, 0, 1, 0, 0, 0], [1, 0, 0, 1, 0, 0, 0], np.eye(7)[4]])
    assert [rotate.compute_reward(pose, goal, {}) for goal in (shifted, turned)] == [0, -1]
    assert [translate.compute_reward(pose, goal, {}) for goal in (shifted, turned)] == [-1, 0]
    for view in env.object_views(env.reset(seed=0)[0]):
        assert not view["observation"][:48].any() and view["observation"][48:].all()


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("FetchPush", {"obj_action_type": [7]}, r"obj_action_type must list .* 5, 6\], not \[7\]"),
        ("FetchPush", {"obj_action_type": "all"}, "obj_action_type must list"),
        ("PointPush", {"obj_action_type": []}, "obj_action_type must list"),
        ("HandEggFull", {"obj_action_type": [1, 1]}, "obj_action_type must list"),
        ("FetchPush", {"n_objects": 5}, "n_objects must be a whole number from 1 to 4"),
        ("FetchPush", {"obj_range": 0.01}, "obj_range must be a number from 0.1 to 0.2"),
        ("FetchStack2", {"stack_prob": 2}, "stack_prob must be"),
    ],
)
def test_a_bad_option_is_refused(name, kwargs, message):
    with pytest.raises(UsageError, match=message):
        make(name, **kwargs)


def test_a_flat_observation_decodes_to_what_was_encoded():
    space = make_env("toy_envs:Target", {"observations": "nested"}).observation_space
    space.seed(0)
    layout = ObservationLayout.of(space)
    flat = np.stack([layout.encode(space.sample()) for _ in range(20)])
    np.testing.assert_array_equal(layout.encode(layout.decode(flat)), flat)


def test_gymnasium_finds_them_through_the_package(mpirun):
    script = "import gymnasium; gymnasium.make('mpirl:mpirl/PointPush-v0')"
    assert mpirun(None, "-c", script).returncode == 0


@pytest.mark.parametrize("name", ["FetchHandOver", "FetchLongBar"])
def test_each_arm_follows_only_its_own_action(name):
    def grippers_after(action):
        env.reset(seed=0)
        for _ in range(3):
            obs = env.step(action)[0]["observation"].reshape(2, 25)
        return obs[:, [0, 1, 2, 9]]

    env = make(name)
    model, still = env.unwrapped.model, grippers_after(np.zeros(8))
    assert (model.nq, model.nu, model.nmocap) == (37, 4, 2 + 1)  # and the object's
    np.testing.assert_allclose(still[1] - still[0], [0, 0.8, 0, 0], atol=1e-3)
    for place, action in enumerate(np.eye(8)):
        moved = grippers_after(action) - still
        assert moved.flat[place] > 0.03
        assert np.abs(moved[1 - place // 4]).max() < 1e-6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FetchHandOver", {}),
        ("FetchStack2", {"stack_prob": 1, "change_stack_order": True}),
        ("FetchStack2", {"stack_prob": 0}),
        ("FetchStack3", {"stack_prob": 1}),
    ],
)
def test_a_script_solves_the_task_in_time(name, options):
    assert score(expert_for(f"mpirl/{name}-v0"), make(name, **options), 5)[1] >= 0.8


def test_a_script_carries_the_long_bar_to_a_pose_in_the_air():
    env, act, heights = make("FetchLongBar"), expert_for("mpirl/FetchLongBar-v0"), [0]
    for seed in (1, 3, 5, 6):
        obs, _ = env.reset(seed=seed)
        for _ in range(50):
            obs, _, _, _, info = env.step(act(obs))
        heights.append(info["is_success"] * (obs["achieved_goal"][2] - 0.425))
    assert max(heights) > 0.1


def test_the_hand_over_trains_on_wide_starts_and_tests_on_narrow_ones():
    preset = SettingsResolver.from_flags({"alg": "maddpg", "env": "mpirl/FetchHandOver-v0"}, 1)
    spans = []
    for key in ("env_kwargs", "eval_env_kwargs"):
        env = make("FetchHandOver", **preset[key])
        starts = [env.reset(seed=seed)[0] for seed in range(60)]
        spans.append(np.ptp([obs["achieved_goal"][1] for obs in starts]))
        assert all(abs(obs["desired_goal"][1] - obs["observation"][26]) < 0.151 for obs in starts)
    assert 1 < spans[0] <= 1.2 and 0.25 < spans[1] <= 0.3


def test_the_bar_must_be_in_place_and_turned():
    def pose(shift, angle):
        return [shift, 0, 0, np.cos(angle / 2), 0, 0, np.sin(angle / 2)]

    poses = np.array([pose(0.04, 0.04), pose(0.06, 0), pose(0, 0.06), -np.array(pose(0, 0))])
    rewards = make("FetchLongBar").unwrapped.compute_reward(poses, np.array([pose(0, 0)] * 4), {})
    assert rewards.tolist() == [0, -1, -1, 0]


def test_a_puck_gives_way_by_the_last_steps_overlap_and_two_pushers_share_it():
    for name, action, moved in (("PointPush", [1, 0], 0.03), ("PointPushTwo", [1, 0, 0, 0], 0.015)):
        env = make(name)
        env.reset(seed=0)
        env.unwrapped.puck[:], env.unwrapped.pushers[:] = 0, (-0.12, 0)
        for expected in (0, moved):
            assert env.step(np.array(action))[0]["achieved_goal"] == pytest.approx([expected, 0])


@pytest.mark.parametrize(
    ("working", "least", "most"), [([1, 0], 0, 0), ([0, 1], 0, 0), ([1, 1], 0.5, 1)]
)
def test_the_heavy_puck_needs_both_pushers(working, least, most):
    env, successes = gymnasium.make("mpirl/PointPushHeavy-v0"), []
    task = env.unwrapped
    for seed in range(30):
        env.reset(seed=seed)
        start = task.puck.copy()
        for _ in range(40):
            way = task.goal - task.puck
            behind = task.puck - way / np.hypot(*way) * max(0.07, 0.1 - np.hypot(*way) / 2)
            moves = np.clip((behind - task.pushers) / 0.05, -1, 1) * np.c_[working]
            info = env.step(moves.ravel())[-1]
        successes.append(info["is_success"])
        assert all(working) or np.allclose(task.puck, start, rtol=0, atol=1e-12)
    assert least <= np.mean(successes) <= most


def test_each_object_adds_time_to_an_episode():
    specs = [gymnasium.spec(f"mpirl/FetchPush{count}-v0") for count in ("", 2, 3, 4)]
    assert [spec.max_episode_steps for spec in specs] == [50, 100, 150, 200]
    assert [spec.kwargs.get("n_objects", 1) for spec in specs] == [1, 2, 3, 4]
