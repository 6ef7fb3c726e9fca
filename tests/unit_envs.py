"""A task that reports its values in any units."""

import gymnasium
import numpy as np
import toy_envs


class InUnits(gymnasium.ObservationWrapper):
    """A point's task with positions x * scale + shift, for each axis, and rewards r * pay."""

    def __init__(self, scale=1.0, shift=0.0, pay=1.0, discrete=False, dense=False):
        point = toy_envs.PointChoice() if discrete else toy_envs.PointGoal(radius=0.4)
        super().__init__(gymnasium.wrappers.TimeLimit(point, 12))
        self.scale, self.shift, self.pay, self.dense = np.array(scale), np.array(shift), pay, dense

    def observation(self, obs):
        return {key: np.array(value) * self.scale + self.shift for key, value in obs.items()}

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}), *rest

    def compute_reward(self, achieved, desired, info):
        distance = np.linalg.norm((achieved - desired) / self.scale, axis=-1)
        return -self.pay * (distance if self.dense else distance >= 0.4)
