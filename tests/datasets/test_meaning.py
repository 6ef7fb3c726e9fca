"""Data means the same after any conversion."""

import json
import tempfile
from functools import reduce
from operator import getitem
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from dataset_envs import AnySpaces
from gymnasium import spaces, wrappers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from runs import record, tiny

import mpirl
from mpirl.commands import collect, convert
from mpirl.datasets import files, minari_io
from mpirl.datasets.files import load_episodes
from mpirl.engine.supervised_data import SupervisedDataset
from mpirl.envs.goals import GoalTask
from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.replay.samplers import HindsightSampler

WAYPOINTS = "dataset_envs:Waypoints"
BOX = spaces.Box(-1, 1, (2,))
ARRAYS = st.sampled_from(
    [
        BOX,
        spaces.Box(-1e9, 1e9, (), np.float64),
        spaces.Box(2**60, 2**61, (2, 1), np.int64),
        spaces.Box(0, 255, (32, 32, 3), np.uint8),
        spaces.Box(0, 1, (3,), np.bool_),
        spaces.Box(-1, 1, (1,), np.float16),
        spaces.Discrete(3, start=-5),
        spaces.MultiDiscrete([[2, 3]], np.int16, start=[[4, -1]]),
        spaces.MultiBinary([2, 2]),
    ]
)
KEYS = st.sampled_from(["a", "a/b", "a%2Fb", "/", ".", "", "a.b", "b", "0", "_index_0", "ñ x"])
OBSERVATIONS = st.recursive(
    ARRAYS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(spaces.Dict)
    ),
    max_leaves=5,
)
ACTIONS = st.sampled_from(
    [spaces.Box(-1, 1, (2,)), spaces.Box(0, 0.1, (2, 2), np.float64), spaces.Discrete(4, start=-1)]
)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


def converted(source, *flags):
    output = Path(tempfile.mkdtemp(dir=".")) / "out.npz"
    assert convert.main([str(source), str(output), *flags]) == 0
    return load_episodes(output)


def write_arrays(path, **arrays):
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def assert_equal_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(actual[key], values, err_msg=key, strict=True)


def ring(folder, observation_space, action_space, seed):
    AnySpaces.chosen = observation_space, action_space
    first, flags = f"{folder}/first.npz", ["--random", "--steps=9", f"--seed={seed}"]
    collect.main([first, "--env=dataset_envs:AnySpaces", *flags])
    original = load_episodes(Path(first))
    for leaf, stored in zip(original.layout.leaves, original.observations, strict=True):
        shown = [reduce(getitem, leaf.path, obs) for obs in AnySpaces.seen[-len(stored) :]]
        np.testing.assert_array_equal(stored, np.array(shown), strict=True)

    name = f"minari:{Path(folder).name}-v0"
    convert.main([first, name])
    for back in (converted(name), converted(first, "--env=dataset_envs:AnySpaces")):
        assert_equal_arrays(back.arrays(), original.arrays())
        assert (back.layout, back.env) == (original.layout, original.env)
        assert back.action_space.describe() == original.action_space.describe()

    if original.layout.leaves[0].path == ():  # D4RL's layout holds one array
        before = np.arange(len(original)) + original.episode_of
        arrays = {f"infos/{key}": original.infos[key] for key in ("cost", "100%")} | {
            "observations": original.observations[0][before],
            "next_observations": original.observations[0][before + 1],
            "actions": original.actions,
            "rewards": original.rewards,
            "terminals": original.terminations,
            "timeouts": original.truncations,
        }
        expected = original.arrays()
        del expected["task_ids"], expected["infos.cost/arm"]
        for suffix in ("npz", "hdf5"):
            back = converted(write_arrays(f"{folder}/rows.{suffix}", **arrays))
            assert_equal_arrays(back.arrays(), expected)


def test_a_ring_through_every_format_gives_equal_arrays():
    @settings(max_examples=20)
    @given(OBSERVATIONS, ACTIONS, st.integers(0, 99))
    @example(spaces.Dict({"a.b": BOX, "a": spaces.Dict({"b": spaces.Discrete(2)})}), BOX, 0)
    @example(spaces.Dict({"a/b": BOX, "a%2Fb": BOX, "": BOX, ".": BOX}), BOX, 0)
    @example(spaces.Dict({0: BOX, 7: spaces.Tuple([spaces.Discrete(2)] * 11)}), BOX, 0)
    @example(spaces.Box(2**60, 2**60 + 9, (1,), np.int64), spaces.Discrete(2, start=3), 0)
    def check(observation_space, action_space, seed):
        ring(tempfile.mkdtemp(dir="."), observation_space, action_space, seed)

    check()


