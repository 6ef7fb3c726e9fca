"""Adds a curiosity bonus to the rewards of rollouts, and trains the model that gives it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mpirl import logger
from mpirl.algorithms.curiosity.models import (
    CURIOSITY_MODEL,
    ICM,
    RND,
    CuriosityEncoder,
    CuriosityForm,
    CuriosityModel,
    EncoderKind,
    has_input_statistics,
    keep_highest,
    stored_encoding,
)
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.inputs import make_normalizer
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit, choice_options
from mpirl.engine.rewards import RawSteps, RewardShaper
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import FittingStage
from mpirl.engine.supervised_data import SupervisedDataset
from mpirl.envs.images import sole_uint8_image
from mpirl.errors import UsageError
from mpirl.memory import reserve
from mpirl.mpi.progress import heartbeat
from mpirl.mpi.world import World
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.optim import MpiOptimizer
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.frames import FrameBuffer
from mpirl.replay.samplers import UniformSampler
from mpirl.rollout.seeding import SeedDomain, seeded_rng

if TYPE_CHECKING:
    from mpirl.algorithms.curiosity.settings import CuriositySettings

HELD_OUT_FRACTION = 0.1  # of the episodes in curiosity_dataset
_INPUTS = "obs", "action", "next_obs"


class Curiosity(RewardShaper):
    """The reward shaper that adds an exploration bonus, and trains the model behind it.

    It has a random seed of its own, so the policy draws the same numbers as without it.
    """

    saved = ("model", "optimizer", "_is_informed")
    loaded_by = ("curiosity_model",)

    def __init__(self, job: Job, settings: "CuriositySettings") -> None:
        self._job, self._settings = job, settings
        self._kit = Kit(job)
        self.model = model = self._make_model().to(job.device)
        if settings.curiosity_forward_weight == 0 and not job.has_checkpoint:
            raise UsageError(
                "curiosity_forward_weight must be above 0: the bonus is the forward model's "
                "error, and that model would never learn"
            )
        loads_encoder_alone = settings.curiosity_load == "encoder"
        if settings.curiosity_model and not job.has_checkpoint:
            model.load(Path(settings.curiosity_model), encoder_alone=loads_encoder_alone)

        # Until the model has learned something, its errors mean nothing, and there is no bonus.
        loads_all = bool(settings.curiosity_model) and not loads_encoder_alone
        self._is_informed = loads_all or bool(settings.curiosity_dataset)
        trained = self._unfrozen_parameters()
        self.optimizer = self._kit.optimizer(trained, settings.curiosity_lr) if trained else None
        if not (self._is_informed or (trained and settings.curiosity_updates)):
            raise UsageError(
                "curiosity that cannot learn needs a whole curiosity_model, or a curiosity_dataset"
            )

        widths = UniformSampler().widths(job.env.layout.size, job.env.actions.size)
        make_buffer: Any = ReplayBuffer
        row_bytes = ReplayBuffer.row_bytes(widths)
        if model.form.encoder == "conv":
            images = [(0, widths["obs"])]
            make_buffer = partial(FrameBuffer, images=images, depth=1)
            row_bytes = FrameBuffer.row_bytes(widths, images)
        capacity = settings.curiosity_buffer_size
        size = capacity * row_bytes
        reserve(size, "the buffers", "lower --curiosity_buffer_size", workers=job.settings.workers)
        reserve_batches(job, settings.curiosity_batch_size, model, "--curiosity_batch_size")
        self._buffers = {index: make_buffer(capacity, widths) for index in job.hosted}
        self._rngs = {
            index: seeded_rng(job.settings.seed, SeedDomain.WORKER, index) for index in job.hosted
        }

    def worker_state(self, index: int) -> dict[str, Any]:
        return {"buffer": self._buffers[index], "curiosity_rng": self._rngs[index]}

    def pretraining(self) -> Stage:
        """Make the stage that pre-trains the whole curiosity model on an offline dataset."""
        job, settings = self._job, self._settings
        dataset = SupervisedDataset(
            job, settings.curiosity_dataset, HELD_OUT_FRACTION, needs_rewards=False
        )
        if not settings.curiosity_model:
            seen = dataset.spread_over(dataset.training_steps)["obs"]
            self.model.encoder.normalizer.add(seen.cpu().numpy(), World(None))
        return FittingStage(
            job,
            self.model,
            self._kit.optimizer(self.model.parameters(), settings.curiosity_lr),
            CuriosityObjective(self.model, dataset, settings.curiosity_batch_size),
            settings.curiosity_pretrain_updates,
            dataset,
        )

    def shape(self, steps: RawSteps) -> Tensor:
        """Mix the exploration bonus into the rewards, once the curiosity model has had training."""
        if not self._is_informed:
            return steps.reward
        assert steps.ends_episode is not None, "the bonus is ranked within the episodes of rollouts"
        workers = len(steps.ends_episode)
        rollouts = zip(
            steps.obs.chunk(workers),
            steps.action.clamp(-1, 1).chunk(workers),
            steps.next_obs.chunk(workers),
            steps.ends_episode.cpu().numpy(),
            strict=True,
        )
        bonus = np.concatenate([self._bonus(*rollout) for rollout in rollouts])
        reward = mixed(steps.reward.cpu().numpy(), bonus, self._settings.external_weight)
        return self._job.tensor(reward)

    def observe(self, new_steps: Sequence[Rows]) -> None:
        """Train the curiosity model on earlier steps, and then store the new ones. Collective."""
        settings, buffers = self._settings, self._buffers.values()
        has_steps = all(len(buffer) > 0 for buffer in buffers)
        if has_steps and self.optimizer and settings.curiosity_updates:
            self._learn(self.optimizer)
        for buffer, steps in zip(buffers, new_steps, strict=True):
            taken = steps | {"action": steps["action"].clip(-1, 1)}
            columns = {name: taken[name].reshape(len(steps["last"]), -1) for name in buffer.widths}
            buffer.extend(columns, steps["last"])
        # A frozen encoder keeps the input statistics that it was loaded or pre-trained with.
        has_statistics = settings.curiosity_model or settings.curiosity_dataset
        if settings.curiosity_freeze == "none" or not has_statistics:
            obs = np.concatenate([steps["obs"] for steps in new_steps])
            self.model.encoder.normalizer.add(obs, self._job.world)

    def write_files(self, folder: Path) -> None:
        self.model.save(folder / CURIOSITY_MODEL)
        if self._settings.curiosity_histograms:
            named = self.model.named_parameters()
            weights = {f"curiosity/{name}": part.detach().cpu().numpy() for name, part in named}
            logger.get_current().histograms = weights

    def _unfrozen_parameters(self) -> list[Tensor]:
        """Return the curiosity model's parameters that are not frozen, and so train on rollouts."""
        freeze = self._settings.curiosity_freeze
        if freeze == "all":
            return []
        frozen = set(self.model.encoder.parameters()) if freeze == "encoder" else set()
        return [parameter for parameter in self.model.parameters() if parameter not in frozen]

    @torch.no_grad()
    def _bonus(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, ends_episode: np.ndarray
    ) -> np.ndarray:
        """Return the exploration bonus of each step in one worker's rollout."""
        bonus = self.model.bonus(obs, action, next_obs).cpu().numpy()
        logger.logkv_mean("curiosity/bonus", float(bonus.mean()))
        variance = self.model.encoder(obs).var(dim=0, correction=0).mean()
        logger.logkv_mean("curiosity/feature_variance", variance.item())
        return keep_highest(bonus, ends_episode, self._settings.curiosity_top_share)

    def _learn(self, optimizer: MpiOptimizer) -> None:
        """Train the curiosity model on batches of visited transitions. Collective."""
        job, sampler = self._job, UniformSampler()
        size = self._settings.curiosity_batch_size
        for _ in range(self._settings.curiosity_updates):
            drawn = [sampler.sample(self._buffers[i], size, self._rngs[i]) for i in job.hosted]
            losses = self.model.losses(*job.columns(drawn, *_INPUTS))
            optimizer.minimize(losses["loss"])
            for name, loss in losses.items():
                logger.logkv_mean(f"curiosity/{name}", loss.item(), len(drawn))
            heartbeat()
        self._is_informed = True

    def _encoder_kind(self) -> EncoderKind:
        """Return which feature encoder the curiosity model uses, with the choice `auto`
        resolved.
        """
        job, settings = self._job, self._settings
        if settings.curiosity_encoder != "auto":
            return settings.curiosity_encoder
        if settings.curiosity_model:
            return stored_encoding(job.own_copy(CURIOSITY_MODEL, Path(settings.curiosity_model)))
        if settings.curiosity == "rnd":
            return "identity"
        return "conv" if sole_uint8_image(job.env.layout) else "dense"

    def _pixel_normalizer(self) -> Normalizer:
        """Make a normalizer with statistics for each pixel, where the policy's has them by colour.

        Otherwise a small object in a new place hardly changes the features, and earns no bonus.
        """
        job, settings = self._job, self._settings
        rules = InputRules.of(job.settings)
        standardize = rules.normalize_observations and settings.curiosity_standardize_pixels
        if settings.curiosity_model:
            own = job.own_copy(CURIOSITY_MODEL, Path(settings.curiosity_model))
            standardize = has_input_statistics(own)
        return Normalizer(job.env.layout, replace(rules, normalize_observations=standardize))

    def _make_model(self) -> CuriosityModel:
        job, settings, rng = self._job, self._settings, self._kit.rng
        encoding = self._encoder_kind()
        is_conv = encoding == "conv"
        if is_conv and sole_uint8_image(job.env.layout) is None:
            raise UsageError("curiosity_encoder=conv needs observations that are one uint8 image")
        form = CuriosityForm(
            encoding,
            job.env.layout.leaves[0].shape if is_conv else None,
            settings.curiosity_features,
            [settings.curiosity_hidden] * 2,
            job.env.actions.size,
            job.is_discrete,
            choice_options(job).get("counts", ()),
            [settings.curiosity_encoder_hidden or settings.curiosity_hidden] * 2,
            [settings.curiosity_inverse_hidden or settings.curiosity_hidden] * 2,
        )
        encoder = CuriosityEncoder(
            self._pixel_normalizer() if is_conv else make_normalizer(job), form, rng
        )
        if settings.curiosity == "rnd":
            return RND(encoder, form, rng)
        return ICM(encoder, form, rng, settings.curiosity_bonus, settings.curiosity_forward_weight)


def mixed(reward: np.ndarray, bonus: np.ndarray, external_weight: float) -> np.ndarray:
    """Return the weighted mean of the environment's reward and the exploration bonus."""
    return external_weight * reward + (1 - external_weight) * bonus


class CuriosityObjective:
    """The loss of a curiosity model on a dataset, for pre-training."""

    def __init__(self, model: CuriosityModel, dataset: SupervisedDataset, batch_size: int) -> None:
        self._model, self._dataset, self._batch_size = model, dataset, batch_size

    def loss(self) -> Tensor:
        rows = self._dataset.batch(self._batch_size)
        return self._model.losses(*(rows[name] for name in _INPUTS))["loss"]

    def test(self) -> dict[str, Tensor]:
        rows = self._dataset.spread_over(self._dataset.held_out_steps)
        return self._model.losses(*(rows[name] for name in _INPUTS))
