"""The stages that make an object model: the object learns to move itself, then the inverse model
learns which action explains a motion.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.algorithms.curiosity.novelty import Novelty
from mpirl.algorithms.ddpg import DDPGLearner
from mpirl.algorithms.objects.locomotion_rewards import Form, LocomotionRewards
from mpirl.algorithms.objects.moving import LEARNED, MovingObjectSettings, moving_stage, object_env
from mpirl.algorithms.objects.object_model import OBJECT_MODEL, ObjectModel, load_object_models
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import FittingStage
from mpirl.envs.making import env_name
from mpirl.envs.objects.views import ObjectViews
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.replay.buffer import Rows
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.settings import PositiveCount, setting

HELD_OUT_SHARE, HELD_OUT_ROWS = 0.1, 4096  # the newest of each buffer; and how many a test draws


@dataclass(frozen=True, kw_only=True)
class ObjectSettings(MovingObjectSettings):
    """Settings of the model that judges how an object is moved."""

    object_model: str | None = setting(
        None, "An object_model.pt, or its run folder, which replaces the first stages.", path=True
    )
    inverse_updates: PositiveCount = setting(
        4000, "Updates of the inverse model.", only_with=LEARNED
    )


def inverse_error(model: ObjectModel, z: Tensor, next_z: Tensor, action: Tensor) -> Tensor:
    return (model.infer(z, next_z) - action).square().mean()


def distillation_error(model: ObjectModel, z: Tensor, next_z: Tensor, action: Tensor) -> Tensor:
    assert model.novelty is not None
    return model.novelty(next_z).mean()


@dataclass(frozen=True)
class ObjectObjective:
    """Lowers an `error` on hindsight batches of the object's buffers."""

    model: ObjectModel
    source: OffPolicyStage
    error: Callable[[ObjectModel, Tensor, Tensor, Tensor], Tensor]

    def loss(self) -> Tensor:
        return self._error(self.source.rngs, self.source.settings.batch_size, held_out=False)

    def test(self) -> dict[str, Tensor]:
        job = self.source.job
        rngs = [seeded_rng(job.settings.seed, SeedDomain.HELD_OUT, index) for index in job.hosted]
        size = -(-HELD_OUT_ROWS // job.settings.workers)
        return {"error": self._error(rngs, size, held_out=True)}

    def _error(self, rngs: list[np.random.Generator], size: int, *, held_out: bool) -> Tensor:
        drawn: list[Rows] = []
        for worker, rng in zip(self.source.workers, rngs, strict=True):
            buffer = worker.experience.buffer
            border = buffer.added - max(1, int(HELD_OUT_SHARE * len(buffer)))
            span = (border, buffer.added) if held_out else (buffer.oldest, border)
            drawn.append(worker.experience.sampler.read(buffer, rng.integers(*span, size), rng))
        obs, next_obs, action = self.source.job.columns(drawn, "obs", "next_obs", "action")
        return self.error(
            self.model, self.model.normalizer(obs), self.model.normalizer(next_obs), action
        )


def _learning(
    job: Job, views: ObjectViews, number: int, env: FlatEnv, novelty_updates: int
) -> tuple[list[Stage], ObjectModel]:
    """The stages of one object model: that of task `number`, of which `env` is an instance."""
    assert isinstance(job.settings, ObjectSettings)
    suffix = str(number + 1) if len(views.tasks) > 1 else ""
    for_new_goal = views.for_new_goal(number, env.layout)
    moving = moving_stage(job, views.tasks[number], env, for_new_goal, f"object{suffix}")
    her = moving.settings
    normalizer, learner = moving.normalizer, moving.learner
    assert isinstance(learner, DDPGLearner)
    kit, hidden = Kit(moving.job), [her.hidden] * her.layers
    inverse = kit.network(2 * kit.obs_size, kit.action_size)
    model = ObjectModel(normalizer, learner.actor, learner.critic, inverse)
    fitted: list[tuple[str, nn.Module, Any, int]]
    fitted = [("inverse", inverse, inverse_error, job.settings.inverse_updates)]
    if novelty_updates:
        model.novelty = Novelty([kit.obs_size, *hidden, her.hidden], kit.rng).to(job.device)
        fitted.append(("novelty", model.novelty, distillation_error, novelty_updates))
    stages: list[Stage] = [moving]
    for name, network, error, updates in fitted:
        optimizer = kit.optimizer(network.parameters(), job.settings.object_lr)
        own_job, objective = (
            replace(moving.job, name=name + suffix),
            ObjectObjective(model, moving, error),
        )
        stages.append(FittingStage(own_job, network, optimizer, objective, updates))
    return stages, model


def locomotion_stages(
    job: Job, form: Form, *, novelty_updates: int = 0
) -> tuple[list[Stage], LocomotionRewards]:
    """The stages that learn the object models, or none if they are loaded; and their rewards."""
    settings = job.settings
    assert isinstance(settings, ObjectSettings)
    views = ObjectViews(job.env, env_name(settings.env), job.envs.factory.cleanup)
    job.require_goals()
    envs = [object_env(job, task) for task in views.tasks]
    stages: list[Stage] = []
    if settings.object_model is None:
        models = []
        for number, env in enumerate(envs):
            learning, model = _learning(job, views, number, env, novelty_updates)
            stages += learning
            models.append(model)
    else:
        models = _load(job, settings.object_model, envs)
    if novelty_updates and not all(model.novelty for model in models):
        raise UsageError(f"rnd_gate needs a model learned with it, unlike {settings.object_model}")
    rewards = LocomotionRewards(views, [model.to(job.device) for model in models], form)
    rewards.seen(torch.zeros(3, job.env.layout.size))  # refuses views that do not fit their task
    return stages, rewards


def _load(job: Job, source: str, envs: list[FlatEnv]) -> list[ObjectModel]:
    path = job.own_copy(OBJECT_MODEL, Path(source))
    models = load_object_models(path)
    has = [_shapes(model.normalizer.layout, model.actor.sizes[-1]) for model in models]
    needed = [_shapes(env.layout, env.actions.size) for env in envs]
    if has != needed:
        raise UsageError(
            f"the object model {path} does not fit {env_name(job.settings.env)}: it has "
            f"{' and '.join(has)}, and the task needs {' and '.join(needed)}"
        )
    return models


def _shapes(layout: ObservationLayout, actions: int) -> str:
    view = layout.own_size
    return f"a model of {view} view values, {layout.goal_size} goal values and {actions} actions"
