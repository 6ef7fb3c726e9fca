"""Pendulum, which dawdles in a Slurm job's first launch, so that the time limit finds it busy.

With HARDSHIP set, it dawdles in three launches, and each step needs an answer from a child program.
"""

import os
import subprocess
import time

import gymnasium


class Dawdling(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.5)
        return super().step(action)


class WithChildProgram(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.child = subprocess.Popen("cat; true", shell=True, **pipes)

    def step(self, action):
        self.child.stdin.write(b".")
        assert self.child.stdout.read(1), "the child program is gone"
        return super().step(action)

    def close(self):
        self.child.communicate()


def make():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    slow_launches = 1
    if "HARDSHIP" in os.environ:
        env, slow_launches = WithChildProgram(env), 3
    is_slow = int(os.environ.get("SLURM_RESTART_COUNT", 0)) < slow_launches
    is_slow = is_slow and "SLURM_JOB_ID" in os.environ and "HURRY" not in os.environ
    return Dawdling(env) if is_slow else env
