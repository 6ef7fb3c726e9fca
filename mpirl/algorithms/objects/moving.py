"""The first stage of the object methods, in which the object learns to move itself to goals."""

import math
from dataclasses import dataclass

from mpirl.algorithms.ddpg import DDPGLearner
from mpirl.algorithms.her import HER
from mpirl.engine.job import Job
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import early_epoch_length
from mpirl.envs.goals import GoalTask
from mpirl.envs.making import EnvSource, make_env
from mpirl.envs.objects.new_goals import ViewForNewGoal
from mpirl.envs.stepping import FlatEnv
from mpirl.settings import (
    Condition,
    Layers,
    NonNegative,
    Positive,
    PositiveCount,
    Share,
    TwoOrMore,
    Width,
    setting,
)
from mpirl.settings.networks import NetworkSettings

# The object's settings have an effect only if its model is learned, and not loaded.
LEARNED = Condition("no object_model", lambda s: getattr(s, "object_model", None) is None)


@dataclass(frozen=True, kw_only=True)
class MovingObjectSettings(NetworkSettings):
    """Settings of the stage in which the object learns to move itself, with DDPG and hindsight."""

    object_timesteps: TwoOrMore = setting(
        20_000,
        "Environment steps in which the object learns to move itself, before the robot learns.",
        total="total_object_timesteps",
        only_with=LEARNED,
    )
    object_batch_size: PositiveCount = setting(
        256,
        "Transitions in each update of the object's networks.",
        total="total_object_batch_size",
        only_with=LEARNED,
    )
    object_hidden: Width = setting(
        64, "Width of the hidden layers of the object's networks.", only_with=LEARNED
    )
    object_layers: Layers = setting(
        3, "Number of hidden layers of the object's networks.", only_with=LEARNED
    )
    object_lr: Positive = setting(
        1e-3,
        "The learning rate of every network that is trained before the robot's stage.",
        only_with=LEARNED,
    )
    object_gamma: Share = setting(
        0.98, "Discount per step while the object learns to move itself.", only_with=LEARNED
    )
    object_noise_eps: NonNegative = setting(
        0.05,
        "Standard deviation of the exploration noise on the object's actions.",
        only_with=LEARNED,
    )
    object_random_eps: Share = setting(
        0.2,
        "Probability that the object takes a uniformly random action in training.",
        only_with=LEARNED,
    )

    def object_recipe(self, task: EnvSource) -> HER:
        """Return the settings of `her` with which the object learns its own `task`."""
        workers, steps = self.workers, self.object_timesteps
        return HER(
            env=task,
            workers=workers,
            num_timesteps=steps,
            buffer_size=steps,
            start_steps=steps // 20,
            epoch_steps=early_epoch_length(steps),
            cycle_steps=math.ceil(HER.cycle_steps / workers),
            updates_per_step=HER.updates_per_step * workers,
            n_test_rollouts=self.n_test_rollouts,
            max_test_steps=self.max_test_steps,
            batch_size=self.object_batch_size,
            hidden=self.object_hidden,
            layers=self.object_layers,
            actor_lr=self.object_lr,
            critic_lr=self.object_lr,
            grad_clip=self.grad_clip,
            weight_decay=self.weight_decay,
            decoupled_weight_decay=self.decoupled_weight_decay,
            gamma=self.object_gamma,
            noise_eps=self.object_noise_eps,
            random_eps=self.object_random_eps,
        )


def object_env(job: Job, task: EnvSource) -> FlatEnv:
    """Make an instance of an object's own task, which is closed when the run ends."""
    env = job.envs.factory.cleanup.enter_context(make_env(task, {}))
    return FlatEnv(env, "the object's start-up check")


class MovingStage(OffPolicyStage):
    """The stage in which the object learns to move itself, with DDPG and hindsight."""

    learner: DDPGLearner

    def __init__(self, job: Job, settings: HER) -> None:
        super().__init__(job, DDPGLearner, settings.exploration())


def moving_stage(
    job: Job,
    task: EnvSource,
    env: FlatEnv,
    for_new_goal: ViewForNewGoal | None,
    name: str = "object",
) -> MovingStage:
    """Make the stage in which the object learns its `task`, of which `env` is an instance."""
    her = job.settings_as(MovingObjectSettings).object_recipe(task)
    own_job = job.for_stage(name, her, env, GoalTask(env, for_new_goal))
    return MovingStage(own_job, her)
