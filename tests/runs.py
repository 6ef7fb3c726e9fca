"""Tiny runs, and ways to compare what they leave."""

import csv
import importlib.metadata
import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import ANY, patch

import numpy as np
import pytest
import torch

import mpirl
from mpirl.algorithms import find_algorithm
from mpirl.config.aliases import aliases_of
from mpirl.datasets.episodes import join_episodes
from mpirl.datasets.files import save_episodes
from mpirl.datasets.recording import EpisodeRecorder
from mpirl.envs.making import make_env
from mpirl.playback.episodes import DrivenEpisode
from mpirl.rollout.episodes import EpisodeCap
from mpirl.training.checkpoints import CHECKPOINT_FILE
from mpirl.training.loop import Loop

# Reading the packages' versions for params.json would take a sixth of each tiny run.
importlib.metadata.version = cache(importlib.metadata.version)

TINY = {
    "env": "toy_envs:PointGoal-v0",
    "total_timesteps": 144,
    "total_start_steps": 48,
    "total_epoch_steps": 48,
    "total_cycle_steps": 12,
    "total_batch_size": 24,
    "total_buffer_size": 96,  # it wraps
    "total_updates_per_step": 0.25,
    "total_test_rollouts": 4,
    "hidden": 8,
    "layers": 2,
    "precision": "fp32",
    "stall_seconds": 0,
    "save_plot": False,  # it would take longer than the run
}

# For the algorithms that have these settings.
TINY_WHERE_KNOWN = {
    "total_object_timesteps": 96,
    "total_object_batch_size": 12,
    "inverse_updates": 8,
    "object_hidden": 6,
    "object_layers": 2,
    "total_exploration_steps": 96,
    "pretrain_updates": 8,
    "total_nsteps": 48,
    "noptepochs": 2,
    "population": 10,
    "trajectory_episodes": 4,
    "trajectory_updates": 4,
    "trajectory_hidden": 6,
    "meta_batch": 4,
    "context_size": 5,
    "latent_size": 2,
    "encoder_hidden": 6,
    "prior_steps": 10,
    "posterior_steps": 10,
    "total_low_batch_size": 12,
    "total_survey_steps": 96,
    "process_updates": 4,
    "process_hidden": 6,
}
TINY_CURIOSITY = {
    "curiosity_hidden": 8,
    "curiosity_updates": 3,
    "total_curiosity_batch_size": 12,
    "total_curiosity_buffer_size": 72,
}
CHOICE = "toy_envs:PointChoice-v0"
DATA = "the dataset"  # stands for a file of random episodes in the run's environment
META_RUN = "the run of pearl"  # likewise
TASKS = {"env": "toy_envs:PointTasks-v0"}
TINY_PROBES = {"total_probe_steps": 36, "probe_episodes": 2, "probe_success": 0.5}
TINY_BESIDES = {
    **dict.fromkeys(("pearl", "pearl_hierarchy", "np_rl"), TASKS),
    "pearl_finetune": TASKS | {"meta_run": META_RUN},
    "dqn": {"env": CHOICE, "target_interval": 5, "n_step": 1, "noise_repeat": 1},
    "dqfd": {"env": CHOICE, "target_interval": 5, "demo_file": DATA},
    "bc": {"dataset": DATA},
    "dynamics": {"dataset": DATA},
    "icm": TINY_CURIOSITY,
    "cem": {"total_timesteps": 600, "total_epoch_steps": 200},
}


def known(alg, settings):
    algorithm = find_algorithm(alg)[1]
    names = set(aliases_of(algorithm))
    if not algorithm.has_policy:
        names -= {"total_test_rollouts", "max_test_steps"}
    return {name: value for name, value in settings.items() if name in names}


def record(path, name, episodes=6, driver=None, **kwargs):
    """A dataset, by default of random episodes. `driver` is a function of the environment."""
    parts = []
    env = EpisodeRecorder(make_env(name, kwargs), parts.append)
    env.action_space.seed(0)
    for number in range(episodes):
        act = (lambda _: driver(env.unwrapped)) if driver else lambda _: env.action_space.sample()
        DrivenEpisode(env, 0, number, EpisodeCap(env, 1000)).advance(act, None)
    env.finish()
    save_episodes(path, replace(join_episodes(parts), env=name, env_kwargs=kwargs))
    return path


