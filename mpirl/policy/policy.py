"""A policy and its file, which describes its own inputs, network and action scale."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.actions import Actions, described_actions
from mpirl.envs.process_state import default_dtype
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError
from mpirl.memory import TooLargeError
from mpirl.nets.actor_critic import Actor, GaussianActor
from mpirl.nets.models.conditioned import ConditionedActor
from mpirl.nets.models.neural_process import NeuralProcess
from mpirl.nets.models.task_belief import GoalSetter, TaskBelief
from mpirl.nets.models.team_actor import TeamActor
from mpirl.nets.models.trajectories import Subgoals
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.nets.policy_state import PolicyState, Transition
from mpirl.nets.q_network import QNetwork
from mpirl.nets.stochastic import Categorical, Gaussian
from mpirl.storage.file_format import FileFormat

POLICY_FILE = FileFormat("mpirl policy file", version=1)
_ACTORS = Actor, GaussianActor, QNetwork, Gaussian, Categorical, TeamActor, ConditionedActor
ACTORS: dict[str, type[Actor]] = {actor.kind: actor for actor in _ACTORS}
POLICY_STATES: dict[str, type[PolicyState]] = {
    policy_state.kind: policy_state
    for policy_state in (Subgoals, TaskBelief, GoalSetter, NeuralProcess)
}
BEST_POLICY = "policy_best.pt"
LATEST_POLICY = "policy_latest.pt"


class Policy:
    """Raw observation in, deterministic action in the environment's units out.

    With a `policy_state`, the action also depends on what `observe` was told since `reset`.
    """

    task: int | None = None  # the one of a task family that it was made for

    def __init__(
        self,
        normalizer: Normalizer,
        actor: Actor,
        actions: Actions,
        policy_state: PolicyState | None = None,
        layout: ObservationLayout | None = None,
    ) -> None:
        """`layout` is that of the environment, where the normalizer sees another."""
        self.normalizer, self.actor, self.actions, self.policy_state = (
            normalizer,
            actor,
            actions,
            policy_state,
        )
        self.layout = layout or normalizer.layout
        self.networks = nn.ModuleDict({"normalizer": normalizer, "actor": actor})
        if policy_state is not None:
            self.networks["recall"] = policy_state
        self.reset()

    def __call__(self, observation: Any) -> np.ndarray:
        """Takes one observation, or a batch with leading axes on each of its arrays."""
        return self.actions.to_env(self.act(self.layout.encode(observation)))

    def reset(self) -> None:
        """Forget all that was observed, as before a new task."""
        self.memory = self._tensor(np.zeros(self.policy_state.size if self.policy_state else 0))

    def observe(
        self, observation: Any, action: Any, reward: float, next_observation: Any, done: bool
    ) -> None:
        """Take in one step. `done` says that the episode ends with it, for whatever reason."""
        if self.policy_state is not None:
            unit = self.actions.from_env(np.reshape(action, (1, *self.actions.shape)))
            obs, next_obs = map(self.layout.encode, (observation, next_observation))
            self.remember(obs, unit, reward, next_obs, done)

    @torch.no_grad()
    def remember(self, *step: Any) -> None:
        """`observe`, on flat observations and an action in [-1, 1]."""
        if self.policy_state is not None:
            transition = Transition(*map(self._tensor, step))
            self.memory = self.policy_state.after(self.memory, transition, self.normalizer)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """From flat observations [..., size] to actions in [-1, 1], or one-hot."""
        rows = torch.from_numpy(obs.reshape(-1, obs.shape[-1])).to(self.normalizer.shift.device)
        if self.policy_state is None:
            inputs = self.normalizer(rows)
        else:
            inputs = self.policy_state.inputs(
                self.memory.expand(len(rows), -1), rows, self.normalizer
            )
        return self.actor(inputs).cpu().numpy().reshape(*obs.shape[:-1], -1)

    def describe(self) -> dict[str, Any]:
        policy_state = self.policy_state and self.policy_state.describe()
        return {
            "observations": self.layout.describe(),
            "actions": self.actions.describe(),
            "inputs": self.normalizer.describe(),
            "network": self.actor.describe(),
            "recall": policy_state and policy_state | {"seen": self.normalizer.layout.describe()},
        }

    def snapshot(self) -> dict[str, Any]:
        """What a policy file holds, copied."""
        weights = self.networks.state_dict()
        copies = {name: values.cpu().clone() for name, values in weights.items()}
        return {**self.describe(), "task": self.task, "weights": copies}

    def save(self, path: str | os.PathLike[str]) -> None:
        POLICY_FILE.write(Path(path), self.snapshot())

    @classmethod
    @default_dtype(torch.float32)
    def from_snapshot(cls, content: dict[str, Any]) -> "Policy":
        """Build the policy that a `snapshot` describes, whatever torch's default dtype is."""
        network, policy_state = dict(content["network"]), dict(content.get("recall") or {})
        layout = ObservationLayout.from_description(content["observations"])
        seen = (
            ObservationLayout.from_description(policy_state.pop("seen")) if policy_state else layout
        )
        policy = cls(
            Normalizer(seen, InputRules(**content["inputs"])),
            ACTORS[network.pop("kind")](**network),
            described_actions(content["actions"]),
            POLICY_STATES[policy_state.pop("kind")](**policy_state) if policy_state else None,
            layout,
        )
        policy.networks.load_state_dict(content["weights"])
        policy.task = content.get("task")
        return policy

    def _tensor(self, values: Any) -> Tensor:
        row = np.array(values, dtype=np.float32).reshape(1, -1)
        return torch.from_numpy(row).to(self.normalizer.shift.device)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy file, or the best policy of a run folder. Needs no MPI."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= BEST_POLICY
    content = POLICY_FILE.read(file)
    try:
        return Policy.from_snapshot(content)
    except TooLargeError as error:
        raise UsageError(f"cannot load {file}: {error.shortage}") from None
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the parts of the policy file {file} do not fit together") from error
