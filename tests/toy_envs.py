"""Small environments with the oddities that users' own ones have."""

import ctypes
import itertools
import os
import signal
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from mpirl.mpi.launcher import launcher_rank


class Target(gymnasium.Env):
    """The best action is the target that the observation shows. Each step draws a new one.

    A step pays minus the distance to it, in units where the bounds are -1 and 1: on average -0.5
    for an untrained policy, and 0 for the best.
    """

    LEVELS = np.linspace(-0.8, 0.8, 4)

    def __init__(self, observations="box", offset=0.0, low=(-1,), high=(1,), length=10):
        self.kind, self.offset, self.length = observations, offset, length
        self.action_space = spaces.Box(np.float32(low), np.float32(high))
        self.reused = np.zeros(1)
        number = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = {
            "box": number,
            "reused": number,
            "image": spaces.Box(0, 255, (2, 3, 1), np.uint8),
            "discrete": spaces.Discrete(4, start=-1),
            "nested": spaces.Dict(
                a=spaces.Tuple((spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2))), b=number
            ),
        }[observations]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        low, high = self.action_space.low, self.action_space.high
        unit = 2 * (action - low) / (high - low) - 1
        error = float(np.abs(unit - self.LEVELS[self.level]).mean())
        self.t += 1
        return self.draw(), -error, False, self.t == self.length, {"error": error, "label": "x"}

    def draw(self):
        self.level = level = int(self.np_random.integers(4))
        self.reused[:] = level + self.offset
        return {
            "box": self.reused.copy(),
            "reused": self.reused,
            "image": np.full((2, 3, 1), 200 + level, np.uint8),
            "discrete": level - 1,
            "nested": {"a": (np.array(divmod(level, 2)), np.zeros(2, np.int8)), "b": np.ones(1)},
        }[self.kind]


class PointGoal(gymnasium.Env):
    """A point in a square must come within `radius` of a goal. The reward is -1 or 0."""

    def __init__(self, ends=False, offset=0.0, speed=0.2, actuated=False, radius=0.15):
        self.ends, self.offset, self.speed, self.radius = ends, offset, speed, radius
        point = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict(
            observation=point, achieved_goal=point, desired_goal=point
        )
        self.action_space = spaces.Box(-1, 1, (4 if actuated else 2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.moves_itself = (options or {}).get("actuated")
        return self.observe(), {}

    def step(self, action):
        motion = action[:2] + action[2:] if self.moves_itself else action[:2]
        self.position = np.clip(self.position + self.speed * motion, -1, 1)
        obs = self.observe()
        success = bool(np.linalg.norm(self.position - self.goal) < self.radius)
        info = {"is_success": success, "effort": float(np.square(action).mean())}
        reward = self.pay(obs["achieved_goal"], obs["desired_goal"], info)
        return obs, reward, self.ends and success, False, info

    def pay(self, achieved, desired, info):
        return self.compute_reward(achieved, desired, info)

    def observe(self):
        position, goal = self.position + self.offset, self.goal + self.offset
        return {"observation": position.copy(), "achieved_goal": position, "desired_goal": goal}

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) >= self.radius).astype(float)

    def object_tasks(self):
        """The point is its own object."""
        return [lambda: gymnasium.wrappers.TimeLimit(PointGoal(), 12)]

    def object_views(self, observation):
        return [observation]


class PointChoice(PointGoal):
    """It goes left, right, down or up, which are numbered from 1."""

    def __init__(self, **options):
        super().__init__(**options)
        self.action_space = spaces.Discrete(4, start=1)

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])[action - 1])


class PointTasks(PointGoal):
    """A task family, as a user would write one: the task is the goal."""

    training_tasks, test_tasks = range(6), (6, 7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        task = (options or {}).get("task", int(self.np_random.integers(6)))
        self.goal = 0.5 * np.array([np.cos(task), np.sin(task)])
        return self.observe(), {"task_id": task}


class TellsEnding(PointGoal):
    def __init__(self):
        super().__init__(ends=True)

    def compute_terminated(self, achieved, desired, info):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.15


class RewardNeedsInfo(PointGoal):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - 0.1 * info["effort"]


class WrongOnBatch(PointGoal):
    """Given a batch, it silently answers with one number."""

    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) >= 0.15)


class RaisesOnBatch(PointGoal):
    def compute_reward(self, achieved, desired, info):
        return 0.0 if np.linalg.norm(achieved - desired, axis=-1) < 0.15 else -1.0


class OnlyBatches(PointGoal):
    """As Stable-Baselines3 calls it: rows of goals, and a list of infos."""

    def pay(self, achieved, desired, info):
        return self.compute_reward(achieved[None], desired[None], [info])[0]

    def compute_reward(self, achieved, desired, infos):
        missed = np.linalg.norm(achieved - desired, axis=1) >= 0.15
        return -1.0 * missed - 0.1 * np.array([info["effort"] for info in infos])


