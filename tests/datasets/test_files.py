import json
import pickle
import zipfile
from dataclasses import replace

import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import record, saved, tiny

import mpirl
from mpirl.commands import convert, inspect
from mpirl.datasets import files
from mpirl.datasets.experts import pick_and_place
from mpirl.datasets.files import load_episodes, save_episodes
from mpirl.envs.making import make_env
from mpirl.errors import UsageError
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.samplers import UniformSampler
from mpirl.replay.transfer import as_episodes, fill

POINT = "toy_envs:PointGoal-v0"
TASKS = {
    "goals": (POINT, {"ends": True}),
    "tasks": ("toy_envs:Drift", {}),
    "stock": ("CartPole-v1", {}),
    "image": ("toy_envs:Catch", {}),
    "nested": ("toy_envs:Target", {"observations": "nested", "low": [0, -9], "high": [1, -2]}),
}


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    return record(tmp_path_factory.mktemp("data") / "points.npz", POINT)


def assert_same(a, b):
    np.testing.assert_equal(a.arrays(), b.arrays())
    assert (a.env, a.env_kwargs, a.layout) == (b.env, b.env_kwargs, b.layout)
    assert a.action_space.describe() == b.action_space.describe()


def changed(source, path, **arrays):
    with np.load(source) as content:
        np.savez(path, **{k: v for k, v in {**content, **arrays}.items() if v is not None})
    return path


