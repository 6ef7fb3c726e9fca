"""A policy: the function from an environment's observations to its actions."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.actions import ActionChoice, Actions
from mpirl.envs.masks import flat_mask, with_mask
from mpirl.envs.spaces import MASK_KEY, ObservationLayout
from mpirl.envs.teams import with_all_agents
from mpirl.errors import UsageError
from mpirl.files import Replaceable, always
from mpirl.nets.normalizer import Normalizer
from mpirl.nets.policy_state import PolicyState, Transition
from mpirl.policy.actors import describe_actor, has_stock_network, probe_actions
from mpirl.storage.file_format import FileFormat
from mpirl.storage.migrations import policy_from_format_2


class _PolicyFormat(FileFormat):
    """The format of policy files.

    Version 2 adds the user's own networks, and an origin. Version 3 adds encoders, action masks,
    actions of several parts, teams and goals from a stack of frames.
    """

    def write(self, path: Path, content: dict[str, Any], may_replace: Replaceable = always) -> None:
        """Write a policy file in the lowest version that holds it, so older releases read it."""
        parts = *content["observations"], content["network"]
        names = {name for part in parts for name in part}
        version = 1 if has_stock_network(content["network"]) and "origin" not in names else 2
        if (
            names & {"is_mask", "newest_frame", "encoder", "counts"}
            or "agents" in content["actions"]
        ):
            version = 3
        if "goal_quaternion" in content["inputs"]:
            version = 4
        super().write(path, content | {"version": version}, may_replace)


POLICY_FILE = _PolicyFormat(
    "mpirl policy file",
    version=4,
    upgrades={1: lambda _: None, 2: policy_from_format_2, 3: lambda _: None},
)
BEST_POLICY = "policy_best.pt"
LATEST_POLICY = "policy_latest.pt"


class Policy:
    """A callable that maps a raw observation to a deterministic action in the environment's units.

    It normalizes the observation, runs the actor and scales the action. With a `policy_state`, the
    action also depends on the steps that `observe` was told of since the last `reset`.
    """

    task: int | None = None  # the task of a task family that the policy was made for

    def __init__(
        self,
        normalizer: Normalizer,
        actor: nn.Module,
        actions: Actions,
        policy_state: PolicyState | None = None,
        layout: ObservationLayout | None = None,
    ) -> None:
        """Assemble a policy from a normalizer, an actor, an action space and an optional memory.

        Give the environment's `layout` if the policy state adds values to the observations.
        """
        self.normalizer = normalizer
        self.actor: Any = actor  # any module from [B, inputs] to [B, actions]
        self.actions = actions
        self.policy_state = policy_state
        self.layout = layout or normalizer.layout
        self.networks = nn.ModuleDict({"normalizer": normalizer, "actor": actor})
        if policy_state is not None:
            self.networks["recall"] = policy_state  # policy files hold it under this name
            policy_state.use_actor(actor)
        self.reset()

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the action for one observation, or for a batch with leading axes on each array.

        A policy that was trained with masks needs `action_mask`, unless the observation holds it.
        A team's actions are a dict, for the agents that have an observation.
        """
        obs = self._flat(observation, action_mask)
        is_masked = obs.ndim == 1 and self.layout.mask is not None
        if is_masked and not self.actions.leaves_a_choice(obs[self.layout.mask]):  # type: ignore[union-attr]
            raise UsageError("the action mask allows no action")
        actions = self.actions.to_env(self.act(obs))
        if not self.actions.agents:
            return actions
        pairs = zip(
            self.actions.agents, np.moveaxis(actions, -len(self.actions.shape), 0), strict=True
        )
        return {agent: action for agent, action in pairs if agent in observation}

    def _flat(self, observation: Any, mask: Any) -> np.ndarray:
        if self.actions.agents and isinstance(observation, Mapping):
            observation, mask = with_all_agents(observation, mask, self.layout, self.actions)
        if self.layout.mask is None or not isinstance(self.actions, ActionChoice):
            if mask is not None:
                raise UsageError("this policy was trained without action masks, so it takes none")
            return self.layout.encode(observation)
        if mask is None and isinstance(observation, Mapping) and MASK_KEY in observation:
            mask = flat_mask(observation[MASK_KEY], self.actions)
            first = self.layout.leaves[0]
            if mask.ndim > 1 and not first.is_mask and mask.ndim > first.encode(observation).ndim:
                mask = mask[..., -1, :]  # the newest of a stack of frames
        if mask is None:
            raise UsageError("this policy keeps to an action mask: pass it as action_mask=")
        return self.layout.encode(with_mask(observation, flat_mask(mask, self.actions)))

    def reset(self) -> None:
        """Clear the policy's memory of earlier steps, as before a new task."""
        size = 0 if self.policy_state is None else self.policy_state.size
        self.memory = self._as_row(np.zeros(size))

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        done: bool,
        action_mask: Any = None,
    ) -> None:
        """Update the policy's memory, if it has one, with an environment step.

        `done` says that the episode ends, for whatever reason. `action_mask` is that under which
        the action was chosen.
        """
        if self.policy_state is not None:
            unit_action = self.actions.from_env(np.reshape(action, (1, *self.actions.shape)))
            obs, next_obs = (self._flat(o, action_mask) for o in (observation, next_observation))
            self.remember(obs, unit_action, reward, next_obs, done)

    @torch.no_grad()
    def remember(self, *step: Any) -> None:
        """Update the policy's memory with a step of flat observations and an action in [-1, 1]."""
        if self.policy_state is not None:
            transition = Transition(*map(self._as_row, step))
            self.memory = self.policy_state.after(self.memory, transition, self.normalizer)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        """Return actions in [-1, 1], or one-hot ones, for flat raw observations [..., size]."""
        rows = torch.from_numpy(obs.reshape(-1, obs.shape[-1])).to(self.normalizer.shift.device)
        return self.actor(self._actor_inputs(rows)).cpu().numpy().reshape(*obs.shape[:-1], -1)

    @torch.no_grad()
    def actor_input_size(self) -> int:
        """Return how many values the actor gets for each observation."""
        return self._actor_inputs(self._as_row(np.zeros(self.layout.size))).shape[1]

    def probe_actions(self) -> Tensor:
        """Return the actor's outputs for fixed inputs, by which it can be recognized."""
        return probe_actions(self.actor, self.actor_input_size(), self.normalizer.shift.device)

    def describe(self) -> dict[str, Any]:
        """Return, as plain data, all that is needed to rebuild the policy but for its weights."""
        policy_state = None
        if self.policy_state is not None:
            policy_state = self.policy_state.describe()
            policy_state["seen"] = self.normalizer.layout.describe()
        return {
            "observations": self.layout.describe(),
            "actions": self.actions.describe(),
            "inputs": self.normalizer.describe(),
            "network": describe_actor(self.actor),
            "recall": policy_state,
        }

    def snapshot(self) -> dict[str, Any]:
        """Return the content of a policy file: the description, and a copy of the weights."""
        weights = self.networks.state_dict()
        copies = {name: values.cpu().clone() for name, values in weights.items()}
        description = self.describe()
        if not has_stock_network(description["network"]):
            description["network"]["probe"] = self.probe_actions()
        return {**description, "task": self.task, "weights": copies}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a policy file, which `mpirl.load_policy` reads."""
        POLICY_FILE.write(Path(path), self.snapshot())

    def _actor_inputs(self, obs: Tensor) -> Tensor:
        if self.policy_state is None:
            return self.normalizer(obs)
        return self.policy_state.inputs(self.memory.expand(len(obs), -1), obs, self.normalizer)

    def _as_row(self, values: Any) -> Tensor:
        row = np.array(values, dtype=np.float32).reshape(1, -1)
        return torch.from_numpy(row).to(self.normalizer.shift.device)