# Three episodes, in which the observation and the reward are 10 x the episode + the step.
ROWS = np.array([0.0, 1, 2, 10, 11, 20, 21, 22])
D4RL = {
    "observations": np.repeat(ROWS[:, None], 3, axis=1),
    "actions": np.zeros((8, 1)),
    "rewards": ROWS,
    "terminals": ROWS == 11,
}


def assert_rows_are_chained(episodes):
    rows = episodes.transitions(np.arange(len(episodes)))
    assert episodes.rewards.tolist() == rows["obs"][:, 0].tolist() == [0, 1, 10, 11, 20, 21]
    assert rows["next_obs"][:, 0].tolist() == [1, 2, 11, 11, 21, 22]
    assert (episodes.terminations + 2 * episodes.truncations).tolist() == [0, 2, 0, 1, 0, 2]


@pytest.mark.parametrize("path", ["rows.npz", "rows.hdf5", "no suffix"])
def test_without_next_observations_no_step_leads_into_another_episode(path):
    assert_rows_are_chained(converted(write_arrays(path, **D4RL, timeouts=1.0 * (ROWS == 2))))


def test_without_timeouts_the_environments_limit_ends_episodes():
    write_arrays("rows.h5", **D4RL)
    limit = '--env_kwargs={"max_episode_steps": 3}'
    assert_rows_are_chained(converted("rows.h5", "--env=Pendulum-v1", limit))
    with pytest.raises(UsageError, match="neither next_observations nor timeouts.*--env"):
        converted("rows.h5")


@pytest.mark.parametrize(("alg", "steps"), [("bc", 6), ("dynamics", 5)])
def test_a_model_never_learns_an_outcome_that_was_not_recorded(alg, steps, tmp_path, monkeypatch):
    convert.main([write_arrays("rows.npz", **D4RL, timeouts=ROWS == 2), "data.npz"])
    used, spread_over = set(), SupervisedDataset.spread_over

    def watched(self, rows):
        used.update(self.training_steps, self.held_out_steps)
        return spread_over(self, rows)

    monkeypatch.setattr(SupervisedDataset, "spread_over", watched)
    tiny(tmp_path / "run", alg, env="none", dataset="data.npz", total_test_rollouts=0)
    assert len(used) == steps and (3 in used) == (alg == "bc")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": ROWS[1:]}, "rewards has 7 rows, and observations 8"),
        ({"rewards": None}, "lacks the key rewards"),
        ({"observations": None, "observations/x": ROWS}, "must be one array, not a group"),
        ({"timeouts": ROWS * np.nan}, "timeouts must hold one true or false"),
        ({"timeouts": ROWS >= 0, "terminals": ROWS < 0}, "no step is followed by another"),
        ({"actions": "text"}, "actions must be an array of numbers"),
    ],
)
def test_a_faulty_hdf5_file_is_refused_by_its_cause(changes, message):
    arrays = D4RL | {"timeouts": ROWS == 2} | changes
    with pytest.raises(UsageError, match=f"rows.h5.*{message}"):
        converted(write_arrays("rows.h5", **{k: v for k, v in arrays.items() if v is not None}))


def test_an_hdf5_file_that_is_cut_huge_or_unconverted_gets_one_line(monkeypatch):
    path = Path(write_arrays("my rows.h5", **D4RL))
    with pytest.raises(UsageError, match="is HDF5.*mpirl convert 'my rows.h5'"):
        load_episodes(path)
    Path("cut.h5").write_bytes(path.read_bytes()[:900])
    with pytest.raises(UsageError, match="cannot read the HDF5 file .*cut.h5"):
        converted("cut.h5")
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(UsageError, match="would unpack to"):
        converted(path)


