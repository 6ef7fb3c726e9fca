"""Stable-Baselines3's PPO as an entrant on the tasks of `space_tasks.py`, with mpirl's networks."""

import numpy as np
import space_tasks
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import nn
from turns import BLOCK, TASK, Turns


class Convolutions(BaseFeaturesExtractor):
    """The layers that mpirl gives an image of 48 x 48, with the position beside their output."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 32 * 6 * 6 + 2)
        layers = [(nn.Conv2d(channels, 32, 3, 2, padding=1), nn.ReLU()) for channels in (3, 32, 32)]
        self.layers = nn.Sequential(*(layer for pair in layers for layer in pair), nn.Flatten())

    def forward(self, seen):
        return torch.cat([self.layers(seen["camera"]), seen["position"]], dim=1)


class Rows(VecEnv):
    """A gymnasium vector environment as a `VecEnv`, cheaply: its resets count as steps."""

    get_attr = set_attr = env_method = env_is_wrapped = close = lambda *_, **__: [None]

    def __init__(self, env):
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        return self.env.reset(seed=0)[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        seen, reward, terminated, truncated, _ = self.env.step(self.actions)
        return seen, reward.astype(np.float32), terminated | truncated, [{}] * self.num_envs


def make_model(kind: str):
    networks = {"net_arch": [64, 64], "activation_fn": nn.ReLU}
    common = {"policy_kwargs": networks, "device": "cpu"}
    if kind == "convolutions":
        networks["features_extractor_class"] = Convolutions
        return PPO("MultiInputPolicy", space_tasks.CameraReach(), n_steps=BLOCK, **common)
    if kind == "lstm":
        networks |= {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
        env = space_tasks.cartpole_without_velocities()
        return RecurrentPPO("MlpLstmPolicy", env, n_steps=BLOCK, batch_size=64, **common)
    rows = Rows(space_tasks.cartpoles(1024))
    return PPO("MlpPolicy", rows, n_steps=16, batch_size=1024, **common)


if __name__ == "__main__":
    torch.set_num_threads(TASK["threads"])
    model, turns = make_model(TASK["kind"]), Turns()
    while turns.wait():
        model.learn(BLOCK, reset_num_timesteps=False)
        turns.report()
