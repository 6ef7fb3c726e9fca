"""Installs Stable-Baselines3 and SBX into a venv of their own, and enters them in a contest."""

import subprocess
import sys
from importlib.metadata import version

from contest.referee import HERE, Entrant

PEERS = HERE.with_name(".venv")
PEER_PYTHON = str(PEERS / "bin" / "python")
PEER_PACKAGES = ["stable-baselines3", "sb3-contrib", "sbx-rl", "jax"]


def install_peers() -> str:
    """Install or update the peers, and return their versions."""
    pip = [PEER_PYTHON, "-m", "pip", "--disable-pip-version-check"]
    if not PEERS.exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
    pins = ["--constraint", PEERS.parent.parent / "constraints.txt"]
    simulators = [
        f"{name}=={version(name)}" for name in ("gymnasium-robotics", "mujoco", "pygame-ce")
    ]
    subprocess.run([*pip, "install", "-qq", *pins, *PEER_PACKAGES, *simulators], check=True)
    frozen = subprocess.check_output([*pip, "freeze"], text=True).replace("_", "-").split()
    return ", ".join(line for line in frozen if line.partition("==")[0] in PEER_PACKAGES)


def peers(cores: int, task: dict[str, object]) -> list[Entrant]:
    """Enter both. JAX takes every core that it may run on. Torch gets one thread, and all."""
    entries = {"SBX": ("sbx", 1)}
    entries |= {f"SB3, threads {n}": ("stable_baselines3", n) for n in (1, cores)}
    command = [PEER_PYTHON, str(HERE / "enter_peer.py")]
    return [
        Entrant(name, command, task | {"library": library, "threads": threads}, cores)
        for name, (library, threads) in entries.items()
    ]
