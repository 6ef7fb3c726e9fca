"""Stable-Baselines3 or SBX as an entrant, in the peers' own environment."""

import contextlib
import io
from importlib import import_module

import torch
from stable_baselines3 import HerReplayBuffer
from turns import BLOCK, TASK, Turns

if __name__ == "__main__":
    with contextlib.redirect_stderr(io.StringIO()):  # it prints release notes
        import_module("gymnasium_robotics")
    torch.set_num_threads(TASK["threads"])
    library, hindsight = import_module(TASK["library"]), TASK["alg"] == "her"
    model = getattr(library, "DDPG" if hindsight else TASK["alg"].upper())(
        # SBX lists this policy for TD3 only, though its DDPG takes the same.
        library.TD3.policy_aliases["MultiInputPolicy"] if hindsight else "MlpPolicy",
        TASK["env"],
        learning_rate=1e-3,
        learning_starts=BLOCK,
        batch_size=256,
        train_freq=50,
        gradient_steps=50,
        replay_buffer_class=HerReplayBuffer if hindsight else None,
        policy_kwargs={"net_arch": [256] * (3 if hindsight else 2)},
        device="cpu",
        seed=0,
    )
    model.learn(BLOCK)
    turns = Turns()
    while turns.wait():
        before = model._n_updates
        model.learn(BLOCK, reset_num_timesteps=False)
        model.predict(model._last_obs)  # waits for the work that JAX has queued
        assert model._n_updates - before == BLOCK
        turns.report()
