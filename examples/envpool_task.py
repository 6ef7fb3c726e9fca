"""Trains on EnvPool's simulators, which step all environments of a rank in one call.

    pip install envpool
    mpirl train --alg=ppo --env=envpool_task:make --workers=64 --total_timesteps=2e5

Run that in this folder. `--env_kwargs='{"task": "Acrobot-v1"}'` picks another task.
"""

from typing import Any

import envpool
import gymnasium


class Pool(gymnasium.vector.VectorEnv):
    """An EnvPool as a gymnasium `VectorEnv`, whose rows reset in the step after an episode."""

    def __init__(self, task: str, num_envs: int, seed: int) -> None:
        # One thread, since each rank has one core.
        self.pool = envpool.make_gymnasium(task, num_envs=num_envs, seed=seed, num_threads=1)
        self.num_envs = num_envs
        self.single_observation_space = self.pool.observation_space
        self.single_action_space = self.pool.action_space

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.pool.reset()  # a pool takes a seed only as it is made

    def step(self, actions: Any) -> Any:
        return self.pool.step(actions)


def make(num_envs: int, seed: int, task: str = "CartPole-v1") -> Pool:
    """Make the environments of one rank. mpirl passes `num_envs` and `seed`."""
    return Pool(task, num_envs, seed)
