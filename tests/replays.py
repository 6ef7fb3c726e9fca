"""Filled buffers and an environment, for the tests of replay."""

import gymnasium
import numpy as np
from toy_envs import Counter

from mpirl import logger
from mpirl.envs.goals import GoalTask
from mpirl.envs.stepping import FlatEnv
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.priorities import PriorityRule
from mpirl.replay.replay import Replay
from mpirl.replay.samplers import HindsightSampler
from mpirl.rollout.episode_log import EpisodeLog
from mpirl.rollout.worker import Worker

ALWAYS = 1e12  # as replay_k
PAPER = PriorityRule(alpha=0.4, bonus=0.001, demo_bonus=1.0)


def filled(make, steps, capacity, strategy="future", k=ALWAYS, **shares):
    """A replay that a real worker has filled with random actions."""
    env, rng = FlatEnv(make(), "test"), np.random.default_rng(0)
    sampler = HindsightSampler(GoalTask(FlatEnv(make(), "probe")), strategy, k, **shares)
    replay = Replay(
        ReplayBuffer(capacity, sampler.widths(env.layout.size, env.actions.size)), sampler
    )
    worker = Worker(0, replay, rng, env=env, log=EpisodeLog("test", env.actions.size, ()))
    worker._begin_episode()
    with logger.scoped_configure(".", []):
        for _ in range(steps):
            worker.step(rng.uniform(-1, 1, env.actions.size))
    return replay


def buffer_of(capacity, rows):
    buffer = ReplayBuffer(capacity, {"x": 1})
    buffer.extend({"x": np.arange(rows)[:, None]}, np.zeros(rows, bool))
    return buffer


class OwnGoals(Counter):
    """Each episode desires a goal that no other does, and that none achieves."""

    def __init__(self, discrete=False):
        super().__init__([(8, False)])
        if discrete:
            self.action_space = gymnasium.spaces.Discrete(2)

    def observe(self):
        return super().observe() | {"desired_goal": np.float32([self.episode, 99])}
