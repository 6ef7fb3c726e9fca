"""What every algorithm in the registry must do. A new one inherits all of it."""

from collections import defaultdict
from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from run_files import actions_of, assert_same_files, outputs_of_files
from runs import (
    DATA,
    as_vector,
    known,
    last_stage,
    rows,
    saved,
    tiny,
    weights,
)
from toy_envs import PointGoal

import mpirl
from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.commands import export
from mpirl.storage.state import to_stored

# The parts that algorithms share are dealt out among them, so that each part conforms too.
MIRRORED = {"mirrors": [{"vectors": [0], "goal": [0], "action": [0]}], "noise_repeat": 2}
PRIORITIZED = {"prioritized_replay": True, "prioritized_replay_alpha": 0.2}
RECURRENT = {"network": "lstm", "memory_units": 5, "sequence_length": 5, "total_nsteps": 24}
TEAM = {"env": "space_envs:Mimics", "env_kwargs": {"early": True}}


def vector(**options):
    return {"env": "space_envs:points", "env_kwargs": options}


def point(**options):
    return {"env": "space_envs:point", "env_kwargs": options}


PARTS = {
    "her": {"moving_share": 0.5, "frontier_share": 0.3, "goal_noise": 0.1, **MIRRORED},
    "ddpg": {"hindsight": True, "n_step": 3, "demo_file": DATA, **PRIORITIZED, **MIRRORED},
    "sac": {"hindsight": True, "demo_file": DATA},
    "xqc": {"hindsight": True, "demo_file": DATA, "n_step": 2, "atoms": 11, **PRIORITIZED},
    # Batch norm cancels a goal that all of a worker's rows share, and Adam would amplify the rest.
    "xqc batch_norm": {"critic_network": "batch_norm", "hindsight": True, "goal_noise": 0.1},
    "sac_v": {"n_step": 3, **PRIORITIZED},
    "td3": {"n_step": 2},
    "td3 offline": {"dataset": DATA, "hindsight": True, "goal_noise": 0.1},
    "dqn": {"hindsight": True},
    "dqfd": PRIORITIZED,
    "dynamics": {"learn_bounds": True},
    "ppo": {"curiosity": "rnd", "ent_coef": 0.01, "nminibatches": 5},
    "icm": {
        "curiosity_encoder": "dense",
        "curiosity_dataset": DATA,
        "curiosity_pretrain_updates": 4,
    },
    "her camera": point(camera=8, frames=2) | {"random_shift": 1, "n_step": 2},
    "sac choice": point(moves="choice", masks="method") | {"n_step": 2},
    "xqc nested": point(moves="nested") | {"hindsight": True, "atoms": 11},
    "dqn camera": point(moves="choice", masks="info", camera=8, dtype="bool"),
    "ppo memory": point(moves="parts", masks="observation", camera=8) | RECURRENT,
    "a2c": RECURRENT | {"network": "gru", "total_nsteps": 12},
    "ppo vector": vector(mode="SameStep", moves="choice", masks="info") | RECURRENT,
    "her vector": vector(mode="NextStep", ends=True, radius=0.5),
    "ppo team": TEAM,
    "maddpg team": TEAM,
    "ppo_bd": {"rnd_gate": True, "pred_th": 0.15, "object_keeps_learning": True},
    "maddpg": MIRRORED,
    "maddpg_r": {"critic_inputs": "own", **PRIORITIZED},
    "follow_object fixed": {"subgoals": "fixed", "subgoal_steps": 3},
    "pearl": {"task_data": DATA, "encode_next_obs": True},
    "pearl offline": {"dataset": DATA},
    "np_rl": {"latent_samples": 2, "task_data": DATA},
}
NUMBERED_POLICIES = {"policy_save_interval": 2}
ENTRIES = [*ALGORITHMS, *(entry for entry in PARTS if " " in entry)]
WITH_POLICY = [name for name in ALGORITHMS if find_algorithm(name)[1].has_policy]
WITH_POLICY.append("follow_object fixed")
# An export takes seconds. These have continuous, discrete and stochastic actors.
EXPORTED_QUICKLY = {"her", "dqn", "ppo"}
# Their policies are of a kind that another algorithm has too.
EXPORTED_ALIKE = {
    *("ddpg", "sac_v", "td3", "bc", "dqfd", "a2c", "trpo", "icm", "ppo_bd", "follow_object"),
    *("ddpg_bd", "maddpg_r", "maddpg_rae", "maddpg_bd"),
}
# One of each family. The resume in a single process is quick for all entries.
ONE_OF_EACH_FAMILY = {
    "ddpg",
    "td3 offline",
    "icm",
    "cem",
    "follow_object",
    "pearl",
    "ppo memory",
    "ppo vector",
}
# Their updates are made of the learners of other algorithms.
UPDATED_ALIKE = {
    *("icm", "ppo_bd", "ddpg_bd", "maddpg_r", "follow_object", "follow_object fixed", "np_rl"),
    *("xqc nested", "ppo vector", "her vector", "maddpg team"),
}
EXHAUSTIVE = pytest.mark.exhaustive
UNCAPTURED = {"cem", "bc", "dynamics", "td3 offline"}
every_entry = pytest.mark.parametrize("entry", ENTRIES)

