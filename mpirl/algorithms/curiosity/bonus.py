"""Curiosity as an extra reward of rollouts: its settings, its pools and its training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mpirl import logger
from mpirl.algorithms.curiosity.models import (
    CURIOSITY_MODEL,
    ICM,
    RND,
    Bonus,
    CuriosityForm,
    CuriosityModel,
    Encoder,
    Encoding,
    stored_encoding,
    top_share,
)
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit, make_normalizer
from mpirl.engine.rewards import RawSteps, RewardShaper
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import FittingStage
from mpirl.engine.supervised_data import SupervisedDataset
from mpirl.envs.images import image_shape
from mpirl.errors import UsageError
from mpirl.logger.formats import formats_for
from mpirl.memory import reserve
from mpirl.mpi.progress import heartbeat
from mpirl.mpi.world import World
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.frames import FrameBuffer
from mpirl.replay.samplers import UniformSampler
from mpirl.rollout.seeding import SeedDomain, seeded_rng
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

HELD_OUT_SHARE = 0.1
_INPUTS = "obs", "action", "next_obs"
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
_PAID = Condition("external_weight below 1", lambda s: s.external_weight < 1)
_TENSORBOARD = Condition(
    "tensorboard in OPENAI_LOG_FORMAT", lambda _: "tensorboard" in formats_for(0, None)
)


def _option(default: Any, help: str, *only_with: Condition, **options: Any) -> Any:
    """Declare a setting that needs curiosity, and any further conditions."""
    return setting(default, help, only_with=(_CURIOUS, *only_with), **options)


@dataclass(frozen=True, kw_only=True)
class CuriositySettings(SettingsGroup):
    """Settings of an exploration bonus."""

    curiosity: Literal["none", "icm", "rnd"] = setting(
        "none", "The bonus: a forward model's error, or random network distillation."
    )
    external_weight: Share = _option(0.01, "The reward is w r + (1 - w) bonus; this is w.")
    curiosity_bonus: Bonus = setting("squared", "How the error is measured.", only_with=_ICM)
    curiosity_top_share: Share = _option(
        0.0, "Keep the highest of an episode's bonuses; 0 all.", _PAID
    )
    curiosity_encoder: Literal["auto", "identity", "dense", "conv"] = _option(
        "auto",
        "What makes features of an observation. auto: that of curiosity_model; or else, for icm, "
        "conv on images and dense on the rest, and for rnd, identity.",
    )
    curiosity_features: Width = _option(10, "The number of the encoder's features.", _HAS_FEATURES)
    curiosity_hidden: Width = _option(64, "Width of its networks' two hidden layers.")
    curiosity_forward_weight: Share = setting(
        0.8,
        "The forward model's share of ICM's loss, above 0. The inverse model gets the rest.",
        only_with=_LEARNS_FEATURES,
    )
    curiosity_lr: Positive = _option(1e-3, "Its learning rate.", _LEARNS)
    curiosity_updates: Count = _option(100, "Its updates after each rollout.", _NOT_FROZEN)
    curiosity_batch_size: BatchSize = _option(
        128, "Samples in each.", _LEARNS, total="total_curiosity_batch_size"
    )
    curiosity_buffer_size: PositiveCount = _option(
        1_000_000, "Visited transitions kept.", total="total_curiosity_buffer_size"
    )
    curiosity_model: str | None = _option(
        None, "A curiosity_model.pt, or its run folder, to start from.", path=True
    )
    curiosity_load: Literal["all", "encoder"] = _option(
        "all",
        "What to take of it.",
        Condition("curiosity_model", lambda s: bool(s.curiosity_model)),
    )
    curiosity_freeze: Literal["none", "encoder", "all"] = _option(
        "none", "What rollouts leave as it is.", _CAN_FREEZE
    )
    curiosity_dataset: str | None = _option(None, "An episode file to pre-train on.", path=True)
    curiosity_pretrain_updates: PositiveCount = _option(
        2000, "Updates on it.", Condition("curiosity_dataset", lambda s: bool(s.curiosity_dataset))
    )
    curiosity_histograms: bool = _option(
        False,
        "Send its weights to the tensorboard log format at each epoch.",
        _TENSORBOARD,
        may_change_on_resume=True,
    )

    def curiosity_parts(self, job: Job) -> tuple[list[Stage], list[RewardShaper]]:
        """The stage that pre-trains, if any, and what adds the bonus."""
        if self.curiosity == "none":
            return [], []
        own_job = job.for_stage("curiosity", job.settings, job.env)
        curiosity = Curiosity(own_job, self, resumes=job.settings.resume)
        return ([curiosity.pretraining()] if self.curiosity_dataset else []), [curiosity]


class Curiosity(RewardShaper):
    """Its job has random streams of its own, so the policy's draws are those without it."""

    saved = ("model", "optimizer", "_is_informed")
    loaded_by = ("curiosity_model",)

    def __init__(self, job: Job, settings: CuriositySettings, *, resumes: bool) -> None:
        self._job, self._settings = job, settings
        self._kit = Kit(job)
        self.model = model = self._make_model().to(job.device)
        has_own = resumes and any(Path(str(job.settings.log_path)).glob("checkpoints/[0-9]*"))
        if settings.curiosity_forward_weight == 0 and not has_own:
            raise UsageError(
                "curiosity_forward_weight must be above 0: the bonus is the forward model's "
                "error, and that model would never learn"
            )
        if settings.curiosity_model and not has_own:
            alone = settings.curiosity_load == "encoder"
            model.load(Path(settings.curiosity_model), encoder_alone=alone)
        self._is_informed = bool(settings.curiosity_dataset) or (
            bool(settings.curiosity_model) and settings.curiosity_load == "all"
        )
        frozen = {"none": (), "encoder": model.encoder.parameters(), "all": model.parameters()}
        still = {*map(id, frozen[settings.curiosity_freeze])}
        learning = [part for part in model.parameters() if id(part) not in still]
        self.optimizer = self._kit.optimizer(learning, settings.curiosity_lr) if learning else None

        if not (self._is_informed or (learning and settings.curiosity_updates)):
            raise UsageError(
                "curiosity that cannot learn needs a whole curiosity_model, or a curiosity_dataset"
            )

        widths = UniformSampler().widths(job.env.layout.size, job.env.actions.size)
        kind = FrameBuffer if model.form.encoder == "conv" else ReplayBuffer
        size = settings.curiosity_buffer_size
        advice = "lower --curiosity_buffer_size"
        reserve(size * kind.row_bytes(widths), "the buffers", advice, workers=job.settings.workers)
        reserve_batches(job, settings.curiosity_batch_size, model, "--curiosity_batch_size")
        self._pools = {index: kind(size, widths) for index in job.hosted}
        self._rngs = {
            index: seeded_rng(job.settings.seed, SeedDomain.WORKER, index) for index in job.hosted
        }

    def worker_state(self, index: int) -> dict[str, Any]:
        return {"buffer": self._pools[index], "curiosity_rng": self._rngs[index]}

    def pretraining(self) -> Stage:
        job, settings = self._job, self._settings
        examples = SupervisedDataset(job, settings.curiosity_dataset, HELD_OUT_SHARE, rewards=False)
        if not settings.curiosity_model:
            seen = examples.spread_over(examples.training_steps)["obs"]
            self.model.encoder.normalizer.add(seen.cpu().numpy(), World(None))
        return FittingStage(
            job,
            self.model,
            self._kit.optimizer(self.model.parameters(), settings.curiosity_lr),
            _Pretraining(self.model, examples, settings.curiosity_batch_size),
            settings.curiosity_pretrain_updates,
            examples,
        )

    def shape(self, steps: RawSteps) -> Tensor:
        """Mix the bonus into the rewards, once the model has learned anything."""
        if not self._is_informed:
            return steps.reward
        assert steps.ends_episode is not None, "the bonus is ranked within the episodes of rollouts"
        columns = steps.obs, steps.action.clamp(-1, 1), steps.next_obs
        by_worker = zip(*(column.chunk(len(steps.ends_episode)) for column in columns), strict=True)
        pairs = zip(by_worker, steps.ends_episode.cpu().numpy(), strict=True)
        bonus = np.concatenate([self._bonus(inputs, last) for inputs, last in pairs])
        reward = mixed(steps.reward.cpu().numpy(), bonus, self._settings.external_weight)
        return self._job.tensor(reward)

    def observe(self, new_steps: Sequence[Rows]) -> None:
        """Learn from the steps of earlier cycles, and then keep these. Collective."""
        settings, pools = self._settings, self._pools.values()
        taken = [steps | {"action": steps["action"].clip(-1, 1)} for steps in new_steps]
        if all(pools) and self.optimizer and settings.curiosity_updates:
            self._learn()
        for pool, steps in zip(pools, taken, strict=True):
            columns = {name: steps[name].reshape(len(steps["last"]), -1) for name in pool.widths}
            pool.extend(columns, steps["last"])
        if settings.curiosity_freeze == "none" or not (
            settings.curiosity_model or settings.curiosity_dataset
        ):
            seen = np.concatenate([steps["obs"] for steps in new_steps])
            self.model.encoder.normalizer.add(seen, self._job.world)

    def write_files(self, folder: Path) -> None:
        self.model.save(folder / CURIOSITY_MODEL)
        if self._settings.curiosity_histograms:
            named = self.model.named_parameters()
            weights = {f"curiosity/{name}": part.detach().cpu().numpy() for name, part in named}
            logger.get_current().histograms = weights

    @torch.no_grad()
    def _bonus(self, inputs: Sequence[Tensor], last: np.ndarray) -> np.ndarray:
        bonus = self.model.bonus(*inputs).cpu().numpy()
        logger.logkv_mean("curiosity/bonus", float(bonus.mean()))
        variance = self.model.encoder(inputs[0]).var(dim=0, correction=0).mean()
        logger.logkv_mean("curiosity/feature_variance", variance.item())
        return top_share(bonus, last, self._settings.curiosity_top_share)

    def _learn(self) -> None:
        """Collective."""
        assert self.optimizer is not None
        job, size, sampler = self._job, self._settings.curiosity_batch_size, UniformSampler()
        for _ in range(self._settings.curiosity_updates):
            drawn = [sampler.sample(self._pools[i], size, self._rngs[i]) for i in job.hosted]
            losses = self.model.losses(*job.columns(drawn, *_INPUTS))
            self.optimizer.minimize(losses["loss"])
            for name, loss in losses.items():
                logger.logkv_mean(f"curiosity/{name}", loss.item(), len(drawn))
            heartbeat()
        self._is_informed = True

    def _encoding(self) -> Encoding:
        """The kind of encoder, with `auto` resolved."""
        job, settings = self._job, self._settings
        if settings.curiosity_encoder != "auto":
            return settings.curiosity_encoder
        if settings.curiosity_model:
            return stored_encoding(job.own_copy(CURIOSITY_MODEL, Path(settings.curiosity_model)))
        if settings.curiosity == "rnd":
            return "identity"
        return "conv" if image_shape(job.env.layout) else "dense"

    def _make_model(self) -> CuriosityModel:
        job, settings, rng = self._job, self._settings, self._kit.rng
        encoding = self._encoding()
        is_conv = encoding == "conv"
        image = image_shape(job.env.layout) if is_conv else None
        if is_conv and image is None:
            raise UsageError("curiosity_encoder=conv needs observations that are one uint8 image")
        form = CuriosityForm(
            encoding,
            image,
            settings.curiosity_features,
            [settings.curiosity_hidden] * 2,
            job.env.actions.size,
            job.is_discrete,
        )
        encoder = Encoder(make_normalizer(job, standardize=not is_conv), form, rng)
        if settings.curiosity == "rnd":
            return RND(encoder, form, rng)
        return ICM(encoder, form, rng, settings.curiosity_bonus, settings.curiosity_forward_weight)


def mixed(reward: np.ndarray, bonus: np.ndarray, external_weight: float) -> np.ndarray:
    return external_weight * reward + (1 - external_weight) * bonus


class _Pretraining:
    def __init__(self, model: CuriosityModel, examples: SupervisedDataset, batch_size: int) -> None:
        self._model, self._examples, self._batch_size = model, examples, batch_size

    def loss(self) -> Tensor:
        rows = self._examples.batch(self._batch_size)
        return self._model.losses(*(rows[name] for name in _INPUTS))["loss"]

    def test(self) -> dict[str, Tensor]:
        rows = self._examples.spread_over(self._examples.held_out_steps)
        return self._model.losses(*(rows[name] for name in _INPUTS))
