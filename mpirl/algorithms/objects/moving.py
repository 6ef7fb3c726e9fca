"""The first stage of the object methods: the object learns to move itself."""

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

LEARNED = Condition("no object_model", lambda s: getattr(s, "object_model", None) is None)


@dataclass(frozen=True, kw_only=True)
class MovingObjectSettings(NetworkSettings):
    """Settings of the object's own stage, whose recipe is that of `her` with these changes."""

    object_timesteps: TwoOrMore = setting(
        20_000,
        "Steps in which the object moves itself.",
        total="total_object_timesteps",
        only_with=LEARNED,
    )
    object_batch_size: PositiveCount = setting(
        256,
        "Samples in each update of the object model.",
        total="total_object_batch_size",
        only_with=LEARNED,
    )
    object_hidden: Width = setting(64, "Width of the object model's layers.", only_with=LEARNED)
    object_layers: Layers = setting(3, "Number of its hidden layers.", only_with=LEARNED)
    object_lr: Positive = setting(
        1e-3, "The learning rate of every network before the robot's stage.", only_with=LEARNED
    )
    object_gamma: Share = setting(0.98, "The object's discount per step.", only_with=LEARNED)
    object_noise_eps: NonNegative = setting(0.05, "The object's noise_eps.", only_with=LEARNED)
    object_random_eps: Share = setting(0.2, "The object's random_eps.", only_with=LEARNED)

    def of_object(self, task: EnvSource) -> HER:
        workers, steps = self.workers, self.object_timesteps
        return HER(
            env=task,
            workers=workers,
            num_timesteps=steps,
            buffer_size=steps,
            start_steps=steps // 20,
            epoch_steps=early_epoch_length(steps),
            cycle_steps=-(-HER.cycle_steps // workers),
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
    return FlatEnv(
        job.envs.factory.cleanup.enter_context(make_env(task, {})), "the object's start-up check"
    )


def moving_stage(
    job: Job,
    task: EnvSource,
    env: FlatEnv,
    for_new_goal: ViewForNewGoal | None,
    name: str = "object",
) -> OffPolicyStage:
    """The stage in which the object learns its `task`, of which `env` is an instance."""
    assert isinstance(job.settings, MovingObjectSettings)
    her = job.settings.of_object(task)
    own_job = job.for_stage(name, her, env, GoalTask(env, for_new_goal))
    return OffPolicyStage(own_job, DDPGLearner, her.exploration())