STANDARD_KEYS = {
    *("epoch", "total/steps", "total/updates", "total/seconds", "total/steps_per_second"),
    *("time/env", "time/learn", "time/wait"),
}


def run(folder, entry, train=tiny, **settings):
    alg = entry.split()[0]
    if "offline" in entry:
        settings.pop("total_updates_per_step", None)
    callback = settings.pop("callback", None)
    settings = known(alg, {"max_test_steps": 6} | settings)
    return train(folder, alg, callback=callback, **PARTS.get(entry, {}) | settings)


def run_four_workers(folder, entry, **settings):
    long = {"total_timesteps": 248, "total_updates_per_step": 1}  # 200 updates
    return run(folder, entry, workers=4, **settings, **long if entry == "her" else {})


def stop_at_epoch(epoch):
    return lambda row: row["epoch"] == epoch


def learned_weights(state):
    """Return what a stage has trained, from its stored state."""
    (name,) = state.keys() & {"learner", "network", "networks"}
    vector = as_vector(state[name])
    assert vector.any()
    return vector


def assert_close(a, b, *, same_ranks):
    """Compare the weights and logs of two runs whose arithmetic differs in its rounding."""
    amplified = "optimgain" in rows(a)[-1]  # by TRPO's conjugate gradients
    np.testing.assert_allclose(weights(a), weights(b), rtol=1e-4, atol=2e-3 if amplified else 1e-5)
    tolerance = {"rel": 1e-2, "abs": 1e-3} if amplified else {"rel": 1e-3, "abs": 1e-4}
    for ours, theirs in zip(rows(a), rows(b), strict=True):
        for key in [key for key in ours if key.startswith("gradnorm") and not same_ranks]:
            del ours[key], theirs[key]  # that of one rank's gradient
        assert ours == pytest.approx(theirs, **tolerance)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A function that gives the folder of an entry's run with four workers in this process."""
    root = tmp_path_factory.mktemp("alone")
    return cache(lambda entry: run_four_workers(root / entry, entry).path)


@pytest.fixture(scope="module")
def spread_runs(request, tmp_path_factory):
    """The runs of four workers that the selected tests need, in one launch for each `ranks`."""
    root, needed = tmp_path_factory.mktemp("spread"), defaultdict(dict)
    for test in request.session.items:
        if test.path == request.path and "spread_runs" in test.fixturenames:
            entry, ranks = test.callspec.params["entry"], test.callspec.params["ranks"]
            resumes = "resumed" in test.fixturenames
            needed[ranks][entry] = needed[ranks].get(entry) or resumes

    def train(folder, entries):
        live = {}
        for entry, resumes in entries.items():
            stage = run_four_workers(folder / entry, entry, train=last_stage)
            acting = as_vector(stage.policy and stage.policy.snapshot()["weights"])
            live[entry] = np.concatenate([learned_weights(to_stored(stage)), acting])
            if resumes:
                broken = folder / f"{entry} resumed"
                assert not run_four_workers(broken, entry, callback=stop_at_epoch(2)).finished
                mpirl.train(log_path=broken, resume=True)
        return live

    runs = {}
    for ranks, entries in needed.items():
        folder = root / str(ranks)
        if "pearl_finetune" in entries:  # it starts from the same run on any ranks
            tiny(folder / "meta_run", "pearl")
        results = mpirl.launch(partial(train, folder, entries), ranks, timeout=500)
        for entry in entries:
            live = [result[entry] for result in results]
            runs[entry, ranks] = SimpleNamespace(folder=folder / entry, weights_by_rank=live)
    return runs


@pytest.fixture
def spread(spread_runs, entry, ranks):
    """A run's `folder`, and the `weights_by_rank` that its ranks held in memory at the end."""
    return spread_runs[entry, ranks]


