"""The settings of the exploration bonus, and the conditions under which each has an effect."""

from dataclasses import dataclass
from typing import Any, Literal

from mpirl.algorithms.curiosity.bonus import Curiosity
from mpirl.algorithms.curiosity.models import (
    BonusKind,
)
from mpirl.engine.job import Job
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import Stage
from mpirl.logger.formats import formats_for
from mpirl.settings import (
    BatchSize,
    Condition,
    Count,
    Positive,
    PositiveCount,
    Share,
    Width,
    setting,
)
from mpirl.settings.declaration import SettingsGroup

_CURIOUS = Condition("curiosity", lambda s: s.curiosity != "none")
_ICM = Condition("curiosity=icm", lambda s: s.curiosity == "icm")
_HAS_FEATURES = Condition(
    "curiosity_encoder=dense or conv",
    lambda s: (
        s.curiosity_encoder in ("dense", "conv")
        or (s.curiosity_encoder == "auto" and (s.curiosity == "icm" or bool(s.curiosity_model)))
    ),
)
# The encoder is all that the two models share, and Adam undoes a factor on a loss of one alone.
_LEARNS_FEATURES = Condition(
    "curiosity=icm and an encoder that learns",
    lambda s: (
        s.curiosity == "icm"
        and s.curiosity_encoder != "identity"
        and (s.curiosity_freeze == "none" or bool(s.curiosity_dataset))
    ),
)
_NOT_FROZEN = Condition("curiosity_freeze other than all", lambda s: s.curiosity_freeze != "all")
_UPDATED = Condition("curiosity_updates above 0", lambda s: s.curiosity_updates > 0)
_LEARNS = Condition(
    "a curiosity model that learns",
    lambda s: bool(s.curiosity_dataset) or (_NOT_FROZEN.holds(s) and _UPDATED.holds(s)),
)
# A loaded or pre-trained encoder has input statistics to freeze, even where it has no weights.
_CAN_FREEZE = Condition(
    "an encoder that is learned, loaded or pre-trained",
    lambda s: (
        (s.curiosity == "icm" and s.curiosity_encoder != "identity")
        or bool(s.curiosity_model or s.curiosity_dataset)
    ),
)
_BONUS_COUNTS = Condition("external_weight below 1", lambda s: s.external_weight < 1)
_TENSORBOARD = Condition(
    "track=tensorboard", lambda s: "tensorboard" in (*s.track, *formats_for(0, None))
)


def _option(default: Any, help: str, *only_with: Condition, **options: Any) -> Any:
    """Declare a setting that applies only if a curiosity bonus is on, and `only_with` holds too."""
    return setting(default, help, only_with=(_CURIOUS, *only_with), **options)


@dataclass(frozen=True, kw_only=True)
class CuriositySettings(SettingsGroup):
    """Settings of an exploration bonus. An on-policy algorithm lists this among its bases."""

    curiosity: Literal["none", "icm", "rnd"] = setting(
        "none",
        "The exploration bonus: icm is the error of a learned forward model, and rnd that of "
        "random network distillation.",
    )
    external_weight: Share = _option(
        0.01,
        "Weight w of the environment's reward r beside the curiosity bonus: the policy learns "
        "from w r + (1 - w) bonus.",
    )
    curiosity_bonus: BonusKind = setting(
        "squared",
        "How ICM measures its forward model's error: as the squared distance, as the cosine "
        "distance, or relative to the squared change of the features.",
        only_with=_ICM,
    )
    curiosity_top_share: Share = _option(
        0.0,
        "Fraction of each episode's curiosity bonuses, the highest, that is kept. The others "
        "become 0. A fraction of 0 keeps all.",
        _BONUS_COUNTS,
    )
    curiosity_encoder: Literal["auto", "identity", "dense", "conv"] = _option(
        "auto",
        "The network that turns an observation into the curiosity model's features. auto matches "
        "the saved model if one is loaded. Otherwise it is identity for rnd, and for icm it is "
        "conv on images and dense on other observations.",
    )
    curiosity_standardize_pixels: bool = _option(
        True,
        "Standardize each pixel by its own running statistics for the curiosity model's "
        "convolutions, so that a change where none was seen stands out. A loaded model keeps its "
        "own way.",
        Condition(
            "curiosity_encoder=auto or conv", lambda s: s.curiosity_encoder in ("auto", "conv")
        ),
    )
    curiosity_features: Width = _option(
        10, "Number of features that the curiosity model's encoder gives.", _HAS_FEATURES
    )
    curiosity_hidden: Width = _option(
        64, "Width of the two hidden layers of ICM's forward model, or of RND's networks."
    )
    curiosity_encoder_hidden: Width | None = _option(
        None,
        "Width of the hidden layers of the curiosity model's encoder. Unless given: "
        "curiosity_hidden.",
        _HAS_FEATURES,
    )
    curiosity_inverse_hidden: Width | None = setting(
        None,
        "Width of the hidden layers of ICM's inverse model. Unless given: curiosity_hidden.",
        only_with=_ICM,
    )
    curiosity_forward_weight: Share = setting(
        0.8,
        "Weight of the forward model in ICM's loss, above 0. The inverse model has 1 minus this.",
        only_with=_LEARNS_FEATURES,
    )
    curiosity_lr: Positive = _option(1e-3, "The learning rate of the curiosity model.", _LEARNS)
    curiosity_updates: Count = _option(
        100, "Updates of the curiosity model after each rollout.", _NOT_FROZEN
    )
    curiosity_batch_size: BatchSize = _option(
        128,
        "Transitions in each update of the curiosity model.",
        _LEARNS,
        total="total_curiosity_batch_size",
    )
    curiosity_buffer_size: PositiveCount = _option(
        1_000_000,
        "Capacity of the buffer of visited transitions that the curiosity model learns from.",
        total="total_curiosity_buffer_size",
    )
    curiosity_model: str | None = _option(
        None,
        "A curiosity_model.pt, or its run folder, whose weights the curiosity model starts from.",
        path=True,
    )
    curiosity_load: Literal["all", "encoder"] = _option(
        "all",
        "Which part of a saved curiosity model to load: all of it, or only its feature encoder.",
        Condition("curiosity_model", lambda s: bool(s.curiosity_model)),
    )
    curiosity_freeze: Literal["none", "encoder", "all"] = _option(
        "none",
        "Which part of the curiosity model does not learn from the policy's rollouts.",
        _CAN_FREEZE,
    )
    curiosity_dataset: str | None = _option(
        None,
        "An episode file on which the curiosity model is pre-trained, before the policy learns.",
        path=True,
    )
    curiosity_pretrain_updates: PositiveCount = _option(
        2000,
        "Gradient updates that pre-train the curiosity model on the episodes in curiosity_dataset.",
        Condition("curiosity_dataset", lambda s: bool(s.curiosity_dataset)),
    )
    curiosity_histograms: bool = _option(
        False,
        "Send histograms of the curiosity model's weights to TensorBoard at each epoch.",
        _TENSORBOARD,
        may_change_on_resume=True,
    )

    def curiosity_parts(self, job: Job) -> tuple[list[Stage], list[RewardShaper]]:
        """Return the stage that pre-trains the curiosity model, and the shaper that adds its bonus.

        Each comes in a list, which is empty if the settings do not ask for it.
        """
        if self.curiosity == "none":
            return [], []
        curiosity = Curiosity(job.for_stage("curiosity", job.settings, job.env), self)
        pretraining = [curiosity.pretraining()] if self.curiosity_dataset else []
        return pretraining, [curiosity]
