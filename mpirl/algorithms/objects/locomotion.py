"""Builds the training stages of an object model, which scores how well a robot moves an object.

First a simulated, self-moving copy of the object learns to reach goals. Then an inverse model
learns which of its actions explains a motion.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.algorithms.curiosity.novelty import Novelty
from mpirl.algorithms.objects.locomotion_rewards import AuxiliaryForm, LocomotionRewards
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

HELD_OUT_FRACTION = 0.1  # the newest part of each buffer, which is kept for tests
HELD_OUT_ROWS = 4096  # transitions that a test draws, over all workers
# It gets a model, normalized views before and after a step, and the object's action.
ModelError = Callable[[ObjectModel, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class ObjectSettings(MovingObjectSettings):
    """Settings of the object model, whose score of how well a robot moves an object is a reward."""

    object_model: str | None = setting(
        None,
        "An earlier run's object_model.pt, or its run folder, to load instead of pre-training "
        "one. That model gives the robot an auxiliary reward for moving the manipulated object "
        "well.",
        path=True,
    )
    inverse_updates: PositiveCount = setting(
        4000,
        "Gradient updates of the inverse dynamics model, which infers from the manipulated "
        "object's motion the action that a self-moving copy of it would have taken.",
        only_with=LEARNED,
    )


def inverse_error(model: ObjectModel, z: Tensor, next_z: Tensor, action: Tensor) -> Tensor:
    """Return the mean squared error of the inverse model's estimates of the object's actions."""
    return (model.infer(z, next_z) - action).square().mean()


def distillation_error(model: ObjectModel, z: Tensor, next_z: Tensor, action: Tensor) -> Tensor:
    """Return the loss of random network distillation on a batch of next observations."""
    assert model.novelty is not None
    return model.novelty(next_z).mean()


@dataclass(frozen=True)
class ObjectObjective:
    """The supervised training loss and held-out error of one network of an object model, such as
    its inverse dynamics model.

    `error` is computed on hindsight batches from the replay buffers of the self-moving object.
    """

    model: ObjectModel
    source: OffPolicyStage
    error: ModelError

    def loss(self) -> Tensor:
        return self._error(self.source.rngs, self.source.settings.batch_size, held_out=False)

    def test(self) -> dict[str, Tensor]:
        job = self.source.job
        rngs = [seeded_rng(job.settings.seed, SeedDomain.HELD_OUT, index) for index in job.hosted]
        size = math.ceil(HELD_OUT_ROWS / job.settings.workers)
        return {"error": self._error(rngs, size, held_out=True)}

    def _error(self, rngs: list[np.random.Generator], size: int, *, held_out: bool) -> Tensor:
        drawn: list[Rows] = []
        for worker, rng in zip(self.source.workers, rngs, strict=True):
            buffer = worker.experience.buffer
            border = buffer.added - max(1, int(HELD_OUT_FRACTION * len(buffer)))
            span = (border, buffer.added) if held_out else (buffer.oldest, border)
            drawn.append(worker.experience.sampler.read(buffer, rng.integers(*span, size), rng))
        obs, next_obs, action = self.source.job.columns(drawn, "obs", "next_obs", "action")
        return self.error(
            self.model, self.model.normalizer(obs), self.model.normalizer(next_obs), action
        )


def _object_model_stages(
    job: Job, views: ObjectViews, number: int, env: FlatEnv, novelty_updates: int
) -> tuple[list[Stage], ObjectModel]:
    """Build one object model, which scores how well a robot moves an object, and return its
    training stages and the model.

    It learns in the object's own task of index `number`, of which `env` is an instance.
    """
    settings = job.settings_as(ObjectSettings)
    suffix = str(number + 1) if len(views.tasks) > 1 else ""
    for_new_goal = views.for_new_goal(number, env.layout)
    moving = moving_stage(job, views.tasks[number], env, for_new_goal, f"object{suffix}")

    kit = Kit(moving.job)
    inverse = kit.network(2 * kit.obs_size, kit.action_size)
    novelty = None
    if novelty_updates:
        hidden = [settings.object_hidden] * settings.object_layers
        novelty = Novelty([kit.obs_size, *hidden, settings.object_hidden], kit.rng).to(job.device)
    learner = moving.learner
    model = ObjectModel(moving.normalizer, learner.actor, learner.critic, inverse, novelty)

    def fitting(name: str, network: nn.Module, error: ModelError, updates: int) -> Stage:
        optimizer = kit.optimizer(network.parameters(), settings.object_lr)
        objective = ObjectObjective(model, moving, error)
        own_job = replace(moving.job, name=name + suffix)
        return FittingStage(own_job, network, optimizer, objective, updates)

    stages = [moving, fitting("inverse", inverse, inverse_error, settings.inverse_updates)]
    if novelty is not None:
        stages.append(fitting("novelty", novelty, distillation_error, novelty_updates))
    return stages, model


def locomotion_stages(
    job: Job, form: AuxiliaryForm, *, novelty_updates: int = 0
) -> tuple[list[Stage], LocomotionRewards]:
    """Set up the auxiliary reward that a robot gets for moving objects well. Return the stages that
    train the models behind it, and the reward shaper that adds it.

    There are no stages if the models are loaded. With `novelty_updates`, each model also learns to
    recognize unfamiliar states, by random network distillation.
    """
    settings = job.settings_as(ObjectSettings)
    views = ObjectViews(job.env, env_name(settings.env), job.envs.factory.cleanup)
    job.require_goals()
    envs = [object_env(job, task) for task in views.tasks]
    stages: list[Stage] = []
    if settings.object_model is None:
        models = []
        for number, env in enumerate(envs):
            learning, model = _object_model_stages(job, views, number, env, novelty_updates)
            stages += learning
            models.append(model)
    else:
        models = _load_models(job, settings.object_model, envs)
    if novelty_updates and not all(model.novelty for model in models):
        raise UsageError(f"rnd_gate needs a model learned with it, unlike {settings.object_model}")
    rewards = LocomotionRewards(views, [model.to(job.device) for model in models], form)
    rewards.seen(torch.zeros(3, job.env.layout.size))  # refuses views that do not fit their task
    return stages, rewards


def _load_models(job: Job, source: str, envs: list[FlatEnv]) -> list[ObjectModel]:
    """Load pre-trained models of the manipulated objects, and raise an error unless their sizes fit
    the observations and actions of `envs`.
    """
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