@pytest.fixture
def resumed(spread, entry):
    """The folder of the same run, stopped once and resumed."""
    return spread.folder.with_name(f"{entry} resumed")


def layouts(cases, quick=ENTRIES):
    """Parametrize by entry and ranks. Three ranks host unequal shares, so those tests are quick."""
    return pytest.mark.parametrize(
        ("entry", "ranks"),
        [pytest.param(e, n, marks=() if n == 3 and e in quick else EXHAUSTIVE) for e, n in cases],
    )


EVERY_LAYOUT = [*product(ENTRIES, (2, 3)), ("her", 4)]


@layouts(EVERY_LAYOUT)
def test_layouts_agree(entry, alone, spread):
    assert saved(alone(entry))["stages"][-1]["updates"] >= (200 if entry == "her" else 3)
    assert_close(spread.folder, alone(entry), same_ranks=False)


@layouts([("cem", 2), ("cem", 3)])
def test_cem_gives_the_same_bits_on_any_ranks(entry, alone, spread):
    np.testing.assert_array_equal(weights(spread.folder), weights(alone(entry)))


@layouts(EVERY_LAYOUT)
def test_ranks_stay_synced(ranks, spread):
    first, *others = spread.weights_by_rank
    np.testing.assert_array_equal(others, [first] * (ranks - 1))


@layouts(product(ENTRIES, [3]), quick=ONE_OF_EACH_FAMILY)
def test_a_resume_on_several_ranks_equals_an_unbroken_run(spread, resumed):
    assert_same_files(resumed, spread.folder)


@pytest.mark.parametrize(
    ("entry", "precision"),
    [
        pytest.param(entry, precision, marks=() if precision == "auto" else EXHAUSTIVE)
        for entry, precision in product(ENTRIES, ("auto", "fp32", "bf16"))
        if (entry, precision) != ("cem", "bf16")  # which concerns only gradient updates
    ],
)
def test_the_same_bits_after_a_stop_at_every_epoch_of_every_stage(entry, precision, tmp_path):
    settings = {"precision": precision, "workers": 2, "normalize_rewards": True}
    settings |= {"total_test_rollouts": 2} | ({} if entry == "dynamics" else NUMBERED_POLICIES)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    log = rows(run(whole, entry, **settings).path)
    # The last row of a stage and the first of the next share a stop.
    stops = len(log) - int(log[-1].get("stage", 1))
    launches = [
        run(broken, entry, resume=True, callback=lambda row: True, **settings).finished
        for _ in range(stops + 1)
    ]
    assert launches == [False] * stops + [True]
    assert stops >= 3
    assert_same_files(whole, broken)

    # One more resume sets no new best, so the best policy's file comes from the checkpoint.
    live = mpirl.train(log_path=broken, resume=True).policy
    assert_same_files(whole, broken)
    outputs = outputs_of_files(broken)
    assert outputs and outputs == outputs_of_files(whole)
    assert (live and actions_of(live).tolist()) == outputs.get("policy_latest.pt")


@pytest.mark.parametrize(
    ("entry", "settings"),
    [
        pytest.param(entry, {"grad_clip": 0.5}, marks=EXHAUSTIVE if entry in UPDATED_ALIKE else ())
        for entry in ENTRIES
    ]
    + [
        (alg, {"normalize_rewards": True, "env": "toy_envs:RewardNeedsInfo-v0"})
        for alg in ("her", "sac")
    ],
)
def test_the_kernels_and_their_captured_graphs_agree_with_torch(
    entry, settings, tmp_path, kernel_calls
):
    settings = settings | {"workers": 2, "total_updates_per_step": 1}
    if entry == "pearl_finetune":
        tiny(tmp_path / "meta_run", "pearl", kernels="torch")
    plain = run(tmp_path / "plain", entry, kernels="torch", **settings).path
    assert not kernel_calls
    tuned = run(tmp_path / "tuned", entry, **settings).path
    assert kernel_calls["forward"] or entry == "cem"
    assert kernel_calls["replays"] or entry in UNCAPTURED
    assert_close(tuned, plain, same_ranks=True)
    assert "without graph capture" not in (tuned / "log.txt").read_text()
    kernel_calls.clear()
    eager = run(tmp_path / "eager", entry, capture=False, **settings).path
    assert not kernel_calls["replays"] and rows(eager) == rows(tuned)
    np.testing.assert_array_equal(weights(eager), weights(tuned))
    assert ("gradclipfrac" in rows(tuned)[-1]) == ("grad_clip" in settings and entry != "cem")