def tiny(folder, alg="her", **settings):
    base = known(alg, TINY | TINY_WHERE_KNOWN) | TINY_BESIDES.get(alg, {})
    if settings.get("curiosity"):
        base |= TINY_CURIOSITY
    if settings.get("curiosity_freeze") == "all":
        del base["curiosity_updates"], base["total_curiosity_batch_size"]
    if settings.get("rnd_gate"):
        base["gate_updates"] = 8
    if alg == "follow_object" and "subgoals" not in settings:
        base |= TINY_PROBES
    if settings.get("dataset"):
        stepping = "start_steps", "cycle_steps", "buffer_size", "updates_per_step"
        stepping += "prior_steps", "posterior_steps"
        base = {name: value for name, value in base.items() if not name.endswith(stepping)}
    settings = base | {"log_path": folder} | settings
    for name in (
        name for name, value in settings.items() if isinstance(value, str) and value == DATA
    ):
        path = Path(folder).with_name(f"{settings['env'].split(':')[-1]}.npz")
        settings[name] = path if path.exists() else record(path, settings["env"])
    if settings.get("meta_run") == META_RUN:
        path = Path(folder).with_name("meta_run")
        settings["meta_run"] = path if path.exists() else tiny(path, "pearl").path
    return mpirl.train(alg, **settings)


def last_stage(folder, alg, **settings):
    """That of a tiny run, as it was at its end."""
    with patch.object(Loop, "run", autospec=True, side_effect=Loop.run) as run:
        tiny(folder, alg, **settings)
    return run.call_args.args[0].stages[-1]


def batch_of(stage):
    return next(stage.batches(range(1, 2), anneal=False))


def sample_of(replay, size, rng):
    return {name: column[0] for name, column in replay.minibatches(1, size, rng).items()}


def as_flags(settings):
    return [f"--{k}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in settings.items()]


def tiny_command(folder, **settings):
    return ["-m", "mpirl.run", *as_flags(TINY | {"log_path": folder} | settings)]


def rows(folder):
    """The log, times aside."""
    with open(Path(folder) / "progress.csv") as file:
        return [
            {
                key: float(v)
                for key, v in row.items()
                if v and not re.search("time/|second|fps|[eE]lapsed", key)
            }
            for row in csv.DictReader(file)
        ]


def rows_on_any_layout(folder):
    """Compares equal to `rows` of the same workers on other ranks, whose gradients differ."""
    close = [{k: pytest.approx(v, rel=1e-3, abs=1e-4) for k, v in r.items()} for r in rows(folder)]
    return [row | {key: ANY for key in row if key.startswith("gradnorm")} for row in close]


def episodes(folder):
    """Each worker's returns and lengths."""
    files = sorted(Path(folder).glob("*.monitor.csv"))
    return [[line.split(",")[:2] for line in f.read_text().splitlines()[2:]] for f in files]


def params(folder):
    return json.loads((Path(folder) / "params.json").read_text())


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoints/[0-9]*"))


def saved(folder, name="learner.pt"):
    return CHECKPOINT_FILE.read(checkpoints(folder)[-1] / name)["state"]


def as_vector(state):
    if isinstance(state, dict | list):
        parts = state.values() if isinstance(state, dict) else state
        return np.concatenate([np.zeros(0), *map(as_vector, parts)])
    return state.double().numpy().ravel() if isinstance(state, torch.Tensor) else np.zeros(0)


def weights(folder):
    """Networks, targets, optimizers and statistics of the last checkpoint."""
    return as_vector(saved(folder)["stages"])


def policy_weights(path):
    return as_vector(mpirl.load_policy(path, allow_import=True).snapshot()["weights"])


def assert_same_run(a, b):
    np.testing.assert_array_equal(weights(a), weights(b))
    assert rows(a) == rows(b)
    assert episodes(a) == episodes(b)
    for name in {path.name for folder in (a, b) for path in folder.glob("policy_*t.pt")}:
        np.testing.assert_array_equal(policy_weights(a / name), policy_weights(b / name))


def assert_trained_a_policy_for(name, folder):
    """The run's last policy acts in the plain environment, and differs from its `policy_0.pt`."""
    first, last = (mpirl.load_policy(folder / f"policy_{which}.pt") for which in (0, "latest"))
    with make_env(name, {}) as env:
        assert env.action_space.contains(last(env.reset(seed=0)[0]))
    assert not np.array_equal(*(as_vector(policy.actor.state_dict()) for policy in (first, last)))


def score(policy, env, episodes, first_seed=10_000):
    """Mean return and success rate on episodes that no run has seen."""
    returns, successes = [], []
    for seed in range(first_seed, first_seed + episodes):
        obs, _ = env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            obs, reward, terminated, truncated, info = env.step(policy(obs))
            total, over = total + reward, terminated or truncated
        returns.append(total)
        successes.append(info.get("is_success", 0))
    return np.mean(returns), np.mean(successes)