@pytest.mark.parametrize("task", TASKS)
def test_a_dataset_comes_back_from_minari_as_it_went(task, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    name, kwargs = TASKS[task]
    ours = load_episodes(record(tmp_path / "a.npz", name, **kwargs))
    convert.main([str(tmp_path / "a.npz"), "minari:toy/random-v0"])
    theirs = minari.load_dataset("toy/random-v0")
    assert (theirs.total_steps, theirs.total_episodes) == (len(ours), 6)
    np.testing.assert_array_equal(theirs[1].actions, ours.actions[ours.ends[0] : ours.ends[1]])
    convert.main(["minari:toy/random-v0", str(tmp_path / "b.npz")])
    assert_same(load_episodes(tmp_path / "b.npz"), ours)
    with pytest.raises(UsageError, match="already exists"):
        convert.main([str(tmp_path / "a.npz"), "minari:toy/random-v0"])


@given(st.integers(1, 150), st.integers(1, 50))
def test_loading_in_bulk_equals_adding_step_by_step(points, capacity, chunk):
    episodes = load_episodes(points)
    widths = UniformSampler().widths(6, 2)
    bulk, single = ReplayBuffer(capacity, widths), ReplayBuffer(capacity, widths)
    for steps in np.array_split(np.arange(110), chunk):
        bulk.extend(episodes.transitions(steps), episodes.last[steps])
    rows = episodes.transitions(np.arange(110))
    for step in range(110):
        single.add(**{name: column[step] for name, column in rows.items()})
        if episodes.last[step]:
            single.end_episode()
    np.testing.assert_equal(
        *({k: np.asarray(v) for k, v in b.state_dict().items()} for b in (bulk, single))
    )


@pytest.mark.parametrize("task", TASKS)
def test_a_buffer_saves_what_it_loaded(task, tmp_path, monkeypatch):
    monkeypatch.setattr("mpirl.replay.transfer.VALUES_AT_ONCE", 100)  # so episodes span chunks
    name, kwargs = TASKS[task]
    episodes, sampler = load_episodes(record(tmp_path / "a.npz", name, **kwargs)), UniformSampler()
    buffer = ReplayBuffer(1000, sampler.widths(episodes.layout.size, episodes.action_space.size))
    fill(buffer, sampler, episodes, range(len(episodes)))
    back = as_episodes(buffer, episodes.layout, episodes.action_space).checked("buffer")
    for key, values in back.arrays().items():
        np.testing.assert_allclose(values, episodes.arrays()[key], atol=1e-6, err_msg=key)


def test_a_runs_buffers_become_a_dataset(tmp_path, capsys):
    tiny(tmp_path / "run", workers=2)
    convert.main([str(tmp_path / "run"), str(tmp_path / "seen.npz")])
    episodes = load_episodes(tmp_path / "seen.npz")
    rows = episodes.transitions(np.arange(96))
    moved = (rows["obs"][:, :2] + 0.2 * rows["action"]).clip(-1, 1)
    np.testing.assert_allclose(rows["next_obs"][:, :2], moved, atol=1e-6)
    for path in ("seen.npz", "run", "run/policy_best.pt"):
        inspect.main([str(tmp_path / path)])
    said = capsys.readouterr().out
    for fact in ("96 steps in 6 episodes", f"her on {POINT}", "tanh, layers [6, 8, 8, 2]"):
        assert fact in said


@pytest.fixture(scope="module")
def baselines_file(tmp_path_factory):
    """As its script writes one: ragged, with dicts, and with actions beyond their bounds."""
    env, content = make_env("FetchPickAndPlace-v4", {}), {"obs": [], "acs": [], "info": []}
    for seed, steps in enumerate((3, 45)):
        obs, actions, infos = [env.reset(seed=seed)[0]], [], []
        for _ in range(steps):
            actions.append(list(pick_and_place(obs[-1]) * [1, 1, 1, 3]))
            observation, *_, info = env.step(np.array(actions[-1]))
            obs.append(observation)
            infos.append(info)
        for name, values in zip(content, (obs, actions, infos), strict=True):
            content[name].append(values)
    path = tmp_path_factory.mktemp("baselines") / "data_fetch_random_2.npz"
    np.savez_compressed(path, **{k: np.array(v, dtype=object) for k, v in content.items()})
    return path


def test_baselines_demonstrations_convert_and_get_their_rewards(baselines_file, tmp_path):
    arguments = [str(baselines_file), str(tmp_path / "a.npz"), "--allow_pickle"]
    convert.main([*arguments, "--env=FetchPickAndPlace-v4"])
    episodes = load_episodes(tmp_path / "a.npz")
    assert episodes.ends.tolist() == [3, 48] and not episodes.terminations.any()
    assert np.abs(episodes.actions).max() == 1
    np.testing.assert_array_equal(episodes.rewards, episodes.infos["is_success"] - 1)
    assert episodes.rewards[[3, -1]].tolist() == [-1, 0]

    convert.main([str(baselines_file), str(tmp_path / "b.npz"), "--allow_pickle"])
    assert load_episodes(tmp_path / "b.npz").rewards is None
    short = {"env": "FetchPickAndPlace-v4", "total_test_rollouts": 0, "preset": "none"}
    runs = [tiny(tmp_path / name, demo_file=tmp_path / f"{name}.npz", **short) for name in "ab"]
    assert runs[0].metrics["loss/critic"] == runs[1].metrics["loss/critic"]


def test_a_pickle_is_never_loaded_unasked(baselines_file, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Trap()))
    np.savez(tmp_path / "b.npz", observations=np.array([Trap()]))
    for path in (baselines_file, tmp_path / "a.pkl", tmp_path / "b.npz"):
        with pytest.raises(UsageError, match=f"mpirl convert {path} .* --allow_pickle"):
            convert.main([str(path), str(tmp_path / "out.npz")])
    with pytest.raises(UsageError, match=f"mpirl convert {baselines_file} .* --allow_pickle"):
        tiny(tmp_path / "run", demo_file=baselines_file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("column", [(-1,), (-1, 1)])
def test_arrays_split_at_terminals_and_at_jumps(column, tmp_path):
    obs = np.array([[0.0], [1], [2], [7], [8]])
    arrays = {"actions": [0, 1, 2, 0, 1], "rewards": np.arange(5.0), "terminals": [0, 1.0, 0, 0, 0]}
    arrays = {name: np.reshape(values, column) for name, values in arrays.items()}
    np.savez(tmp_path / "a.npz", observations=obs, next_observations=obs + 1, **arrays)
    convert.main([str(tmp_path / "a.npz"), str(tmp_path / "b.npz")])
    episodes = load_episodes(tmp_path / "b.npz")
    assert episodes.observations[0].ravel().tolist() == [0, 1, 2, 2, 3, 7, 8, 9]
    assert (episodes.terminations + 2 * episodes.truncations).tolist() == [0, 1, 2, 0, 2]
    assert episodes.action_space.describe() == {"count": 3, "start": 0}


def test_convert_never_overwrites(points, tmp_path):
    before = points.read_bytes()
    (tmp_path / "link.npz").symlink_to(points)
    for output in (points, tmp_path / "link.npz"):
        with pytest.raises(UsageError, match="exists, and is not overwritten"):
            convert.main([str(points), str(output)])
    assert points.read_bytes() == before


def with_nan(rows, row):
    values = np.zeros((rows, 2))
    values[row, 1] = np.nan
    return values


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"actions": None}, "lacks the key actions"),
        ({"header": None}, "lacks the key header.*mpirl convert"),
        ({"actions": with_nan(120, 40)}, "actions holds NaN or infinity in episode 2"),
        ({"observations.desired_goal": with_nan(126, 20)}, "desired_goal holds NaN.* episode 0"),
        ({"observations.desired_goal": with_nan(126, 21)}, "desired_goal holds NaN.* episode 1"),
        ({"rewards": np.full(120, 1e300)}, "rewards holds NaN or infinity in episode 0"),
        (
            {"actions": np.zeros((120, 3))},
            r"actions has the shape \[120, 3\] in place of \[120, 2\]",
        ),
        ({"rewards": np.array(["a"] * 120)}, "rewards must be an array of numbers"),
        ({"terminations": np.zeros(0)}, "holds no steps"),
        ({"truncations": np.arange(120) == 19}, "episode 1 ends with no termination"),
    ],
)
def test_a_faulty_dataset_is_refused_by_field_and_episode(arrays, message, points, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny(tmp_path / "run", demo_file=changed(points, tmp_path / "bad.npz", **arrays))
    assert not (tmp_path / "run").exists()


@given(st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused(points, share):
    data = points.read_bytes()
    (cut := points.with_name("cut.npz")).write_bytes(data[: int(share * len(data))])
    with pytest.raises(UsageError, match="cut.npz is empty, truncated"):
        load_episodes(cut)


def test_a_dataset_of_another_task_or_version_is_refused(points, tmp_path):
    with pytest.raises(UsageError, match=f"recorded in the env {POINT}, not in Pendulum-v1"):
        tiny(tmp_path / "run", "sac", env="Pendulum-v1", demo_file=points)
    save_episodes(tmp_path / "nameless.npz", replace(load_episodes(points), env=None))
    with pytest.raises(UsageError, match=r"Pendulum-v1 gives observations\[3\]"):
        tiny(tmp_path / "run", "sac", env="Pendulum-v1", demo_file=tmp_path / "nameless.npz")
    with pytest.raises(UsageError, match="cannot read .*absent.npz: No such file"):
        tiny(tmp_path / "run", demo_file=tmp_path / "absent.npz")
    header = json.dumps({"format": files.FORMAT, "version": 2})
    with pytest.raises(UsageError, match="format version 2.*upgrade"):
        load_episodes(changed(points, tmp_path / "new.npz", header=header))


def test_a_file_that_would_unpack_too_far_is_not_unpacked(points, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 5000)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(UsageError, match="would unpack to"):
        load_episodes(points)


def test_a_run_does_not_resume_on_other_data(tmp_path):
    path = record(tmp_path / "a.npz", POINT)
    tiny(tmp_path / "run", demo_file=path, callback=lambda row: row["epoch"] == 1)
    record(path, POINT, episodes=5)
    with pytest.raises(UsageError, match="a.npz has changed since the run began"):
        mpirl.train(log_path=tmp_path / "run", resume=True)


@pytest.mark.exhaustive
def test_every_rank_refuses_alike(points, mpirun, tmp_path):
    bad = changed(points, tmp_path / "bad.npz", actions=with_nan(120, 119))
    result = mpirun(
        2, "-m", "mpirl.run", "--alg=bc", f"--dataset={bad}", f"--log_path={tmp_path}/a"
    )
    (line,) = (line for line in result.stderr.splitlines() if "mpirl:" in line)
    assert result.returncode == 2 and line.endswith("actions holds NaN or infinity in episode 5")


def test_data_of_other_env_kwargs_gets_the_runs_rewards_or_is_refused(tmp_path):
    episodes = load_episodes(record(tmp_path / "a.npz", POINT, speed=0.1))
    save_episodes(tmp_path / "dense.npz", replace(episodes, rewards=episodes.rewards - 0.5))
    tiny(tmp_path / "goals", demo_file=tmp_path / "dense.npz")
    assert saved(tmp_path / "goals")["stages"][0]["sparse"]
    data = record(tmp_path / "b.npz", "toy_envs:Drift", noise=0.1)
    with pytest.raises(UsageError, match="recorded with env_kwargs=.'noise': 0.1., not"):
        tiny(tmp_path / "none", "td3", env="toy_envs:Drift", demo_file=data)


def test_an_environment_makes_sense_of_float_choices_and_tells_of_clipping(tmp_path, capsys):
    for env, size, actions in (("CartPole-v1", 4, [0.0, 1]), ("Pendulum-v1", 3, [0.0, 20])):
        obs = dict.fromkeys(("observations", "next_observations"), np.zeros((2, size)))
        np.savez(tmp_path / "a.npz", actions=actions, rewards=[0, 0], terminals=[0, 0], **obs)
        convert.main([str(tmp_path / "a.npz"), str(tmp_path / env), f"--env={env}"])
    chosen = load_episodes(tmp_path / "CartPole-v1").transitions(np.arange(2))["action"]
    assert chosen.tolist() == [[1, 0], [0, 1]]
    assert capsys.readouterr().out.count("50.00% of the action values") == 1
