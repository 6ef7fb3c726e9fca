"""Defines, saves and loads the object model: the networks of a simulated, self-moving object,
which score how well a robot moves the real one.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mpirl.algorithms.curiosity.novelty import Novelty
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError
from mpirl.nets.actor_critic import Actor, Critics
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.storage.file_format import FileFormat

OBJECT_MODEL_FILE = FileFormat("mpirl object model", version=1)
OBJECT_MODEL = "object_model.pt"


def locomotion_reward(
    actor: Callable[[Tensor], Tensor],
    critic: Callable[[Tensor, Tensor], Tensor],
    inverse: Callable[[Tensor, Tensor], Tensor],
    z: Tensor,
    next_z: Tensor,
) -> Tensor:
    """Return an auxiliary reward [B] in [-1, 0]: the advantage of the motion that a robot gave an
    object, over the motion that a trained, self-moving copy of the object would choose.

    With z the object's normalized observation and I an inverse model, it is clip(Q(z, I(z, z')) -
    Q(z, mu(z)), -1, 0) (Kilinc et al. 2019).
    """
    return (critic(z, inverse(z, next_z)) - critic(z, actor(z))).clamp(-1.0, 0.0)


class ObjectModel(nn.Module):
    """The policy, critic and inverse model of a simulated, self-moving object that has learned
    to reach goals. Together they score how well a robot moves that object.

    The inverse model says which of the object's actions would explain a motion.
    """

    def __init__(
        self,
        normalizer: Normalizer,
        actor: Actor,
        critic: Critics,
        inverse: MLP,
        novelty: Novelty | None = None,
    ) -> None:
        super().__init__()
        self.novelty = novelty  # of normalized views; only --rnd_gate needs it
        self.normalizer, self.actor, self.critic, self.inverse = normalizer, actor, critic, inverse

    def infer(self, z: Tensor, next_z: Tensor) -> Tensor:
        """Return the inverse model's estimate of the action between two normalized observations."""
        return self.inverse(torch.cat([z, next_z], dim=-1)).squeeze(0)

    @torch.no_grad()
    def reward(self, view: Tensor, next_view: Tensor) -> Tensor:
        """Return the auxiliary reward [B] for how well an object was moved towards its goal between
        two of its raw observations.
        """
        z, next_z = self.normalizer(view), self.normalizer(next_view)
        return locomotion_reward(self.actor, self.critic.first, self.infer, z, next_z)

    def snapshot(self) -> dict[str, Any]:
        """Return the architecture and the weights as plain data, for a file."""
        return {
            "observations": self.normalizer.layout.describe(),
            "inputs": self.normalizer.describe(),
            "sizes": self.actor.sizes,
            "novelty": self.novelty is not None,
            "weights": {name: value.cpu() for name, value in self.state_dict().items()},
        }

    @classmethod
    def from_snapshot(cls, content: dict[str, Any]) -> "ObjectModel":
        """Rebuild a model from what `snapshot` returned."""
        layout = ObservationLayout.from_description(content["observations"])
        inputs, *hidden, actions = content["sizes"]
        model = cls(
            Normalizer(layout, InputRules(**content["inputs"])),
            Actor(content["sizes"]),
            Critics([inputs + actions, *hidden], 1),
            MLP([2 * inputs, *hidden, actions]),
            Novelty([inputs, *hidden, hidden[-1]]) if content["novelty"] else None,
        )
        model.load_state_dict(content["weights"])
        return model


def save_object_models(path: Path, models: Sequence[ObjectModel]) -> None:
    """Write the pre-trained models of a task's manipulated objects to one file."""
    OBJECT_MODEL_FILE.write(path, {"models": [model.snapshot() for model in models]})


def load_object_models(path: Path) -> list[ObjectModel]:
    """Read the pre-trained models of manipulated objects from their file, or from a run folder."""
    file = path / OBJECT_MODEL if path.is_dir() else path
    content = OBJECT_MODEL_FILE.read(file)
    try:
        return [*map(ObjectModel.from_snapshot, content["models"])]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the parts of the object model {file} do not fit together") from error
