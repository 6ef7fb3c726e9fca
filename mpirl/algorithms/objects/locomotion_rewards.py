"""The robot's auxiliary rewards, which frozen object models give for moving the objects well."""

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
    """The reward shaper that adds one locomotion reward for each of the K object views."""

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
        """Return each view's locomotion reward, shape [K, B], from the robot's raw observations."""
        triples = zip(self.by_view, self.seen(obs), self.seen(next_obs), strict=True)
        auxiliary = torch.stack([model.reward(now, then) for model, now, then in triples])
        logger.logkv_mean("aux_reward", auxiliary.mean().item(), len(obs))
        return auxiliary

    def novelty(self, obs: Tensor) -> Tensor:
        """Return how unfamiliar each view is to its object model, shape [K, B]."""
        pairs = zip(self.by_view, self.seen(obs), strict=True)
        return torch.stack([m.novelty(m.normalizer(view)) for m, view in pairs if m.novelty])

    def write_files(self, folder: Path) -> None:
        save_object_models(folder / OBJECT_MODEL, self.by_view[: len(self.models)])

    def seen(self, obs: Tensor) -> list[Tensor]:
        """Return the K object views of the robot's raw observations."""
        views = self.views.of(obs.cpu().numpy(), self._layouts)
        return [torch.from_numpy(view).to(obs.device) for view in views]
