"""What an export consists of: the actor and, for a policy that remembers, the encoder."""

import copy
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import nn

from mpirl.envs.actions import ActionChoice
from mpirl.exporting.graph import EncoderGraph, PolicyGraph
from mpirl.exporting.probes import probe_arrays, probe_step
from mpirl.nets.policy import Policy

Arrays = list[np.ndarray]
REMEMBERED_STEPS = 3  # behind a probe's memory


class Part(ABC):
    """A graph, its names, and what the policy itself makes of its inputs."""

    suffix = ""  # before that of the format
    gives: str
    graph: nn.Module
    inputs: list[str]
    output: str

    def __init__(self, policy: Policy) -> None:
        self.policy = copy.copy(policy)  # whose memory is overwritten
        self.seen = [".".join(map(str, x.path)) or "observation" for x in policy.layout.leaves]

    @abstractmethod
    def probe(self, count: int, rng: np.random.Generator) -> Arrays: ...

    @abstractmethod
    def expected(self, arrays: Arrays) -> np.ndarray: ...

    @abstractmethod
    def difference(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        """The largest, relative to the size of the values."""

    def unused(self, name: str) -> str:
        """The name, unless an array of the observation has it."""
        return self.unused(f"own_{name}") if name in self.seen else name


class Acting(Part):
    gives = "actions"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.graph, self.output = PolicyGraph(policy), "next_" * ("action" in self.seen) + "action"
        self.inputs = self.seen + [self.unused("memory")] * (policy.recall is not None)

    def probe(self, count: int, rng: np.random.Generator) -> Arrays:
        memory = [] if self.policy.recall is None else [Encoding(self.policy).memories(count, rng)]
        return probe_arrays(self.policy, count, rng) + memory

    def expected(self, arrays: Arrays) -> np.ndarray:
        if self.policy.recall is not None:
            self.policy.memory = torch.from_numpy(arrays[-1])
        return self.policy(self.policy.layout.nest(arrays[: len(self.seen)]))

    def difference(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        actions = self.policy.actions
        if isinstance(actions, ActionChoice):  # rounding may tip a near tie
            return float(max(int(np.count_nonzero(ours - theirs)) - len(ours) // 100, 0))
        return np.abs(ours - theirs).max() / (np.abs([actions.low, actions.high]).max() or 1)


class Encoding(Part):
    suffix, gives = ".encoder", "memories"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.graph, self.output = EncoderGraph(policy), self.unused("next_memory")
        action, reward, done, memory = map(self.unused, ("action", "reward", "done", "memory"))
        following = [self.unused(f"next_{name}") for name in self.seen]
        self.inputs = [*self.seen, action, reward, *following, done, memory]

    def memories(self, count: int, rng: np.random.Generator) -> np.ndarray:
        self.policy.reset()
        memory = self.policy.memory.numpy().repeat(count, axis=0)
        for _ in range(REMEMBERED_STEPS):
            memory = self.expected([*probe_step(self.policy, count, rng), memory])
        return memory

    def probe(self, count: int, rng: np.random.Generator) -> Arrays:
        return [*probe_step(self.policy, count, rng), self.memories(count, rng)]

    def expected(self, arrays: Arrays) -> np.ndarray:
        policy, count, memories = self.policy, len(self.seen), []
        for *step, done, memory in zip(*arrays, strict=True):
            policy.memory = torch.from_numpy(memory[None])
            obs, next_obs = map(policy.layout.nest, (step[:count], step[count + 2 :]))
            policy.observe(obs, step[count], step[count + 1], next_obs, done)
            memories.append(policy.memory.numpy())
        return np.concatenate(memories)

    def difference(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        return (np.abs(ours - theirs) / np.abs(ours).max(axis=1, keepdims=True).clip(1)).max()


def parts_of(policy: Policy) -> list[Part]:
    return [Acting(policy)] if policy.recall is None else [Acting(policy), Encoding(policy)]
