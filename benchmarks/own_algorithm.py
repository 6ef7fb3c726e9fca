"""The speed of a researcher's own algorithm and network, on one core. Needs an idle machine.

`copies` times an unedited copy of each algorithm beside the stock one. `networks` times the
built-in network layer_norm beside mlp. `layer_norm` times SAC, copied and with LayerNorm critics
from torch.nn, beside Stable-Baselines3 and SBX with the same.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import cache

import torch
from contest.peers import install_peers, peers
from contest.referee import Entrant, compete, cpu_name, mpirl_entrant

ROLLOUT = 2048
# For each algorithm: its task, and the steps in a turn.
TASKS = {
    "sac": ("HalfCheetah-v5", 200),
    "xqc": ("HalfCheetah-v5", 400),
    "td3": ("HalfCheetah-v5", 200),
    "ddpg": ("HalfCheetah-v5", 200),
    "her": ("FetchPush-v4", 200),
    "dqn": ("CartPole-v1", 2000),
    "ppo": ("HalfCheetah-v5", ROLLOUT),
}


@cache
def copy_of(alg: str) -> str:
    """Run `mpirl copy` in the working directory, and return the `--alg` that it names."""
    command = [sys.executable, "-m", "mpirl", "copy", alg, f"my_{alg}.py"]
    said = subprocess.check_output(command, text=True)
    return re.findall(r"--alg=(\S+:\w+)", said)[0]


def on_one_core(name: str, **task: object) -> Entrant:
    return mpirl_entrant(name, ranks=1, cores=1, **task)


def time_copies(rounds: int) -> None:
    print("alg   stock steps/s  copy's time / stock's")
    for alg, (env, block) in TASKS.items():
        task = {"env": env, "block": block, "preset": "none", "on_policy": alg == "ppo"}
        entrants = [on_one_core(name, alg=name, **task) for name in (alg, copy_of(alg))]
        stock, copy = (got["seconds"] for got in compete(entrants, 1, rounds).values())
        print(f"{alg:5} {block / stock:13.0f} {copy / stock:22.3f}", flush=True)


def time_networks(rounds: int) -> None:
    print("alg   mlp steps/s  layer_norm's time / mlp's")
    for alg in ("sac", "td3"):
        task = {"alg": alg, "env": TASKS[alg][0], "block": 400}
        entrants = [on_one_core(name, network=name, **task) for name in ("mlp", "layer_norm")]
        plain, normalized = (got["seconds"] for got in compete(entrants, 1, rounds).values())
        print(f"{alg:5} {task['block'] / plain:11.0f} {normalized / plain:26.2f}", flush=True)


def time_layer_norm(copy: str, rounds: int) -> None:
    print(install_peers())
    print("units  trainer                     steps/s  / stock sac  / SB3")
    for hidden, block in ((256, 150), (64, 400)):
        task = {"env": TASKS["sac"][0], "block": block, "hidden": hidden}
        critic = {"critic_network": "layer_norm_critic:make", "network_kwargs": {"hidden": hidden}}
        entrants = [
            on_one_core("stock sac", alg="sac", **task),
            on_one_core("copy", alg=copy, **task),
            on_one_core("copy, LayerNorm", alg=copy, **task, **critic),
            *peers(1, task | {"alg": "sac", "layer_norm": True}),
        ]
        seconds = {name: got["seconds"] for name, got in compete(entrants, 1, rounds).items()}
        for name, own in seconds.items():
            ratios = f"{seconds['stock sac'] / own:12.2f} {seconds['SB3, threads 1'] / own:6.2f}"
            print(f"{hidden:5}  {name:26} {block / own:8.0f} {ratios}", flush=True)


def main() -> None:
    parts = ["copies", "networks", "layer_norm"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=7, help="timed turns of each trainer")
    options = parser.parse_args()
    print(f"{cpu_name()}; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
        if "copies" in options.parts:
            time_copies(options.rounds)
        if "networks" in options.parts:
            time_networks(options.rounds)
        if "layer_norm" in options.parts:
            time_layer_norm(copy_of("sac"), options.rounds)


if __name__ == "__main__":
    main()
