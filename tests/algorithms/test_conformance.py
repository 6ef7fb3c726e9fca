"""What every algorithm in the registry must do. A new one inherits all of it."""

from dataclasses import fields

import numpy as np
import onnxruntime
import pytest
import torch
from runs import assert_same_run, policy_weights, rows, rows_on_any_layout, saved, tiny, weights
from toy_envs import PointGoal

import mpirl
from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.commands import export

pytestmark = pytest.mark.parametrize("alg", ALGORITHMS)

STANDARD_KEYS = {
    *("epoch", "total/steps", "total/updates", "total/seconds", "total/steps_per_second"),
    *("train/return", "test/return", "test/success_rate", "time/env", "time/learn", "time/wait"),
}
FOUR_WORKERS = {
    "workers": 4,
    "hindsight": True,
    "moving_share": 0.5,
    "frontier_share": 0.3,
    "mirrors": [{"vectors": [0], "goal": [0], "action": [0]}],
    "noise_repeat": 2,
    "total_timesteps": 248,
    "total_updates_per_step": 1,
}

# For each setting that shapes the experiment: options that change it, and what it depends on.
HINDSIGHT, LEARNED_ALPHA = {"hindsight": True}, {"alpha": None}
CHANGES = {
    "env": ({"env": "toy_envs:RewardNeedsInfo-v0"}, {}),
    "num_timesteps": ({"total_timesteps": 140}, {}),
    "epoch_steps": ({"total_epoch_steps": 72}, {}),
    "n_test_rollouts": ({"total_test_rollouts": 3}, {}),
    "batch_size": ({"total_batch_size": 23}, {}),
    "buffer_size": ({"total_buffer_size": 60}, {}),
    "start_steps": ({"total_start_steps": 40}, {}),
    "cycle_steps": ({"total_cycle_steps": 8}, {}),
    "updates_per_step": ({"total_updates_per_step": 0.3}, {}),
    "normalize_rewards": ({"normalize_rewards": True}, {"env": "toy_envs:RewardNeedsInfo-v0"}),
    "replay_k": ({"replay_k": 1}, HINDSIGHT),
    "moving_share": ({"moving_share": 0.5}, HINDSIGHT),
    "other_goal_share": ({"other_goal_share": 0.5}, HINDSIGHT),
    "frontier_share": ({"frontier_share": 0.5}, HINDSIGHT),
    "goal_noise": ({"goal_noise": 0.1}, HINDSIGHT),
    "object_timesteps": ({"total_object_timesteps": 80}, {}),
    "object_batch_size": ({"total_object_batch_size": 11}, {}),
    # A tiny range of returns, so that the floor is reached within a few updates.
    "clip_return": ({"clip_return": False}, {"gamma": 0.01, "reward_scale": 0.001}),
    "initial_alpha": ({"initial_alpha": 0.5}, LEARNED_ALPHA),
    "alpha_lr": ({"alpha_lr": 0.1}, LEARNED_ALPHA),
    "target_entropy": ({"target_entropy": 3}, LEARNED_ALPHA),
} | {
    name: ({name: value}, {})
    for name, value in {
        "env_kwargs": {"speed": 0.3},
        "eval_env_kwargs": {"speed": 0.9},
        "seed": 1,
        "workers": 2,
        "max_test_steps": 5,
        "info_keywords": "effort",
        "precision": "bf16",
        "noise_repeat": 3,
        "hidden": 9,
        "layers": 1,
        "gamma": 0.5,
        "actor_lr": 0.01,
        "critic_lr": 0.01,
        "tau": 0.5,
        "grad_clip": 0.01,
        "weight_decay": 0.1,
        "reward_scale": 2,
        "normalize_observations": False,
        "norm_eps": 2,
        "norm_clip": 0.5,
        "clip_obs": 0.5,
        "replay_strategy": "final",
        "relative_goals": True,
        "observe_achieved_goal": False,
        "noise_eps": 0.5,
        "random_eps": 0.9,
        "action_l2": 0.5,
        "target_interval": 3,
        "clip_Q_neg": -0.5,
        "test_with_polyak": True,
        "target_noise": 0.4,
        "noise_clip": 0.1,
        "policy_delay": 3,
        "alpha": 0.05,
        "mirrors": [{"action": [0]}],
        "aux_form": "summed",
        "inverse_updates": 4,
        "object_hidden": 5,
        "object_layers": 1,
        "object_gamma": 0.5,
        "object_noise_eps": 0.5,
        "object_random_eps": 0.9,
    }.items()
}


