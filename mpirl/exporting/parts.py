"""Describes the files of an exported policy: the actor, and any encoder that updates its memory."""

import copy
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import nn

from mpirl.envs.actions import ActionChoice
from mpirl.exporting.graph import EncoderGraph, PolicyGraph
from mpirl.exporting.probes import random_observations, random_transitions
from mpirl.policy.policy import Policy

Arrays = list[np.ndarray]
REMEMBERED_STEPS = 3  # random transitions that make up an example of a memory


class ExportPart(ABC):
    """One file of an exported policy: its module, its inputs and output, and how to check it."""

    suffix = ""  # of the file's name, before that of the format
    output_noun: str  # what messages call its outputs
    graph: nn.Module
    inputs: list[str]
    output: str

    def __init__(self, policy: Policy) -> None:
        self.policy = copy.copy(policy)  # a copy, since the checks overwrite its memory
        self.observation_names = [
            ".".join(map(str, leaf.path)) or "observation" for leaf in policy.layout.leaves
        ]

    @abstractmethod
    def example_inputs(self, count: int, rng: np.random.Generator) -> Arrays:
        """Return a random batch of `count` rows for each input of the module to export."""

    @abstractmethod
    def expected(self, arrays: Arrays) -> np.ndarray:
        """Return the original policy's output on these inputs, which the export must match."""

    @abstractmethod
    def difference(self, expected: np.ndarray, exported: np.ndarray) -> float:
        """Return the largest difference between two outputs, relative to the values' size."""

    def unique_name(self, name: str) -> str:
        """Return a name for an export's input or output that no array of the observation has.

        It is `name`, prefixed with "own_" as often as that takes.
        """
        while name in self.observation_names:
            name = f"own_{name}"
        return name


class ActorPart(ExportPart):
    """The exported file that maps observations, and the policy's memory if any, to actions."""

    output_noun = "actions"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.graph = PolicyGraph(policy)
        self.output = "next_action" if "action" in self.observation_names else "action"
        self.inputs = list(self.observation_names)
        if policy.policy_state is not None:
            self.inputs.append(self.unique_name("memory"))

    def example_inputs(self, count: int, rng: np.random.Generator) -> Arrays:
        if self.policy.policy_state is None:
            return random_observations(self.policy, count, rng)
        memories = EncoderPart(self.policy).random_memories(count, rng)
        return [*random_observations(self.policy, count, rng), memories]

    def expected(self, arrays: Arrays) -> np.ndarray:
        if self.policy.policy_state is not None:
            self.policy.memory = torch.from_numpy(arrays[-1])
        layout = self.policy.layout
        obs = layout.encode(layout.nest(arrays[: len(self.observation_names)]))
        return self.policy.actions.to_env(self.policy.act(obs))

    def difference(self, expected: np.ndarray, exported: np.ndarray) -> float:
        actions = self.policy.actions
        if isinstance(actions, ActionChoice):
            mismatches = int(np.count_nonzero(expected - exported))
            excused = expected.size // 100  # rounding may tip a near tie
            return float(max(mismatches - excused, 0))
        largest_bound = np.abs([actions.low, actions.high]).max() or 1
        return np.abs(expected - exported).max() / largest_bound


class EncoderPart(ExportPart):
    """The exported file that maps a transition and a stateful policy's memory to the next one."""

    suffix = ".encoder"
    output_noun = "memories"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.graph = EncoderGraph(policy)
        self.output = self.unique_name("next_memory")
        action, reward, done, memory = map(self.unique_name, ("action", "reward", "done", "memory"))
        next_names = [self.unique_name(f"next_{name}") for name in self.observation_names]
        self.inputs = [*self.observation_names, action, reward, *next_names, done, memory]

    def random_memories(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` examples of the policy's memory, each after a few random transitions."""
        self.policy.reset()
        memory = self.policy.memory.numpy().repeat(count, axis=0)
        for _ in range(REMEMBERED_STEPS):
            memory = self.expected([*random_transitions(self.policy, count, rng), memory])
        return memory

    def example_inputs(self, count: int, rng: np.random.Generator) -> Arrays:
        return [*random_transitions(self.policy, count, rng), self.random_memories(count, rng)]

    def expected(self, arrays: Arrays) -> np.ndarray:
        policy = self.policy
        leaves = len(self.observation_names)
        memories = []
        for *step, done, memory in zip(*arrays, strict=True):
            obs = policy.layout.nest(step[:leaves])
            action, reward = step[leaves : leaves + 2]
            next_obs = policy.layout.nest(step[leaves + 2 :])
            policy.memory = torch.from_numpy(memory[None])
            policy.observe(obs, action, reward, next_obs, done)
            memories.append(policy.memory.numpy())
        return np.concatenate(memories)

    def difference(self, expected: np.ndarray, exported: np.ndarray) -> float:
        size = np.abs(expected).max(axis=1, keepdims=True).clip(1)
        return (np.abs(expected - exported) / size).max()


def export_parts(policy: Policy) -> list[ExportPart]:
    """Return a description of each file that a policy is exported as, the actor first."""
    if policy.policy_state is None:
        return [ActorPart(policy)]
    return [ActorPart(policy), EncoderPart(policy)]
