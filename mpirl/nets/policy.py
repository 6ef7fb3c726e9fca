"""A policy and its file, which describes its own inputs, network and action scale."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mpirl.envs.actions import Actions, described_actions
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError
from mpirl.nets.actor_critic import Actor, GaussianActor
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.nets.q_network import QNetwork
from mpirl.nets.stochastic import Categorical, Gaussian
from mpirl.nets.stored import FileFormat

POLICY_FILE = FileFormat("mpirl policy file", version=1)
ACTORS: dict[str, type[Actor]] = {
    actor.kind: actor for actor in (Actor, GaussianActor, QNetwork, Gaussian, Categorical)
}
BEST_POLICY = "policy_best.pt"
LATEST_POLICY = "policy_latest.pt"


class Policy:
    """Raw observation in, deterministic action in the environment's units out."""

    def __init__(self, normalizer: Normalizer, actor: Actor, actions: Actions) -> None:
        self.normalizer, self.actor, self.actions = normalizer, actor, actions
        self.networks = nn.ModuleDict({"normalizer": normalizer, "actor": actor})

    def __call__(self, observation: Any) -> np.ndarray:
        """Takes one observation, or a batch with leading axes on each of its arrays."""
        return self.actions.to_env(self.act(self.normalizer.layout.encode(observation)))

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """From flat observations [..., size] to actions in [-1, 1], or one-hot."""
        rows = torch.from_numpy(obs.reshape(-1, obs.shape[-1])).to(self.normalizer.shift.device)
        return self.actor(self.normalizer(rows)).cpu().numpy().reshape(*obs.shape[:-1], -1)

    def describe(self) -> dict[str, Any]:
        return {
            "observations": self.normalizer.layout.describe(),
            "actions": self.actions.describe(),
            "inputs": self.normalizer.describe(),
            "network": self.actor.describe(),
        }

    def snapshot(self) -> dict[str, Any]:
        """What a policy file holds, copied."""
        weights = self.networks.state_dict()
        return {**self.describe(), "weights": {k: v.cpu().clone() for k, v in weights.items()}}

    def save(self, path: str | os.PathLike[str]) -> None:
        POLICY_FILE.write(Path(path), self.snapshot())


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy file, or the best policy of a run folder. Needs no MPI."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= BEST_POLICY
    content = POLICY_FILE.read(file)
    try:
        layout = ObservationLayout.from_description(content["observations"])
        network = content["network"]
        policy = Policy(
            Normalizer(layout, InputRules(**content["inputs"])),
            ACTORS[network.pop("kind")](**network),
            described_actions(content["actions"]),
        )
        policy.networks.load_state_dict(content["weights"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise UsageError(f"the parts of the policy file {file} do not fit together") from error
    return policy
