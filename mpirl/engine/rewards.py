"""The one hook through which a method changes the rewards that a learner sees.

On-policy stages pass it each rollout. Off-policy stages pass it the sampled transitions, after
hindsight has relabelled them. Logged returns are always the environment's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from mpirl.replay.buffer import Rows
from mpirl.storage.state import Stateful


@dataclass(frozen=True)
class RawSteps:
    """Transitions whose rewards are to be shaped. Observations are not normalized."""

    obs: Tensor  # [B, size]
    action: Tensor  # [B, actions]
    reward: Tensor  # [B], as earlier shapers left it
    next_obs: Tensor  # [B, size]
    # Only rollouts have this. It is [workers, steps], in the rows' order, and true at episode ends.
    ends_episode: Tensor | None = None


class RewardShaper(Stateful):
    """Computes the rewards to learn from, such as the task's plus an exploration bonus."""

    # The settings that name files which its models come from. A fork with other files loads those.
    loaded_by: ClassVar[tuple[str, ...]] = ()

    def shape(self, steps: RawSteps) -> Tensor:
        """Return the new rewards: [B], or [K, B] if each of K critics is to learn its own."""
        raise NotImplementedError

    def observe(self, new_steps: Sequence[Rows]) -> None:
        """Learn from the steps that each hosted worker has taken in this cycle. Collective."""

    def worker_state(self, index: int) -> dict[str, Any]:
        """Return what the shaper keeps for one worker, so that it is saved with that worker."""
        return {}

    def write_files(self, folder: Path) -> None:
        """Add to the run folder the models that another run could use."""


def shaped_rewards(shapers: Sequence[RewardShaper], steps: RawSteps) -> Tensor:
    """Apply the shapers in order."""
    for shaper in shapers:
        steps = replace(steps, reward=shaper.shape(steps))
    return steps.reward


# The values of --reward_transform.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda reward: reward,
    "clip": lambda reward: reward.clamp(-1, 1),
    "log": lambda reward: reward.sign() * reward.abs().log1p(),
}
