"""Stable-Baselines3 or SBX as an entrant, in the peers' own environment."""

import contextlib
import io
from importlib import import_module

import torch
from stable_baselines3 import HerReplayBuffer
from turns import BLOCK, TASK, Turns


def on_policy(library):
    """The defaults of both: rollouts of 2,048 steps, and 10 passes in minibatches of 64."""
    relu = import_module("flax.linen").relu if library.__name__ == "sbx" else torch.nn.ReLU
    networks = {"net_arch": [64, 64], "activation_fn": relu}
    return library.PPO("MlpPolicy", TASK["env"], policy_kwargs=networks, device="cpu", seed=0)


def off_policy(library):
    hindsight = TASK["alg"] == "her"
    return getattr(library, "DDPG" if hindsight else TASK["alg"].upper())(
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


if __name__ == "__main__":
    with contextlib.redirect_stderr(io.StringIO()):  # it prints release notes
        import_module("gymnasium_robotics")
    torch.set_num_threads(TASK["threads"])
    is_ppo = TASK["alg"] == "ppo"
    model = (on_policy if is_ppo else off_policy)(import_module(TASK["library"]))
    model.learn(BLOCK)
    turns = Turns()
    while turns.wait():
        before = model._n_updates
        model.learn(BLOCK, reset_num_timesteps=False)
        model.predict(model._last_obs)  # waits for the work that JAX has queued
        assert model._n_updates - before == (10 * BLOCK // 2048 if is_ppo else BLOCK)
        turns.report()
