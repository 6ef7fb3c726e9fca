"""Scores runs on mpirl/PointGoal-v0 by (return - blind) / (oracle - blind), on held-out goals.

python benchmarks/adaptation.py runs/pearl-0 runs/pearl-1

The oracle goes straight to the goal, and the blind policy to the middle, from the same starts.
A misled policy gathers its context on one task, and is then scored on the next.
"""

import argparse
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
    """Of the policy, the oracle and the blind policy; and the score."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--policy", default="policy_latest.pt")
    options = parser.parse_args()
    for run in options.runs:
        file = run / options.policy
        figures = returns(file, options.trials)
        if trial_length(mpirl.load_policy(file)) > 1:
            figures["misled"] = returns(file, options.trials, misled=True)["score"]
        print(run, *(f"{name} {value:.2f}" for name, value in figures.items()), sep="  ")


if __name__ == "__main__":
    main()
