"""Makes tasks that no one here wrote, under names that no preset knows, and scores policies.

mpirl and its peers both import it, each in its own environment.
"""

import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium

# They are installed apart and without what they ask for, since panda-gym would downgrade numpy.
FOLDER = Path(__file__).parent.with_name(".venv") / "tasks"
PACKAGES = ["box2d==2.3.10", "panda-gym==3.0.7", "pybullet==3.2.7"]
PACKAGES += ["minatar==1.0.15", "minigrid==3.3.0", "mpe2==1.2.0"]
MODULES = {"Panda": "panda_gym", "MiniGrid": "minigrid", "": "gymnasium_robotics"}
FIRST_FRESH_SEED = 10**6


def install_tasks() -> None:
    if not FOLDER.exists():
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "-qq"]
        subprocess.run([*pip, "--no-deps", "--target", FOLDER, *PACKAGES], check=True)


def make(name: str, unit: float = 1.0) -> gymnasium.Env:
    """Make the task with this id. With `unit`, a goal task reports all values times that."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    if name == "simple_spread":
        return import_module("mpe2.simple_spread_v4").parallel_env()
    if name.startswith("MinAtar") and name not in gymnasium.registry:
        import_module("minatar.gym").register_envs()
    if name not in gymnasium.registry:
        import_module(next(module for start, module in MODULES.items() if name.startswith(start)))
    env = gymnasium.make(name, disable_env_checker=True)
    if name.startswith("MiniGrid"):  # its mission is text, and the same in every episode
        env = gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
    return env if unit == 1 else InOtherUnits(env, unit)


class InOtherUnits(gymnasium.ObservationWrapper):
    """A goal task whose observations, goals and rewards are multiplied by `unit`."""

    def __init__(self, env: gymnasium.Env, unit: float) -> None:
        super().__init__(env)
        self.unit = unit

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        return {key: self.unit * values for key, values in observation.items()}

    def step(self, action: Any) -> Any:
        observation, reward, *rest = super().step(action)
        return observation, self.unit * reward, *rest

    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        original = self.env.unwrapped.compute_reward
        return self.unit * original(achieved / self.unit, desired / self.unit, info)


def fresh_scores(env: gymnasium.Env, act: Callable[[Any], Any], episodes: int) -> dict[str, float]:
    """Return a policy's mean return and success rate in episodes that no run has seen."""
    returns, successes = [], []
    for seed in range(FIRST_FRESH_SEED, FIRST_FRESH_SEED + episodes):
        observation, _ = env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            observation, reward, terminated, truncated, info = env.step(act(observation))
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
        successes.append(float(info.get("is_success", info.get("success", 0))))
    return {"return": round(fmean(returns), 2), "success": round(fmean(successes), 3)}
