"""Chooses training actions by replaying a captured graph, which takes a fifth of torch's time.

For one observation, torch's overhead is many times the arithmetic of a small actor.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from mpirl.accel.capture import GraphCapture
from mpirl.nets.actor_critic import Actor


class CapturedActor:
    """A stand-in for an actor that takes raw observations, for mpirl's exploration strategies.

    It gives the same bits as the normalizer and the actor. Each call overwrites the last result.
    """

    def __init__(self, normalizer: nn.Module, actor: Actor) -> None:
        self.actor, self.sizes = actor, actor.sizes
        self._act = GraphCapture(partial(_act, normalizer, actor), watch_each_call=False)
        self._sample = GraphCapture(partial(_sample, normalizer, actor), watch_each_call=False)
        self._outputs = GraphCapture(partial(_outputs, normalizer, actor), watch_each_call=False)

    def __call__(self, obs: Tensor) -> Tensor:
        """Return the actor's actions."""
        return self._act(obs)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return a Gaussian actor's samples and their log-probabilities."""
        return self._sample({"obs": obs, "noise": noise})

    def outputs(self, obs: Tensor) -> Tensor:
        """Return a categorical actor's logits."""
        return self._outputs(obs)

    def notice_changes(self) -> None:
        """Drop the captured graphs if other code, such as an update, has outdated them."""
        for captured in (self._act, self._sample, self._outputs):
            captured.forget_outdated_graphs()


def _act(normalizer: nn.Module, actor: Actor, obs: Tensor) -> Tensor:
    return actor(normalizer(obs))


def _outputs(normalizer: nn.Module, actor: Any, obs: Tensor) -> Tensor:
    return actor.outputs(normalizer(obs))


def _sample(normalizer: nn.Module, actor: Any, given: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    return actor.sample(normalizer(given["obs"]), given["noise"])
