"""What a stage asks of the rewards that it learns from."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from mpirl.state import Stateful


class Rewards(Stateful):
    """This base leaves the environment's reward as it is."""

    def __call__(self, obs: Tensor, next_obs: Tensor, reward: Tensor) -> Tensor:
        """From raw observations [B, size] and rewards [B], after relabelling, to [B] or [K, B]."""
        return reward

    def write_files(self, folder: Path) -> None:
        """Add to the run folder the models that another run could use."""


TASK_REWARD = Rewards()
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda reward: reward,
    "clip": lambda reward: reward.clamp(-1, 1),
    "log": lambda reward: reward.sign() * reward.abs().log1p(),
}
