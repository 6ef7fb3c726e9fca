"""Under default settings, a task is learned alike in whatever units it reports its values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import assert_same_run, last_stage, params, record, rows, tiny
from unit_envs import InUnits

import mpirl
from mpirl.commands import eval as eval_command
from mpirl.exporting.formats import export
from mpirl.files import always

FAR = 1e8  # where float32 counts in steps of 8
ON_THEIR_PARTS = [pytest.param(alg, marks=pytest.mark.slow) for alg in ("ddpg", "sac_v", "trpo")]
SPOT = {"observation": [0.5, -0.5], "achieved_goal": [0.5, -0.5], "desired_goal": [0, 0.25]}


def learned(folder, alg, **units):
    """The losses of a tiny run's last epoch, and its policy's action in one place."""
    task = {"discrete": alg == "dqn", "dense": alg != "her"} | units
    run = tiny(folder, alg, env="unit_envs:InUnits", env_kwargs=task)
    losses = [value for key, value in rows(folder)[-1].items() if key.startswith("loss/")]
    return np.append(losses, run.policy(InUnits(**task).observation(SPOT)))


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda power: 10.0**power)


@pytest.mark.parametrize("alg", ["her", "td3", "sac", "xqc", "dqn", "ppo", *ON_THEIR_PARTS])
def test_units_do_not_change_what_is_learned(alg, tmp_path_factory):
    expected = learned(tmp_path_factory.mktemp("plain"), alg)
    assert len(expected) > 1

    @settings(max_examples=4)
    @given(
        scale=st.lists(powers_of_ten(-7, 7), min_size=2, max_size=2),
        distance=st.sampled_from([3, -FAR]),
        pay=powers_of_ten(-7, 7),
    )
    def check(scale, distance, pay):
        shift = [distance * each for each in scale]
        folder = tmp_path_factory.mktemp("other")
        found = learned(folder, alg, scale=scale, shift=shift, pay=pay)
        np.testing.assert_allclose(found, expected, rtol=2e-2, atol=2e-3)

    check()


def test_the_comparison_notices_a_run_that_depends_on_units(tmp_path):
    task = {"env": InUnits, "normalize_rewards": False}
    for pay in (1, 100):
        tiny(tmp_path / str(pay), "td3", **task, env_kwargs={"pay": pay, "dense": True})
    plain, other = (rows(tmp_path / name)[-1]["loss/critic"] for name in ("1", "100"))
    assert other > 100 * plain


@pytest.mark.parametrize(
    ("alg", "flags", "expected"),
    [
        ("sac", {}, True),
        ("sac", {"alpha": 0.2}, False),
        ("sac", {"alpha": 0.2, "normalize_rewards": True}, True),
        ("sac_v", {"alpha": None}, True),
        ("td3", {"reward_scale": 0.1}, False),
        ("her", {"clip_Q_neg": -9}, False),
    ],
)
def test_a_flag_in_the_rewards_own_units_keeps_its_meaning(alg, flags, expected, tmp_path):
    tiny(tmp_path, alg, total_timesteps=0, **flags)
    assert params(tmp_path)["normalize_rewards"] is expected


def test_a_sparse_cost_of_any_size_becomes_1_and_bounds_the_targets(tmp_path):
    stage = last_stage(tmp_path, "her", env=InUnits, env_kwargs={"pay": 250})
    batch = next(stage.batches(range(1, 2)))
    assert batch.sparse_rewards and batch.step_cost == 250
    assert sorted(set(batch.reward.tolist())) == pytest.approx([-1, 0])


def test_a_value_that_never_varied_in_training_is_ignored(tmp_path):
    policy = tiny(tmp_path, "td3", env=InUnits, env_kwargs={"scale": [1, 1e-30], "shift": 2}).policy
    near, far = ({key: [2.5, y] for key in SPOT} for y in (2, 1000))
    np.testing.assert_array_equal(policy(near), policy(far))
    assert not np.array_equal(policy(near), policy({key: [1.5, 2] for key in SPOT}))


@pytest.fixture(scope="module")
def far_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("far") / "run"
    return tiny(folder, env="unit_envs:InUnits", env_kwargs={"shift": [FAR, 0]})


def test_only_distant_values_get_an_origin(far_run, tmp_path):
    assert params(far_run.path)["observation_origin"] == pytest.approx([FAR, 0] * 3, abs=1)
    assert params(tiny(tmp_path, total_timesteps=0).path)["observation_origin"] is None


def test_a_latitude_beside_a_value_of_ordinary_size_gets_an_origin(tmp_path):
    tiny(tmp_path, env=InUnits, env_kwargs={"scale": [1e-6, 1], "shift": [48, 0]})
    assert params(tmp_path)["observation_origin"] == pytest.approx([48, 0] * 3, abs=1e-5)


def test_a_policy_keeps_its_origin_in_files_and_commands(far_run, tmp_path, capsys):
    seen = InUnits(shift=[FAR, 0]).observation(SPOT)
    loaded = mpirl.load_policy(far_run.path / "policy_latest.pt")
    np.testing.assert_array_equal(loaded(seen), far_run.policy(seen))
    assert not np.array_equal(loaded(seen), loaded(seen | {"desired_goal": [FAR + 1, 0.25]}))
    assert len(export(loaded, tmp_path / "policy.pt2", always)) == 1  # it checks its own result
    capsys.readouterr()
    latest = str(far_run.path / "policy_latest.pt")
    assert eval_command.main([latest, "--episodes=4", "--seed=0"]) == 0
    assert f"{far_run.metrics['test/return']:.4g}" in capsys.readouterr().out


def test_a_run_with_an_origin_resumes_to_the_same_bits(far_run, tmp_path):
    task = {"env": "unit_envs:InUnits", "env_kwargs": {"shift": [FAR, 0]}}
    tiny(tmp_path, **task, callback=lambda row: row["epoch"] == 2)
    mpirl.train(log_path=tmp_path, resume=True)
    assert_same_run(far_run.path, tmp_path)


@pytest.mark.parametrize("addition", ["demo_file", "mirrors"])
def test_demonstrations_and_mirrors_follow_the_origin(addition, tmp_path):
    losses, name = [], "unit_envs:InUnits"
    for shift in (0, FAR):
        mirror = {"plane": shift, "positions": [0], "goal": [0], "action": [0]}
        value = record(tmp_path / f"{shift}.npz", name, shift=shift)
        more = {addition: [mirror] if addition == "mirrors" else value}
        run = tiny(tmp_path / str(shift), env=name, env_kwargs={"shift": shift}, **more)
        losses.append(run.metrics["loss/critic"])
    assert losses[1] == pytest.approx(losses[0], rel=2e-2)
