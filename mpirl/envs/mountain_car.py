"""MountainCar with a reward at the goal alone, so that nothing but exploration leads there."""

from typing import Any

from gymnasium.envs.classic_control import MountainCarEnv


class MountainCarGoal(MountainCarEnv):
    """gymnasium's MountainCar with a reward of 1 for reaching the goal, and 0 for other steps."""

    def step(self, action: int) -> Any:
        """Take a step, which is rewarded and reported as a success only at the goal."""
        observation, _, terminated, truncated, info = super().step(action)
        reward = float(terminated)
        return observation, reward, terminated, truncated, info | {"is_success": terminated}
