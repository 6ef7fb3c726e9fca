"""The robot's auxiliary rewards: one for each object view, from frozen object models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from mpirl import logger
from mpirl.algorithms.objects.object_model import OBJECT_MODEL, ObjectModel, save_object_models
from mpirl.engine.rewards import RawSteps, RewardShaper
from mpirl.envs.objects.views import ObjectViews

Form = Literal["critics", "summed", "masked"]


def combined(reward: Tensor, auxiliary: Tensor, form: Form) -> Tensor:
    """From [B] and [K, B]: a row for each critic, or else one reward [B]."""
    if form == "critics":
        return torch.cat([reward[None], auxiliary])
    return reward + auxiliary.sum(dim=0) * (reward.abs() if form == "masked" else 1.0)


class LocomotionRewards(RewardShaper):
    saved = ("models",)
    loaded_by = ("object_model",)

    def __init__(self, views: ObjectViews, models: Sequence[ObjectModel], form: Form) -> None:
        self.views, self.models, self.form = views, nn.ModuleList(models), form
        self.by_view = list(models) * (views.count // len(models))
        self._layouts = [model.normalizer.layout for model in self.by_view]

    def shape(self, steps: RawSteps) -> Tensor:
        return combined(steps.reward, self.auxiliary(steps.obs, steps.next_obs), self.form)

    def auxiliary(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        """Shape [K, B], as is `novelty`."""
        triples = zip(self.by_view, self.seen(obs), self.seen(next_obs), strict=True)
        auxiliary = torch.stack([model.reward(now, then) for model, now, then in triples])
        logger.logkv_mean("aux_reward", auxiliary.mean().item(), len(obs))
        return auxiliary

    def novelty(self, obs: Tensor) -> Tensor:
        pairs = zip(self.by_view, self.seen(obs), strict=True)
        return torch.stack([m.novelty(m.normalizer(view)) for m, view in pairs if m.novelty])

    def write_files(self, folder: Path) -> None:
        save_object_models(folder / OBJECT_MODEL, self.by_view[: len(self.models)])

    def seen(self, obs: Tensor) -> list[Tensor]:
        views = self.views.of(obs.cpu().numpy(), self._layouts)
        return [torch.from_numpy(view).to(obs.device) for view in views]
