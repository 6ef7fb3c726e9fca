"""Stable-Baselines3 or SBX as an entrant, in the peers' own environment."""

import contextlib
import io
from importlib import import_module

import layer_norm_critic
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.sac.policies import SACPolicy
from turns import BLOCK, TASK, Turns


class LayerNormCritics(SACPolicy):
    """Stable-Baselines3's policy for SAC, with the critics of `layer_norm_critic.py`."""

    def make_critic(self, features_extractor=None):
        critic = super().make_critic(features_extractor)
        for number, stock in enumerate(critic.q_networks):
            network = layer_norm_critic.make(stock[0].in_features, 1, TASK["hidden"])
            critic.q_networks[number] = network
            critic.add_module(f"qf{number}", network)
        return critic


def on_policy(library):
    """The defaults of both: rollouts of 2,048 steps, and 10 passes in minibatches of 64."""
    relu = import_module("flax.linen").relu if library.__name__ == "sbx" else torch.nn.ReLU
    networks = {"net_arch": [64, 64], "activation_fn": relu}
    return library.PPO("MlpPolicy", TASK["env"], policy_kwargs=networks, device="cpu", seed=0)


def off_policy(library):
    hindsight = TASK["alg"] == "her"
    networks = {"net_arch": [TASK.get("hidden", 256)] * (3 if hindsight else 2)}
    # SBX lists this policy for TD3 only, though its DDPG takes the same.
    policy = library.TD3.policy_aliases["MultiInputPolicy"] if hindsight else "MlpPolicy"
    if TASK.get("layer_norm") and library.__name__ == "sbx":
        networks["layer_norm"] = True  # of its critics
    elif TASK.get("layer_norm"):
        policy = LayerNormCritics
    return getattr(library, "DDPG" if hindsight else TASK["alg"].upper())(
        policy,
        TASK["env"],
        learning_rate=1e-3,
        learning_starts=BLOCK,
        batch_size=256,
        train_freq=50,
        gradient_steps=50,
        replay_buffer_class=HerReplayBuffer if hindsight else None,
        policy_kwargs=networks,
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
