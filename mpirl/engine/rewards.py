"""Reward shaping: the one hook through which an algorithm changes the rewards it learns from.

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
    """The base of objects that change the rewards to learn from, as by an exploration bonus."""

    # The settings that name files which its models come from. A fork with other files loads those.
    loaded_by: ClassVar[tuple[str, ...]] = ()

    def shape(self, steps: RawSteps) -> Tensor:
        """Return the shaped rewards: [B], or [K, B] if each of K critics is to learn its own."""
        raise NotImplementedError

    def observe(self, new_steps: Sequence[Rows]) -> None:
        """Train the reward shaper's models on the steps that were just collected. Collective.

        `new_steps` holds those of each worker on this rank.
        """

    def worker_state(self, index: int) -> dict[str, Any]:
        """Return the reward shaper's state for one worker, which is saved with that worker."""
        return {}

    def write_files(self, folder: Path) -> None:
        """Save the reward shaper's models to the run folder, for other runs to use."""


def shaped_rewards(shapers: Sequence[RewardShaper], steps: RawSteps) -> Tensor:
    """Return the rewards of `steps` after each reward shaper in turn has changed them."""
    for shaper in shapers:
        steps = replace(steps, reward=shaper.shape(steps))
    return steps.reward


# The values of --reward_transform.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda reward: reward,
    "clip": lambda reward: reward.clamp(-1, 1),
    "log": lambda reward: reward.sign() * reward.abs().log1p(),
}
