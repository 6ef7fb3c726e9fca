"""Toy environments whose habits a dataset must survive."""

import os
import signal

import gymnasium
import numpy as np
from gymnasium import spaces


class AnySpaces(gymnasium.Env):
    """Observes samples of the spaces that a test has put in `chosen`."""

    chosen = None

    def __init__(self):
        self.observation_space, self.action_space = self.chosen
        self.seen = type(self).seen = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self._observe(), {"task_id": int(self.np_random.integers(3))}

    def step(self, action):
        draw = self.np_random.random()
        info = {"cost": draw, "cost/arm": 2 * draw, "100%": True}
        return self._observe(), draw, draw < 0.2, draw > 0.8, info

    def _observe(self):
        self.seen.append(self.observation_space.sample())
        return self.seen[-1]


class Counter(gymnasium.Env):
    """Counts its steps, in arrays that it reuses, and has an accident in one episode if asked.

    Its observations are finer than their space says. Only the last step of every third episode
    reports success.
    """

    action_space = spaces.Box(-1, 1, (1,))
    steps_taken = 0  # by all instances

    def __init__(self, length=4, size=1, accident=None, in_episode=3):
        self.observation_space = spaces.Box(0, 255, (size,), np.uint8)
        self.length, self.accident, self.in_episode = length, accident, in_episode
        self.obs, self.reward, self.count = np.zeros(size), np.zeros(1), np.zeros((), int)
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.obs[:] = self.count[()] = 0
        return self.obs, {"task_id": "a name"}

    def step(self, action):
        Counter.steps_taken += 1
        self.count += 1
        self.obs[:] = self.reward[:] = self.count / 4
        if self.accident and self.episode == self.in_episode and self.count == 2:
            self._have_accident()
        is_over = bool(self.count == self.length)
        success = {"is_success": True} if is_over and self.episode % 3 == 2 else {}
        return self.obs, self.reward, False, is_over, {"count": self.count} | success

    def _have_accident(self):
        if self.accident == "crash":
            raise RuntimeError("the simulator fell over")
        if self.accident == "nan":
            self.reward[:] = np.nan
        else:
            os.kill(os.getpid(), signal.Signals[self.accident])


class Waypoints(gymnasium.Env):
    """A point that is to reach whole numbers, of which the next is shown when one is reached.

    With `goal_moves_first`, the goal instead swings at every step, before the step is judged.
    """

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        dict.fromkeys(
            ("observation", "achieved_goal", "desired_goal"),
            spaces.Box(-np.inf, np.inf, (1,), np.float64),
        )
    )

    def __init__(self, dense=False, goal_moves_first=False, ends=False):
        self.dense, self.goal_moves_first, self.ends = dense, goal_moves_first, ends

    def reset(self, *, seed=None, options=None):
        self.x, self.goal, self.steps = 0.0, 1.0, 0
        return self._observe(), {}

    def step(self, action):
        self.x, self.steps = self.x + 0.501, self.steps + 1
        if self.goal_moves_first:
            self.goal = 3 - self.goal
        reward = self.compute_reward(np.array([self.x]), np.array([self.goal]), {})
        is_reached = abs(self.x - self.goal) < 0.1
        if is_reached and not self.goal_moves_first:
            self.goal += 1
        return self._observe(), float(reward), self.ends and is_reached, self.steps == 4, {}

    def compute_reward(self, achieved, desired, info):
        distance = np.abs(achieved - desired)[..., 0]
        return -distance if self.dense else (distance < 0.1) - 1.0

    def _observe(self):
        values = {"observation": self.x, "achieved_goal": self.x, "desired_goal": self.goal}
        return {key: np.array([value]) for key, value in values.items()}
