"""The stages that make an object model: the object learns to move itself, then the inverse model
learns which action explains a motion.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.ddpg import HER, DDPGLearner
from mpirl.algorithms.fitting import FittingStage
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Kit
from mpirl.algorithms.off_policy import OffPolicyStage
from mpirl.algorithms.stage import Stage
from mpirl.envs.making import EnvSource, env_name, make_env
from mpirl.envs.objects.views import ObjectViews
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.replay.buffer import Rows
from mpirl.rewards.locomotion import Form, LocomotionRewards
from mpirl.rewards.object_model import OBJECT_MODEL, ObjectModel, load_object_models
from mpirl.rollout.streams import Purpose, stream
from mpirl.settings import (
    Condition,
    Layers,
    NonNegative,
    PositiveCount,
    Settings,
    Share,
    TwoOrMore,
    Width,
    setting,
)

EPOCHS = 4  # of each of these stages
HELD_OUT_SHARE, HELD_OUT_ROWS = 0.1, 4096  # the newest of each buffer; and how many a test draws
_LEARNED = Condition("no object_model", lambda settings: settings.object_model is None)


@dataclass(frozen=True, kw_only=True)
class ObjectSettings(Settings):
    """Settings of the object model, which has a recipe of its own: `her`, with these changes."""

    object_model: str | None = setting(
        None, "An object_model.pt, or its run folder, which replaces the first stages.", path=True
    )
    object_timesteps: TwoOrMore = setting(
        20_000,
        "Steps in which the object moves itself.",
        total="total_object_timesteps",
        only_with=_LEARNED,
    )
    object_batch_size: PositiveCount = setting(
        256,
        "Samples in each update of the object model.",
        total="total_object_batch_size",
        only_with=_LEARNED,
    )
    inverse_updates: PositiveCount = setting(
        4000, "Updates of the inverse model.", only_with=_LEARNED
    )
    object_hidden: Width = setting(64, "Width of the object model's layers.", only_with=_LEARNED)
    object_layers: Layers = setting(3, "Number of its hidden layers.", only_with=_LEARNED)
    object_gamma: Share = setting(0.98, "The object's discount per step.", only_with=_LEARNED)
    object_noise_eps: NonNegative = setting(0.05, "The object's noise_eps.", only_with=_LEARNED)
    object_random_eps: Share = setting(0.2, "The object's random_eps.", only_with=_LEARNED)

    def of_object(self, task: EnvSource) -> HER:
        workers, steps = self.workers, self.object_timesteps
        return HER(
            env=task,
            workers=workers,
            num_timesteps=steps,
            buffer_size=steps,
            start_steps=steps // 20,
            epoch_steps=-(-steps // EPOCHS),
            cycle_steps=-(-HER.cycle_steps // workers),
            updates_per_step=HER.updates_per_step * workers,
            n_test_rollouts=self.n_test_rollouts,
            max_test_steps=self.max_test_steps,
            batch_size=self.object_batch_size,
            hidden=self.object_hidden,
            layers=self.object_layers,
            gamma=self.object_gamma,
            noise_eps=self.object_noise_eps,
            random_eps=self.object_random_eps,
        )


class InverseLesson:
    """I(z, z') is to equal the stored action, on hindsight batches of the object's buffers."""

    def __init__(self, model: ObjectModel, source: OffPolicyStage) -> None:
        self._model, self._source = model, source

    def loss(self) -> Tensor:
        streams, size = self._source.streams, self._source.settings.batch_size
        return self._error(streams, size, held_out=False)

    def test(self) -> dict[str, Tensor]:
        job = self._source.job
        streams = [stream(job.settings.seed, Purpose.HELD_OUT, index) for index in job.hosted]
        size = -(-HELD_OUT_ROWS // job.settings.workers)
        return {"error": self._error(streams, size, held_out=True)}

    def _error(self, streams: list[np.random.Generator], size: int, *, held_out: bool) -> Tensor:
        drawn: list[Rows] = []
        for worker, rng in zip(self._source.workers, streams, strict=True):
            buffer = worker.memory.buffer
            border = buffer.added - max(1, int(HELD_OUT_SHARE * len(buffer)))
            span = (border, buffer.added) if held_out else (buffer.oldest, border)
            drawn.append(worker.memory.sampler.read(buffer, rng.integers(*span, size), rng))
        obs, next_obs, action = (
            self._source.job.tensor(np.concatenate([rows[name] for rows in drawn]))
            for name in ("obs", "next_obs", "action")
        )
        normalize = self._model.normalizer
        return (self._model.infer(normalize(obs), normalize(next_obs)) - action).square().mean()


def locomotion_stages(job: Job, form: Form) -> tuple[list[Stage], LocomotionRewards]:
    """The stages that learn the object models, or none if they are loaded; and their rewards."""
    settings = job.settings
    assert isinstance(settings, ObjectSettings)
    job.require_goals()
    views = ObjectViews(job.env, env_name(settings.env), job.cleanup)
    envs = [
        FlatEnv(job.cleanup.enter_context(make_env(task, {})), "the object's start-up check")
        for task in views.tasks
    ]
    stages: list[Stage] = []
    models = [] if settings.object_model is None else _load(settings, envs)
    for number, (task, env) in enumerate(zip(views.tasks, envs, strict=True) if not models else ()):
        suffix = str(number + 1) if len(envs) > 1 else ""
        her = settings.of_object(task)
        moving = OffPolicyStage(
            job.for_stage(f"object{suffix}", her, env),
            DDPGLearner,
            her.exploration(),
        )
        fitting = replace(moving.job, name=f"inverse{suffix}")
        kit = Kit(fitting, her, moving.normalizer.size)
        inverse = kit.network(2 * kit.obs_size, kit.action_size)
        assert isinstance(moving.learner, DDPGLearner)
        model = ObjectModel(moving.normalizer, moving.learner.actor, moving.learner.critic, inverse)
        optimizer, updates = kit.optimizer(inverse.parameters(), 1e-3), settings.inverse_updates
        lesson, epoch = InverseLesson(model, moving), -(-updates // EPOCHS)
        stages += [moving, FittingStage(fitting, inverse, optimizer, lesson, updates, epoch)]
        models.append(model)
    rewards = LocomotionRewards(views, [model.to(job.device) for model in models], form)
    rewards.seen(torch.zeros(3, job.env.layout.size))  # refuses views that do not fit their task
    return stages, rewards


def _load(settings: ObjectSettings, envs: list[FlatEnv]) -> list[ObjectModel]:
    """A run keeps a copy, so that it resumes when the original is gone."""
    copy = Path(str(settings.log_path), OBJECT_MODEL)
    path = copy if settings.resume and copy.exists() else Path(str(settings.object_model))
    models = load_object_models(path)
    has = [_shapes(model.normalizer.layout, model.actor.sizes[-1]) for model in models]
    needed = [_shapes(env.layout, env.actions.size) for env in envs]
    if has != needed:
        raise UsageError(
            f"the object model {path} does not fit {env_name(settings.env)}: it has "
            f"{' and '.join(has)}, and the task needs {' and '.join(needed)}"
        )
    return models


def _shapes(layout: ObservationLayout, actions: int) -> str:
    view = layout.size - 2 * layout.goal_size
    return f"a model of {view} view values, {layout.goal_size} goal values and {actions} actions"
