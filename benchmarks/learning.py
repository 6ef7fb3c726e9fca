"""Trains from the command line, and scores each saved policy on episodes that no run has seen.

python benchmarks/learning.py --ranks 1 2 8 --seeds 0 1 2 -- --alg=her --env=FetchReach-v4
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import mpirl
from mpirl.envs.making import make_env
from mpirl.mpi.launcher import child_environment, mpirun_command


def score(folder: Path, episodes: int) -> tuple[float, float]:
    """The mean return and success rate of the final policy."""
    settings = json.loads((folder / "params.json").read_text())
    env = make_env(settings["env"], settings["env_kwargs"])
    policy = mpirl.load_policy(folder / "policy_latest.pt")
    returns, successes = [], []
    for seed in range(10**6, 10**6 + episodes):
        observation, _ = env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            observation, reward, terminated, truncated, info = env.step(policy(observation))
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
        successes.append(float(info.get("is_success", "nan")))
    return fmean(returns), fmean(successes)


def children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("flags", nargs="*", help="for mpirl.run, after --")
    options = parser.parse_args()
    print(*options.flags)
    print("ranks  seed  seconds  CPU seconds   return  success")
    for ranks in options.ranks:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                command = [*mpirun_command(ranks), sys.executable, "-m", "mpirl.run"]
                command += [*options.flags, f"--seed={seed}", f"--log_path={folder}"]
                began, cpu_before = time.monotonic(), children_cpu_seconds()
                subprocess.run(
                    command, env=child_environment(), stdout=subprocess.DEVNULL, check=True
                )
                seconds, cpu = time.monotonic() - began, children_cpu_seconds() - cpu_before
                mean_return, success = score(Path(folder), options.episodes)
            figures = f"{seconds:8.0f} {cpu:12.0f} {mean_return:8.1f} {success:8.2f}"
            print(f"{ranks:5} {seed:5} {figures}", flush=True)


if __name__ == "__main__":
    main()
