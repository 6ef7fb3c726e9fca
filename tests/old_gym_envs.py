"""Environments written for the real `gym` package, as baselines' users have them."""

import gym
import numpy as np


class FourTuple(gym.Env):
    """The API before gym 0.26. The best action is the observation."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def seed(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        return self.draw()

    def step(self, action):
        reward = -abs(float(action[0] - self.target[0]))
        return self.draw(), reward, False, {}

    def draw(self):
        self.target = self.rng.uniform(-0.8, 0.8, 1).astype(np.float32)
        return self.target


class FiveTuple(FourTuple):
    def reset(self, *, seed=None, options=None):
        self.seed(seed)
        return self.draw(), {}

    def step(self, action):
        obs, reward, done, info = super().step(action)
        return obs, reward, done, False, info


class Fined(gym.RewardWrapper):
    def reward(self, reward):
        return -7.0


gym.register("Fined-v0", entry_point=lambda: Fined(FiveTuple()), max_episode_steps=10)
for env in (FourTuple, FiveTuple):
    gym.register(f"{env.__name__}-v0", entry_point=env, max_episode_steps=10)