def stop_at_epoch(epoch):
    return lambda row: row["epoch"] == epoch


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Four workers on 1 to 4 ranks; 3 ranks host unequal shares. One launch serves all."""
    root = tmp_path_factory.mktemp("layouts")

    def train_all(ranks):
        live = {}
        for alg in ALGORITHMS:
            run = tiny(root / f"{alg}-{ranks}", alg, **FOUR_WORKERS)
            live[alg] = run.policy.snapshot()["weights"]
            if ranks == 2:
                broken = root / f"{alg}-broken"
                assert not tiny(broken, alg, callback=stop_at_epoch(2), **FOUR_WORKERS).finished
                mpirl.train(log_path=broken, resume=True)
        return live

    train_all(1)
    return root, {n: mpirl.launch(lambda n=n: train_all(n), n, timeout=400) for n in (2, 3, 4)}


def test_layouts_agree_after_200_updates(alg, layouts):
    alone = layouts[0] / f"{alg}-1"
    assert saved(alone)["stages"][-1]["updates"] == 200
    for ranks in (2, 3, 4):
        spread = layouts[0] / f"{alg}-{ranks}"
        np.testing.assert_allclose(weights(spread), weights(alone), rtol=1e-4, atol=1e-5)
        assert rows(spread) == rows_on_any_layout(alone)


def test_ranks_stay_synced(alg, layouts):
    for first, *others in layouts[1].values():
        for other in others:
            torch.testing.assert_close(other[alg], first[alg], rtol=0, atol=0)


def test_a_resume_on_two_ranks_equals_an_unbroken_run(alg, layouts):
    assert_same_run(layouts[0] / f"{alg}-broken", layouts[0] / f"{alg}-2")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_same_bits_twice_and_after_a_stop_at_every_epoch(alg, precision, tmp_path):
    settings = {"precision": precision, "workers": 2, "normalize_rewards": True}
    tiny(tmp_path / "first", alg, **settings)
    tiny(tmp_path / "second", alg, **settings)
    assert_same_run(tmp_path / "first", tmp_path / "second")
    # The last row of a stage and the first of the next share a stop.
    log = rows(tmp_path / "first")
    stops = len(log) - int(log[-1].get("stage", 1))
    launches = [
        tiny(tmp_path / "broken", alg, resume=True, callback=lambda row: True, **settings).finished
        for _ in range(stops + 1)
    ]
    assert launches == [False] * stops + [True]
    assert_same_run(tmp_path / "first", tmp_path / "broken")


@pytest.mark.parametrize(
    "settings",
    [{"grad_clip": 0.5}, {"normalize_rewards": True, "env": "toy_envs:RewardNeedsInfo-v0"}],
    ids=["clipped", "with a reward unit that moves"],
)
def test_the_kernels_and_their_tape_agree_with_torch(alg, settings, tmp_path):
    settings = settings | {"workers": 2, "total_updates_per_step": 1}
    tuned = tiny(tmp_path / "tuned", alg, **settings).path
    plain = tiny(tmp_path / "plain", alg, kernels="torch", **settings).path
    np.testing.assert_allclose(weights(tuned), weights(plain), rtol=1e-4, atol=1e-5)
    assert rows(tuned) == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows(plain)]


def test_the_standard_keys_are_logged(alg, tmp_path):
    keys = tiny(tmp_path / "plain", alg).metrics.keys()
    assert keys >= STANDARD_KEYS | {"gradnorm"}
    assert tiny(tmp_path / "clipped", alg, grad_clip=1).metrics.keys() - keys == {"gradclipfrac"}


def test_the_saved_policy_acts_as_the_live_one(alg, tmp_path):
    run = tiny(tmp_path, alg, relative_goals=True, precision="bf16")
    loaded = mpirl.load_policy(tmp_path / "policy_latest.pt")
    for seed in range(5):
        obs, _ = PointGoal().reset(seed=seed)
        np.testing.assert_array_equal(loaded(obs), run.policy(obs))


def test_the_exported_policy_acts_as_the_live_one(alg, tmp_path):
    run = tiny(tmp_path, alg, relative_goals=True, lr=0.02)
    export.main([str(tmp_path / "policy_latest.pt")])
    exported = onnxruntime.InferenceSession(tmp_path / "policy_latest.onnx")
    starts = [PointGoal().reset(seed=seed)[0] for seed in range(50)]
    batch = {key: np.stack([obs[key] for obs in starts]) for key in starts[0]}
    assert np.ptp(run.policy(batch)) > 0.01
    np.testing.assert_allclose(exported.run(None, batch)[0], run.policy(batch), rtol=0, atol=1e-5)


def test_every_setting_has_an_effect(alg, tmp_path):
    """Those that only say how a run is kept, files and presets have tests of their own."""
    outcomes = {}

    def outcome(options):
        if repr(options) not in outcomes:
            folder = tiny(tmp_path / str(len(outcomes)), alg, **options).path
            outcomes[repr(options)] = rows(folder), policy_weights(folder).tolist()
        return outcomes[repr(options)]

    for setting in fields(find_algorithm(alg)[1]):
        elsewhere = setting.metadata["free"] or setting.metadata["path"]
        shapes_experiment = not elsewhere and setting.name not in ("alg", "preset")
        if shapes_experiment or setting.name in CHANGES:
            change, base = CHANGES[setting.name]
            assert outcome(base | change) != outcome(base), setting.name


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
def test_a_gpu_run_agrees_with_the_cpu_and_resumes_there(alg, tmp_path):
    tiny(tmp_path / "cpu", alg, workers=2)
    stop = stop_at_epoch(2)
    mpirl.launch(lambda: tiny(tmp_path / "gpu", alg, device="cuda", callback=stop).finished, 2)
    assert mpirl.train(log_path=tmp_path / "gpu", resume=True, device="cpu").finished
    np.testing.assert_allclose(weights(tmp_path / "gpu"), weights(tmp_path / "cpu"), atol=1e-3)
