"""The toy environments of `bin/compare-bits`. They import nothing of mpirl, so suit any commit."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Reach(gymnasium.Env):
    """A point in a square must come near a goal. The reward is -1 or 0.

    The point is also its own object, which the object methods may move directly.
    """

    RADIUS = 0.3

    def __init__(self, ends_at_goal=False):
        self.ends_at_goal = ends_at_goal
        point = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict(
            observation=point, achieved_goal=point, desired_goal=point
        )
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        return self.observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        reward = float(self.compute_reward(self.position, self.goal, {}))
        success = reward == 0
        return self.observe(), reward, self.ends_at_goal and success, False, {"is_success": success}

    def observe(self):
        return {
            "observation": self.position.copy(),
            "achieved_goal": self.position.copy(),
            "desired_goal": self.goal.copy(),
        }

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=-1) < self.RADIUS) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return self.ends_at_goal & (self.compute_reward(achieved, desired, info) == 0)

    def object_tasks(self):
        return [lambda: gymnasium.wrappers.TimeLimit(Reach(), 12)]

    def object_views(self, observation):
        return [observation]


class ActuatedReach(Reach):
    """With `actuated`, two more actions move the object, in the episodes that ask for it."""

    def __init__(self, actuated=False):
        super().__init__()
        self.action_space = spaces.Box(-1, 1, (4 if actuated else 2,), np.float32)

    def reset(self, *, seed=None, options=None):
        self.moves_itself = (options or {}).get("actuated")
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action[:2] + action[2:] if self.moves_itself else action[:2])


class DiscreteReach(Reach):
    """The point goes left, right, down or up."""

    MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(4)

    def step(self, action):
        return super().step(self.MOVES[action])


class ReachTasks(Reach):
    """A task family whose task is the goal."""

    training_tasks = range(6)
    test_tasks = (6, 7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        task = (options or {}).get("task", int(self.np_random.integers(6)))
        self.goal = 0.5 * np.array([np.cos(task), np.sin(task)])
        return self.observe(), {"task_id": task}


class Catch(gymnasium.Env):
    """A paddle in the lowest row of an image must meet a ball that falls from the top."""

    SIZE = 8

    def __init__(self):
        self.observation_space = spaces.Box(0, 255, (self.SIZE, self.SIZE), np.uint8)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = 0
        self.ball, self.paddle = self.np_random.integers(self.SIZE, size=2)
        return self.draw(), {}

    def step(self, action):
        self.row += 1
        self.paddle = np.clip(self.paddle + action - 1, 0, self.SIZE - 1)
        over = self.row == self.SIZE - 1
        caught = bool(over and self.paddle == self.ball)
        return self.draw(), float(caught), over, False, {"is_success": caught}

    def draw(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        image[self.row, self.ball] = 255
        image[-1, self.paddle] = 128
        return image


def stacked_catch():
    return gymnasium.wrappers.FrameStackObservation(Catch(), 3)


for _env in (Reach, ActuatedReach, DiscreteReach, ReachTasks):
    gymnasium.register(f"{_env.__name__}-v0", _env, max_episode_steps=20)
gymnasium.register("StackedCatch-v0", stacked_catch)
