"""Scores a policy on mpirl/PointGoal-v0 by (return - blind) / (oracle - blind), on held-out goals.

The oracle goes straight to the goal, and the blind policy to the middle, from the same starts.
A misled policy gathers its context on one task, and is then scored on the next.
"""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import mpirl
from mpirl.envs.making import make_env
from mpirl.envs.tasks.point import SPEED
from mpirl.rollout.evaluation import trial_length

FIRST_SEED = 10**6  # of episodes that no run has seen


def play(env: Any, task: int, seed: int, act: Callable[[Any], Any], observe: Any = None) -> float:
    obs, _ = env.reset(seed=seed, options={"task": task})
    total, over = 0.0, False
    while not over:
        next_obs, reward, _, over, _ = env.step(action := act(obs))
        if observe:
            observe(obs, action, reward, next_obs, over)
        obs, total = next_obs, total + reward
    return total


def heading_for(goal: Any) -> Callable[[Any], Any]:
    return lambda obs: np.clip(goal - obs, -SPEED, SPEED)


def returns(file: Path, trials: int, *, misled: bool = False) -> dict[str, float]:
    """Return the mean returns of the policy, the oracle and the blind policy, and the score."""
    kwargs = json.loads((file.parent / "params.json").read_text())["env_kwargs"]
    env: Any = make_env("mpirl/PointGoal-v0", kwargs)
    policy, tasks, rows = mpirl.load_policy(file), env.unwrapped.test_tasks, []
    for trial in range(trials):
        task, seed = tasks[trial % len(tasks)], FIRST_SEED + trial
        policy.reset()
        for episode in range(1, trial_length(policy)):
            taught = tasks[(trial + misled) % len(tasks)]
            play(env, taught, seed + episode * FIRST_SEED, policy, policy.observe)
        bounds = (heading_for(goal) for goal in (env.unwrapped.parameters[task], 0))
        rows.append([play(env, task, seed, policy, policy.observe)])
        rows[-1] += [play(env, task, seed, act) for act in bounds]
    own, oracle, blind = map(fmean, zip(*rows, strict=True))
    score = (own - blind) / (oracle - blind)
    return {"return": own, "oracle": oracle, "blind": blind, "score": score}


def scores(file: Path, trials: int) -> dict[str, float]:
    """Return the score, and that with a misleading context if the policy adapts over episodes."""
    figures = {"score": returns(file, trials)["score"]}
    if trial_length(mpirl.load_policy(file)) > 1:
        figures["misled"] = returns(file, trials, misled=True)["score"]
    return figures
