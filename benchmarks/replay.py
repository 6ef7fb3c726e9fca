"""The cost of priorities beside that of a SAC update, and the time to load a dataset.

Both at 1e6 rows of HalfCheetah-v5's sizes, on one core. Needs an idle machine.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from contest.referee import compete, cpu_name, mpirl_entrant

from mpirl.datasets.episodes import Episodes
from mpirl.datasets.files import load_episodes, save_episodes
from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.priorities import Priorities, PriorityRule
from mpirl.replay.samplers import UniformSampler
from mpirl.replay.transfer import fill

ENV, ROWS, EPISODE, BATCH, UPDATES = "HalfCheetah-v5", 10**6, 1000, 256, 400


def made_up(env: FlatEnv, rng: np.random.Generator) -> Episodes:
    """Noise, which is the slowest to unpack."""
    return Episodes(
        layout=env.layout,
        action_space=env.actions,
        observations=[rng.normal(size=(ROWS + ROWS // EPISODE, env.layout.size))],
        actions=rng.uniform(-1, 1, (ROWS, env.actions.size)).astype(np.float32),
        rewards=rng.normal(size=ROWS),
        terminations=np.zeros(ROWS, bool),
        truncations=np.arange(1, ROWS + 1) % EPISODE == 0,
    )


def draw_seconds(priorities: Priorities, rng: np.random.Generator) -> float:
    began = time.perf_counter()
    for _ in range(UPDATES):
        priorities.draw(BATCH, rng)
        priorities.update(rng.random(BATCH))
    return time.perf_counter() - began


def main() -> None:
    env, rng, sampler = FlatEnv(make_env(ENV, {}), ENV), np.random.default_rng(0), UniformSampler()
    buffer = ReplayBuffer(ROWS, sampler.widths(env.layout.size, env.actions.size))
    with tempfile.TemporaryDirectory() as folder:
        save_episodes(path := Path(folder, "noise.npz"), made_up(env, rng))
        began = time.perf_counter()
        fill(buffer, sampler, load_episodes(path), range(ROWS))
        print(f"{cpu_name()}\nreading, checking and loading: {time.perf_counter() - began:.2f} s")
    priorities = Priorities(buffer, 0, PriorityRule(0.6, 1e-3, 1.0))
    draws = median(draw_seconds(priorities, rng) for _ in range(5))
    sac = mpirl_entrant("sac", 1, 1, alg="sac", env=ENV, block=UPDATES)
    updates = compete([sac], 1, 3)["sac"]["learn"]
    each = f"{1e3 * draws / UPDATES:.2f} ms, and an update of sac {1e3 * updates / UPDATES:.2f}"
    print(f"drawing and setting {BATCH} priorities: {each}; the ratio is {draws / updates:.2f}")


if __name__ == "__main__":
    main()
