"""MountainCar, paying for the goal alone, so that nothing but exploration leads there."""

from typing import Any

from gymnasium.envs.classic_control import MountainCarEnv


class MountainCarGoal(MountainCarEnv):
    def step(self, action: int) -> Any:
        observation, _, terminated, truncated, info = super().step(action)
        return (
            observation,
            float(terminated),
            terminated,
            truncated,
            info | {"is_success": terminated},
        )
