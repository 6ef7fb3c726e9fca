"""The CPU time of an environment step as a worker takes it, beside that of the stock simulator.

Both play the same random episodes by turns in one process, resets included, and must end each with
the same observation. "Bare" is the stock environment as `gymnasium.make` gives it, without mpirl.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
from contest.referee import cpu_name

from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv

TASKS = [
    *(f"Fetch{task}-v4" for task in ("Reach", "Push", "PickAndPlace", "Slide")),
    "HandReach-v3",
    *(f"HandManipulate{task}-v1" for task in ("BlockRotateZ", "Egg", "Pen")),
    "Walker2d-v5",
]
STEPS = 100  # in a turn: whole episodes of Fetch and of the hand with an object


def play(env: FlatEnv, seed: int, actions: np.ndarray) -> None:
    """Take the actions through mpirl's wrappers, and reset where an episode has ended."""
    ended = True
    for number, action in enumerate(actions):
        if ended:
            env.reset(seed + number)
        ended = env.step(action).ends_episode


def play_bare(env, seed: int, actions: np.ndarray) -> None:
    """Do as `play` does, in a gymnasium environment."""
    ended = True
    for number, action in enumerate(actions):
        if ended:
            env.reset(seed=seed + number)
        ended = any(env.step(action)[2:4])


def microseconds_per_step(turn: Callable[[], None]) -> float:
    began = time.process_time()
    turn()
    return 1e6 * (time.process_time() - began) / STEPS


def measure(task: str, rounds: int) -> str:
    """Time one task, and return its row of the table."""
    bare = make_env(task, {}, fast_simulator=False).env
    stock, fast = (FlatEnv(make_env(task, {}, fast_simulator=on), task) for on in (False, True))
    players = partial(play_bare, bare), partial(play, stock), partial(play, fast)
    rng = np.random.default_rng(0)
    times = []
    for turn in range(rounds + 1):
        actions = rng.uniform(-1, 1, (STEPS, stock.actions.size)).astype(np.float32)
        times.append([microseconds_per_step(partial(p, turn * STEPS, actions)) for p in players])
        if not np.array_equal(stock.obs, fast.obs):
            raise SystemExit(f"{task}: the fast simulator differs from the stock one")
    del times[0]  # it warms up
    ratios = [stock_time / fast_time for _, stock_time, fast_time in times]
    columns = " | ".join(f"{median(column):,.0f}" for column in zip(*times, strict=True))
    return f"| {task} | {columns} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, help="ids with actions in [-1, 1]")
    parser.add_argument("--rounds", type=int, default=7, help="timed turns of each simulator")
    args = parser.parse_args()
    print(f"{cpu_name()}\n\n| µs per step | Bare | Stock | Fast | Stock / fast |\n{'|---' * 5}|")
    for task in args.tasks:
        print(measure(task, args.rounds), flush=True)


if __name__ == "__main__":
    main()
