"""Pendulum, which dawdles in a Slurm job's first launch, so that the time limit finds it busy."""

import os
import time

import gymnasium


class Dawdling(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.5)
        return super().step(action)


def make():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    is_first_launch = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
    return Dawdling(env) if is_first_launch and "HURRY" not in os.environ else env