@every_entry
def test_the_standard_keys_are_logged(entry, alone):
    log = rows(alone(entry))
    keys = set(saved(alone(entry))["loop"]["row"]).union(*log)
    assert keys >= STANDARD_KEYS
    assert ("gradnorm" in keys) == (entry != "cem")
    assert (keys >= {"test/return", "test/success_rate"}) == (entry != "dynamics")
    assert ("train/return" in keys) == (log[-1]["total/steps"] > 0)


@every_entry
def test_a_fork_starts_from_the_weights_of_its_source(entry, alone, tmp_path):
    source = alone(entry)
    mpirl.train(init_from=source, log_path=tmp_path, total_timesteps=0, save_plot=False)
    assert "not kept" not in (tmp_path / "log.txt").read_text()
    if entry != "dqfd":  # which pre-trains again
        ours, theirs = (saved(folder)["stages"][-1] for folder in (tmp_path, source))
        np.testing.assert_array_equal(learned_weights(ours), learned_weights(theirs))


@pytest.mark.parametrize(
    ("entry", "exports"),
    [(entry, entry in EXPORTED_QUICKLY) for entry in WITH_POLICY]
    + [
        pytest.param(entry, True, marks=EXHAUSTIVE if entry in EXPORTED_ALIKE else pytest.mark.slow)
        for entry in WITH_POLICY
        if entry not in EXPORTED_QUICKLY
    ],
)
def test_the_saved_and_the_exported_policy_act_as_the_live_one(entry, exports, tmp_path):
    alg, *fixed = entry.split()
    brisk = {"relative_goals": True, "precision": "bf16", "lr": 0.005}
    brisk |= {} if alg in ("cem", "pearl_finetune") else {"hidden": 32, "hindsight": True}
    if alg == "cem":
        del brisk["precision"]  # which concerns only gradient updates
    live = tiny(tmp_path / "run", alg, **known(alg, brisk), **PARTS[entry] if fixed else {}).policy
    file = tmp_path / "run/policy_latest.pt"
    loaded, starts = mpirl.load_policy(file), [PointGoal().reset(seed=i)[0] for i in range(50)]
    batch = {key: np.stack([obs[key] for obs in starts]) for key in starts[0]}
    np.testing.assert_array_equal(loaded(batch), live(batch))  # before either has been reset
    memory = {}
    if exports:
        export.main([str(file)])
        if live.policy_state:
            memory["memory"] = remembered(file, [live, loaded]).repeat(50, axis=0)
    assert np.ptp(live(batch)) > 0.01
    np.testing.assert_array_equal(loaded(starts[0]), live(starts[0]))
    np.testing.assert_array_equal(loaded(batch), live(batch))
    if exports:
        session = onnxruntime.InferenceSession(file.with_suffix(".onnx"))
        exported = session.run(None, batch | memory)[0]
        np.testing.assert_allclose(exported, live(batch), rtol=0, atol=1e-5)


def remembered(file, policies):
    """The exported encoder's memory of a few steps, which the policies observe too."""
    encoder, env = onnxruntime.InferenceSession(file.with_suffix(".encoder.onnx")), PointGoal()
    for policy in policies:
        policy.reset()
    memory, (obs, _), action = policy.memory.numpy(), env.reset(seed=0), np.float32([0.5, -1])
    for done in (False, True, False):
        next_obs, reward, *_ = env.step(action)
        for policy in policies:
            policy.observe(obs, action, reward, next_obs, done)
        step = obs | {f"next_{key}": value for key, value in next_obs.items()} | {"action": action}
        step |= {"reward": np.float32(reward), "done": done}
        inputs = {key: np.array([value]) for key, value in step.items()} | {"memory": memory}
        (memory,), obs = encoder.run(None, inputs), next_obs
    assert memory.any()
    return memory


@every_entry
@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
def test_a_gpu_run_agrees_with_the_cpu_and_resumes_there(entry, tmp_path):
    run(tmp_path / "cpu", entry, workers=2)
    stop = stop_at_epoch(len(rows(tmp_path / "cpu")) - 2)
    mpirl.launch(lambda: run(tmp_path / "gpu", entry, device="cuda", callback=stop).finished, 2)
    assert mpirl.train(log_path=tmp_path / "gpu", resume=True, device="cpu").finished
    np.testing.assert_allclose(weights(tmp_path / "gpu"), weights(tmp_path / "cpu"), atol=2e-3)
