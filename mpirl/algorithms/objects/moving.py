"""The pre-training stage in which a simulated, self-moving copy of the manipulated object learns
to reach goals without the robot. What it learns later guides the robot.
"""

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
from mpirl.settings.networks import InputSettings, NetworkSettings

# The object's settings have an effect only if its model is learned, and not loaded.
LEARNED = Condition("no object_model", lambda s: getattr(s, "object_model", None) is None)
# The robot's goals are compared with those of the object's own task, so neither may be shifted.
RAW_OBSERVATIONS = ("observation_origin",)


@dataclass(frozen=True, kw_only=True)
class MovingObjectSettings(NetworkSettings, InputSettings):
    """Settings for pre-training a self-moving copy of the manipulated object to reach goals,
    with DDPG and hindsight.
    """

    object_timesteps: TwoOrMore = setting(
        20_000,
        "Environment steps of pre-training, in which a simulated, self-moving copy of the "
        "manipulated object learns to reach goals. What it learns then guides the robot.",
        total="total_object_timesteps",
        only_with=LEARNED,
    )
    object_batch_size: PositiveCount = setting(
        256,
        "Transitions in each update while a simulated, self-moving copy of the manipulated "
        "object is pre-trained, before the robot learns.",
        total="total_object_batch_size",
        only_with=LEARNED,
    )
    object_hidden: Width = setting(
        64,
        "Width of the hidden layers in the actor, critic and other networks of a simulated, "
        "self-moving copy of the manipulated object, which is trained before the robot.",
        only_with=LEARNED,
    )
    object_layers: Layers = setting(
        3,
        "Number of hidden layers in the actor, critic and other networks of a simulated, "
        "self-moving copy of the manipulated object, which is trained before the robot.",
        only_with=LEARNED,
    )
    object_lr: Positive = setting(
        1e-3,
        "The learning rate of every network that is pre-trained on the manipulated object's "
        "motion, before the robot learns.",
        only_with=LEARNED,
    )
    object_gamma: Share = setting(
        0.98,
        "The discount factor in pre-training, where a simulated, self-moving copy of the "
        "manipulated object learns to reach goals.",
        only_with=LEARNED,
    )
    object_noise_eps: NonNegative = setting(
        0.05,
        "Standard deviation of the exploration noise on the actions of the manipulated object, "
        "which is simulated as a self-moving agent in training.",
        only_with=LEARNED,
    )
    object_random_eps: Share = setting(
        0.2,
        "Probability of a uniformly random action for the manipulated object, which is simulated "
        "as a self-moving agent in training.",
        only_with=LEARNED,
    )

    def object_recipe(self, task: EnvSource) -> HER:
        """Return the HER settings that pre-train a self-moving copy of the manipulated object in
        the environment `task`.
        """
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
            # A view may hold the offset to a goal's position, but none holds the rotation to it.
            relative_goals=self.relative_goals and self.goal_quaternion is not None,
            goal_quaternion=self.goal_quaternion,
        )


def object_env(job: Job, task: EnvSource) -> FlatEnv:
    """Make the environment in which the manipulated object is self-moving and needs no robot. It
    is closed when the run ends.
    """
    env = job.envs.factory.cleanup.enter_context(make_env(task, {}))
    return FlatEnv(env, "the object's start-up check")


class MovingStage(OffPolicyStage):
    """The pre-training stage in which a simulated, self-moving copy of the manipulated object
    learns to reach goals, with DDPG and hindsight.
    """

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
    """Make the stage that pre-trains a self-moving copy of the manipulated object to reach goals
    in the environment `task`, of which `env` is an instance.
    """
    her = job.settings_as(MovingObjectSettings).object_recipe(task)
    own_job = job.for_stage(name, her, env, GoalTask(env, for_new_goal))
    return MovingStage(own_job, her)
