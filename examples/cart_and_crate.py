"""An environment of your own with an object view: a cart shoves a crate along a rail.

In this folder:

    python -m mpirl.run --alg=ddpg_bd --env=cart_and_crate:CartAndCrate --total_timesteps=1e4
"""

import gymnasium
import numpy as np
from gymnasium import spaces

SPEED, LENGTH, STEPS = 0.1, 0.1, 30


def line(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float64)


class Crate(gymnasium.Env):
    """The object's task: the crate drives itself to the goal."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        observation=line(1), achieved_goal=line(1), desired_goal=line(1)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cart, self.crate, self.steps = np.array([-0.3]), np.zeros(1), 0
        self.goal = self.np_random.uniform(0.2, 1, 1)
        return self.observe(), {}

    def step(self, action):
        self.move(SPEED * action)
        self.steps += 1
        reward = float(self.compute_reward(self.crate, self.goal, {}))
        return self.observe(), reward, False, self.steps == STEPS, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return (np.abs(achieved - desired)[..., 0] < 0.08) - 1.0

    def move(self, distance):
        self.crate = self.crate + distance

    def observe(self):
        return {"observation": self.crate, "achieved_goal": self.crate, "desired_goal": self.goal}


class CartAndCrate(Crate):
    """The robot's task: the crate moves only when the cart runs into it."""

    observation_space = spaces.Dict(
        observation=line(2), achieved_goal=line(1), desired_goal=line(1)
    )

    def move(self, distance):
        self.cart = self.cart + distance
        self.crate = np.maximum(self.crate, self.cart + LENGTH)

    def observe(self):
        return super().observe() | {"observation": np.concatenate([self.cart, self.crate])}

    def object_tasks(self):
        return [Crate]

    def object_views(self, observation):
        return [observation | {"observation": observation["achieved_goal"]}]
