"""The state that a policy keeps between steps, such as its belief about the task."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from mpirl.envs.spaces import ObservationLayout
from mpirl.nets.normalizer import Normalizer


class Transition(NamedTuple):
    """A batch of environment steps, from which a policy with memory updates that memory.

    Each field is [..., width]. Observations and rewards are raw, and actions lie in [-1, 1].
    """

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    done: Tensor  # 1 where the episode ends, for whatever reason

    @classmethod
    def of(cls, rows: Mapping[str, Tensor]) -> "Transition":
        """Make transitions of a replay buffer's rows, for an encoder to train on.

        A buffer does not record time limits, so `done` marks only terminal states here. That is
        why these must not be passed to `PolicyState.after`.
        """
        return cls(
            rows["obs"], rows["action"], rows["reward"], rows["next_obs"], rows["terminated"]
        )


class PolicyState(nn.Module):
    """The base of modules that give a policy a memory of earlier steps, as input to its actor.

    What is remembered is one vector per episode, the `memory` [B, size], which starts at zero. The
    caller holds it, and the methods are pure functions of it, so that they can be exported.
    """

    kind: ClassVar[str]  # the name of the class in policy files
    adapts: ClassVar[bool] = False  # whether it infers the task, and so is tested on held-out ones
    episodes = 1  # the number of episodes of one task over which it remembers
    size: int  # of the memory

    def __init__(self, **description: Any) -> None:
        """Keep the constructor's arguments, so that a policy file can rebuild this module."""
        super().__init__()
        self.description = description

    def describe(self) -> dict[str, Any]:
        """Return this memory module's `kind` and constructor arguments, for a policy file."""
        return {"kind": self.kind, **self.description}

    def use_actor(self, actor: nn.Module) -> None:
        """Get to know the policy's actor, in case that computes the memory."""

    def inputs(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        """Return the actor's inputs, from the policy's memory and the raw observations."""
        raise NotImplementedError

    def after(self, memory: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        """Return the policy's memory, updated with one more environment step."""
        raise NotImplementedError


class ObservationAugmenter(PolicyState):
    """A policy's memory module that only appends values, such as a task's latent, to observations.

    Once it is trained and frozen, any learner can train on the longer observations.
    """

    layout: ObservationLayout  # of the augmented observations
    noise_size = 0  # the number of random values that it needs at each step of training

    def augmented(self, memory: Tensor, obs: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the observations, extended by values computed from the policy's memory.

        Training passes standard normal noise [B, noise_size].
        """
        raise NotImplementedError

    def inputs(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        return normalizer(self.augmented(memory, obs))