def into_minari(env, terminations=(0, 0, 0), **options):
    episode = EpisodeBuffer(
        observations=np.arange(12, dtype=np.float32).reshape(4, 3),
        actions=np.zeros((3, 1), np.float32),
        rewards=np.zeros(3),
        terminations=np.array(terminations, bool),
        truncations=np.array([0, 0, 1], bool),
        infos={"reward": {"spin": np.arange(4.0)}},
    )
    minari.create_dataset_from_buffers("theirs-v0", [episode] * 4, env=env, **options)
    return "minari:theirs-v0"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kwargs", [{}, {"g": 3.5}, {"max_episode_steps": 7, "g": 1.0}, {"max_episode_steps": -1}]
)
def test_minaris_options_and_time_limit_are_kept_both_ways(kwargs):
    env = gymnasium.make("Pendulum-v1", render_mode="rgb_array", **kwargs)
    source = into_minari(wrappers.RecordEpisodeStatistics(env))
    convert.main([source, "ours.npz", "--env=Pendulum-v1"])
    ours = load_episodes(Path("ours.npz"))
    assert (ours.env, ours.env_kwargs, ours.eval_env_kwargs) == ("Pendulum-v1", kwargs, {})
    convert.main(["ours.npz", "minari:back-v0"])
    again = minari.load_dataset("back-v0").recover_environment()
    assert again.unwrapped.g == env.unwrapped.g
    assert again.spec.max_episode_steps == env.spec.max_episode_steps
    assert converted("ours.npz", "--env_kwargs={}").env_kwargs == {}


@pytest.mark.filterwarnings("ignore")
def test_policies_are_tested_in_minaris_evaluation_environment(tmp_path):
    recorded = gymnasium.make("Pendulum-v1", g=2.0, max_episode_steps=10**6)
    tested = gymnasium.make("Pendulum-v1", g=2.0, max_episode_steps=5)
    convert.main([into_minari(recorded, eval_env=tested), "data.npz"])
    small = {"hidden": 8, "total_timesteps": 2, "total_test_rollouts": 1, "save_plot": False}
    run = mpirl.train(alg="bc", dataset="data.npz", log_path=tmp_path / "run", **small)
    assert run.metrics["test/length"] == 5


@pytest.mark.filterwarnings("ignore")
def test_a_wrapped_environment_is_not_passed_off_as_the_bare_one(capsys):
    env = wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), 0.0, 1.0)
    assert converted(into_minari(env)).env is None
    assert "under RescaleAction" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_a_termination_within_minaris_episode_is_kept():
    episodes = converted(into_minari("Pendulum-v1", terminations=(1, 0, 0))).first(3)
    assert episodes.terminations.tolist() == [True, False, False]
    assert episodes.observations[0][:, 0].tolist() == [0, 3, 3, 6, 9]
    assert episodes.infos["reward/spin"].tolist() == [1, 2, 3]


def test_a_failed_write_leaves_nothing_in_minaris_store(store, monkeypatch):
    record(Path("a.npz"), WAYPOINTS)
    for name in ("unversioned", "../outside-v0"):
        with pytest.raises(UsageError, match="is no Minari id"):
            convert.main(["a.npz", f"minari:{name}"])

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(minari_io, "_buffers", full_disk)
    with pytest.raises(UsageError, match="No space left"):
        convert.main(["a.npz", "minari:fine-v0"])
    assert not any(store.iterdir()) and not Path("outside-v0").exists()


@pytest.mark.parametrize("goal_moves_first", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_recomputed_rewards_are_those_that_the_task_gave(dense, goal_moves_first):
    path = record(Path("a.npz"), WAYPOINTS, dense=dense, goal_moves_first=goal_moves_first)
    back = converted(path, f"--env={WAYPOINTS}")
    np.testing.assert_array_equal(back.rewards, load_episodes(path).rewards, strict=True)


def test_other_rewards_are_computed_for_the_goal_that_the_step_was_taken_for():
    path = record(Path("a.npz"), WAYPOINTS, episodes=1)
    dense = converted(path, f"--env_kwargs={json.dumps({'dense': True})}")
    np.testing.assert_allclose(dense.rewards, [-0.499, -0.002, -0.497, -0.004], rtol=1e-6)


@pytest.mark.parametrize("goal_moves_first", [False, True])
def test_an_episode_that_ends_at_its_goal_has_not_failed(goal_moves_first):
    kwargs = {"ends": True, "goal_moves_first": goal_moves_first}
    episodes = load_episodes(record(Path("a.npz"), WAYPOINTS, episodes=1, **kwargs))
    env = FlatEnv(make_env(WAYPOINTS, kwargs), WAYPOINTS)
    task = GoalTask(env)
    demonstrated, played = (HindsightSampler(task, "future", 4) for _ in range(2))
    rows = demonstrated.recorded(episodes, np.arange(2))
    assert rows["terminated"].ravel().tolist() == [0, 1] and not rows["failed"].any()
    env.reset(0)
    env.step(np.zeros(1))
    assert not played.columns(env.step(np.zeros(1)))["failed"]
    assert demonstrated.ends_on_success and played.ends_on_success
