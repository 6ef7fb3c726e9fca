"""Trains one of Stable-Baselines3's algorithms with its defaults, in the peers' own environment.

usage: default_peer.py ALG ENV STEPS SEED EPISODES. It prints the final scores as one line of JSON.
"""

import json
import sys

import stable_baselines3 as sb3
import torch
from outside_tasks import fresh_scores, make
from sb3_contrib import TRPO

ALGORITHMS = {"ppo": sb3.PPO, "trpo": TRPO, "dqn": sb3.DQN, "sac": sb3.SAC, "td3": sb3.TD3}


def make_model(alg: str, name: str, seed: int):
    env = make(name)
    if alg != "her":
        return ALGORITHMS[alg]("MlpPolicy", env, seed=seed, device="cpu")
    # As in its documentation, hindsight goes with SAC. It cannot begin before an episode has ended.
    first = (env.spec.max_episode_steps or 500) + 1
    hindsight = {"replay_buffer_class": sb3.HerReplayBuffer, "learning_starts": max(first, 100)}
    return sb3.SAC("MultiInputPolicy", env, seed=seed, device="cpu", **hindsight)


if __name__ == "__main__":
    alg, name, steps, seed, episodes = sys.argv[1:]
    torch.set_num_threads(1)
    model = make_model(alg, name, int(seed)).learn(int(steps))
    scores = fresh_scores(
        make(name), lambda seen: model.predict(seen, deterministic=True)[0][()], int(episodes)
    )
    print("\n" + json.dumps(scores))
