"""Computes a robot's auxiliary rewards for moving objects well, as judged by the frozen networks of
simulated, self-moving copies of those objects.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from mpirl import logger
from mpirl.algorithms.objects.object_model import OBJECT_MODEL, ObjectModel, save_object_models
from mpirl.engine.rewards import RawSteps, RewardShaper
from mpirl.envs.objects.views import ObjectViews

AuxiliaryForm = Literal["critics", "summed", "masked"]


def combined(reward: Tensor, auxiliary: Tensor, form: AuxiliaryForm) -> Tensor:
    """Join the task's reward [B] with K auxiliary rewards [K, B].

    The result is [1 + K, B] if each is to have its own critic, and otherwise [B].
    """
    if form == "critics":
        return torch.cat([reward[None], auxiliary])
    if form == "masked":  # a step that is at the goal has r = 0, and so gets no auxiliary reward
        return reward + auxiliary.sum(dim=0) * reward.abs()
    return reward + auxiliary.sum(dim=0)


class LocomotionRewards(RewardShaper):
    """The reward shaper that adds K auxiliary rewards, which score how well a robot moves objects.

    There is one for each object view, which is what an object would observe without the robot.
    """

    saved = ("models",)
    loaded_by = ("object_model",)

    def __init__(
        self, views: ObjectViews, models: Sequence[ObjectModel], form: AuxiliaryForm
    ) -> None:
        self.views, self.models, self.form = views, nn.ModuleList(models), form
        # The model of each view. Objects of one kind share a model.
        self.by_view = list(models) * (views.count // len(models))
        self._layouts = [model.normalizer.layout for model in self.by_view]

    def shape(self, steps: RawSteps) -> Tensor:
        return combined(steps.reward, self.auxiliary(steps.obs, steps.next_obs), self.form)

    def auxiliary(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        """Return the K auxiliary rewards [K, B] for how well the robot moved the objects between
        two raw observations.
        """
        triples = zip(self.by_view, self.seen(obs), self.seen(next_obs), strict=True)
        auxiliary = torch.stack([model.reward(now, then) for model, now, then in triples])
        logger.logkv_mean("aux_reward", auxiliary.mean().item(), len(obs))
        return auxiliary

    def novelty(self, obs: Tensor) -> Tensor:
        """Return how unfamiliar each object's state is to its pre-trained model, shape [K, B]."""
        pairs = zip(self.by_view, self.seen(obs), strict=True)
        return torch.stack([m.novelty(m.normalizer(view)) for m, view in pairs if m.novelty])

    def write_files(self, folder: Path) -> None:
        save_object_models(folder / OBJECT_MODEL, self.by_view[: len(self.models)])

    def seen(self, obs: Tensor) -> list[Tensor]:
        """Convert the robot's raw observations into the K observations of the objects it moves."""
        views = self.views.of(obs.cpu().numpy(), self._layouts)
        return [torch.from_numpy(view).to(obs.device) for view in views]
