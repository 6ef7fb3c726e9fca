"""Small environments that draw. They import neither torch nor mpirl."""

import json
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Lamp(gymnasium.Env):
    """Frame t is grey 20 * t. With `diary`, it notes every reset and action in that file."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, render_mode=None, choices=0, size=2, length=6, diary=None, slowness=0):
        self.render_mode, self.length = render_mode, length
        self.diary, self.slowness = diary, slowness
        self.observation_space = spaces.Box(0, 100, (1,))
        box = spaces.Box(-1, 3, (size,))
        self.action_space = spaces.Discrete(choices, start=1) if choices else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.note("reset")
        return np.float32([0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        self.note(np.asarray(action, float).round(3).tolist())
        return np.float32([self.t % 100]), float(np.sum(action)), False, self.t == self.length, {}

    def render(self):
        time.sleep(self.slowness)
        return np.full((201, 301, 3), 20 * self.t % 256, np.uint8)

    def note(self, event):
        if self.diary:
            with open(self.diary, "a") as file:
                file.write(json.dumps(event) + "\n")


gymnasium.register("Lamp-v0", Lamp, max_episode_steps=4)
