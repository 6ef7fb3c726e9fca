"""Tiny runs, and ways to compare what they leave."""

import csv
import json
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch

import mpirl
from mpirl.training.checkpoints import CHECKPOINT_FILE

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

OBJECT_MODEL = {
    "total_object_timesteps": 96,
    "total_object_batch_size": 12,
    "inverse_updates": 8,
    "object_hidden": 6,
    "object_layers": 2,
}
TINY_BESIDES = {"ddpg_bd": OBJECT_MODEL}


def tiny(folder, alg="her", **settings):
    return mpirl.train(alg, **TINY | TINY_BESIDES.get(alg, {}) | {"log_path": folder} | settings)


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
                if v and "time/" not in key and "second" not in key
            }
            for row in csv.DictReader(file)
        ]


def rows_on_any_layout(folder):
    """Compares equal to `rows` of the same workers on other ranks, whose gradients differ."""
    close = [{k: pytest.approx(v, rel=1e-3, abs=1e-4) for k, v in r.items()} for r in rows(folder)]
    return [row | {"gradnorm": ANY} if "gradnorm" in row else row for row in close]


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
    if isinstance(state, dict):
        return np.concatenate([np.zeros(0), *map(as_vector, state.values())])
    return state.double().numpy().ravel() if isinstance(state, torch.Tensor) else np.zeros(0)


def weights(folder):
    """Networks, targets, optimizers and statistics of the last checkpoint."""
    return as_vector(dict(enumerate(saved(folder)["stages"])))


def policy_weights(path):
    return as_vector(mpirl.load_policy(path).snapshot()["weights"])


def assert_same_run(a, b):
    np.testing.assert_array_equal(weights(a), weights(b))
    assert rows(a) == rows(b)
    assert episodes(a) == episodes(b)
    for name in ("policy_best.pt", "policy_latest.pt"):
        np.testing.assert_array_equal(policy_weights(a / name), policy_weights(b / name))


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
