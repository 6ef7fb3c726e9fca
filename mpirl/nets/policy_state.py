"""What a policy remembers between steps: one vector, which is zero at the start."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from mpirl.envs.spaces import ObservationLayout
from mpirl.nets.normalizer import Normalizer


class Transition(NamedTuple):
    """Each is [..., width]. Observations and rewards are raw, and actions lie in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    done: Tensor  # 1 where the episode ends, for whatever reason

    @classmethod
    def of(cls, rows: Mapping[str, Tensor]) -> "Transition":
        """From a buffer, which does not know of time limits. So these can only be encoded."""
        return cls(*(rows[name] for name in (*cls._fields[:-1], "terminated")))


class PolicyState(nn.Module):
    """Its methods are pure functions of a `memory` [B, size], so that they can be exported."""

    kind: ClassVar[str]
    adapts: ClassVar[bool] = False  # to the task, so that it is tested on held-out ones
    episodes = 1  # of one task, over which it remembers
    size: int

    def __init__(self, **description: Any) -> None:
        """A subclass passes on the arguments that rebuild it."""
        super().__init__()
        self.description = description

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.description}

    def inputs(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        """Those of the actor."""
        raise NotImplementedError

    def after(self, memory: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        raise NotImplementedError


class ObservationAugmenter(PolicyState):
    """A frozen recall that only adds to the observation, so any learner can train behind it."""

    layout: ObservationLayout  # of the result
    noise_size = 0

    def augmented(self, memory: Tensor, obs: Tensor, noise: Tensor | None = None) -> Tensor:
        """Training passes standard normal `noise` [B, noise_size]."""
        raise NotImplementedError

    def inputs(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        return normalizer(self.augmented(memory, obs))