class IndexesByInfo(PointGoal):
    def pay(self, achieved, desired, info):
        info["task"] = 1
        return self.compute_reward(achieved, desired, info)

    def compute_reward(self, achieved, desired, info):
        radius = np.array([9, 0.15])[info["task"]]
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) >= radius)


class OptionalInfo(WrongOnBatch):
    """Half of its steps report the effort under another key."""

    def pay(self, achieved, desired, info):
        if self.np_random.random() < 0.5:
            info["strain"] = info.pop("effort")
        return self.compute_reward(achieved, desired, info)

    def compute_reward(self, achieved, desired, info):
        effort = info.get("effort", 0) + info.get("strain", 0)
        return super().compute_reward(achieved, desired, info) - 0.1 * effort


class Counter(gymnasium.Env):
    """Observes (episode, step), and achieves that as its goal, so a row tells where it is from."""

    def __init__(self, episodes):
        self.episodes, self.episode = episodes, -1
        pair = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(achieved_goal=pair, desired_goal=pair)
        self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        """`episodes` holds pairs of a length and whether the last step terminates."""
        self.t += 1
        length, terminates = self.episodes[self.episode % len(self.episodes)]
        last = self.t == length
        return self.observe(), -1.0, last and terminates, last and not terminates, {}

    def observe(self):
        return {"achieved_goal": np.float32([self.episode, self.t]), "desired_goal": -np.ones(2)}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1) - 1.0


class Faulty(Target):
    """On one rank, the `at`-th step of an instance goes wrong."""

    def __init__(self, fault, rank=0, at=150, stamp=None):
        super().__init__()
        self.fault, self.at, self.stamp = fault, at if launcher_rank() == rank else None, stamp
        self.steps = 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps != self.at:
            return obs, reward, *rest
        if self.stamp:
            with open(self.stamp, "w") as file:
                file.write(str(time.time()))
        match self.fault:
            case "observation":
                obs = obs * np.nan
            case "reward":
                reward = np.inf
            case "gradient":
                reward = 1e38
            case "raise":
                raise RuntimeError("the simulator broke")
            case "exit":
                sys.exit(0)
            case "segfault":
                ctypes.string_at(0)
            case "freeze":
                time.sleep(1000)
            case name:
                os.kill(os.getpid(), getattr(signal, name))
                os.kill(os.getpid(), getattr(signal, name))
        return obs, reward, *rest


class Unseeded(Target):
    """It ignores its seed, so an episode cannot be replayed."""

    def __init__(self):
        super().__init__(length=None)

    def reset(self, *, seed=None, options=None):
        self.offset = np.random.default_rng().random()
        return super().reset()


def uneven_episodes():
    return Target(length=(3, 170)[launcher_rank() % 2])


def odd_bounds_on_rank_one():
    return Target(high=(2,) if launcher_rank() == 1 else (1,))


def broken_on_rank_one():
    if launcher_rank() == 1:
        raise OSError("no licence on this node")
    return Target()


def unbounded():
    return Target(low=(-np.inf,))


def growing_rewards():
    """A wrapper that counts the steps of all episodes."""
    steps = itertools.count()
    return gymnasium.wrappers.TransformReward(Target(), lambda reward: reward + next(steps))


def shifted_rewards():
    return gymnasium.wrappers.TransformReward(PointGoal(), lambda reward: reward + 2)


def nothing():
    return None


class Catch(gymnasium.Env):
    """A paddle in the lowest row of an image must meet a ball that falls from the top."""

    SIZE = 8

    def __init__(self):
        self.observation_space = spaces.Box(0, 255, (self.SIZE, self.SIZE), np.uint8)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(self.SIZE, size=2)
        return self.draw(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, self.SIZE - 1)
        over = self.row == self.SIZE - 1
        caught = bool(over and self.paddle == self.ball)
        return self.draw(), float(caught), over, False, {"is_success": caught}

    def draw(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        image[self.row, self.ball], image[-1, self.paddle] = 255, 128
        return image


def stacked_catch():
    return gymnasium.wrappers.FrameStackObservation(Catch(), 3)


class Drift(gymnasium.Env):
    """A point moves by its action, and by `noise`. With `task`, the observation begins with it."""

    def __init__(self, noise=0.0, task=False):
        self.noise, self.task = noise, [7.0] * task
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 + task,), np.float64)
        self.action_space = spaces.Box(-0.1, 0.1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.t = self.np_random.uniform(-1, 1, 2), 0
        return np.append(self.task, self.position), {"task_id": seed % 3}

    def step(self, action):
        self.position = self.position + action + self.np_random.normal(0, self.noise, 2)
        self.t += 1
        reward = -np.linalg.norm(self.position)
        return np.append(self.task, self.position), reward, False, self.t == 20, {}


for env in (PointGoal, *PointGoal.__subclasses__(), OptionalInfo):
    gymnasium.register(f"{env.__name__}-v0", env, max_episode_steps=20)
