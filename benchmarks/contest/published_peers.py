"""Times SBX's algorithms on one core, or trains its SAC. It runs in the peers' own environment.

It prints one line of JSON.
"""

import json
import os
import sys
import time

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # before JAX counts its cores

import gymnasium  # noqa: E402
import sbx  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402

# Ten steps and then their updates, which SBX compiles into one call. That is its faster way.
BLOCK = 10
DROQ = {"policy_delay": 20, "policy_kwargs": {"dropout_rate": 0.01, "layer_norm": True}}
RECIPES = {  # the class, the updates per step, and further settings
    "SAC": (sbx.SAC, 1, {}),
    "TQC": (sbx.TQC, 1, {}),
    "CrossQ": (sbx.CrossQ, 1, {}),
    "DroQ": (sbx.SAC, 20, DROQ),
}
TEST_INTERVAL, TEST_EPISODES = 10_000, 5


def make(name: str, env: str, random_steps: int):
    algorithm, updates, settings = RECIPES[name]
    pace = {"train_freq": BLOCK, "gradient_steps": BLOCK * updates, "learning_starts": random_steps}
    return algorithm("MlpPolicy", env, seed=0, device="cpu", **pace, **settings)


def train(model, steps: int) -> float:
    """Train for so many steps, and return the CPU time that it took."""
    began = time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    model.predict(model._last_obs)  # waits for the work that JAX has queued
    return time.process_time() - began


def seconds_per_step(name: str, env: str) -> float:
    """Return the CPU time of a step with its updates, once everything is compiled."""
    model = make(name, env, random_steps=BLOCK)
    train(model, 2 * BLOCK)
    blocks = [train(model, BLOCK)]
    while sum(blocks) < 2:
        blocks.append(train(model, BLOCK))
    return min(blocks) / BLOCK


def learning_curve(env: str, minutes: float) -> list[list[float]]:
    """Train SAC until a test after so many CPU-minutes: steps, updates, seconds and score."""
    model, tested, seconds, curve = make("SAC", env, 5000), gymnasium.make(env), 0.0, []
    while seconds < 60 * minutes:
        seconds += train(model, TEST_INTERVAL)
        score, _ = evaluate_policy(model, tested, TEST_EPISODES, warn=False)
        curve.append([model.num_timesteps, model._n_updates, round(seconds, 1), round(score, 2)])
    return curve


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speeds", *envs]:
            result = {env: {name: seconds_per_step(name, env) for name in RECIPES} for env in envs}
        case ["curve", env, minutes]:
            result = learning_curve(env, float(minutes))
        case _:
            sys.exit("usage: published_peers.py speeds ENV... | curve ENV MINUTES")
    print(json.dumps(result))
