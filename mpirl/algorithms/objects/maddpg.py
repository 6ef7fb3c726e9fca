"""Robots and their object learn as a team: MADDPG (Lowe et al. 2017) with hindsight, and kin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from mpirl.algorithms.her import HER
from mpirl.algorithms.objects.locomotion import ObjectSettings, locomotion_stages
from mpirl.algorithms.objects.object_agents import (
    ActuatedObject,
    EstimatedObject,
    FrozenObject,
    LearningObject,
    ObjectAgent,
)
from mpirl.algorithms.objects.team import CriticInputs, TeamLearner
from mpirl.engine.job import Job
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import Stage
from mpirl.envs.layers import declared_time_limit
from mpirl.envs.making import env_name
from mpirl.envs.objects.views import ObjectViews, robot_views
from mpirl.envs.stepping import FlatEnv, Options
from mpirl.errors import UsageError
from mpirl.rollout.exploration import GaussianNoise, Rngs
from mpirl.rollout.worker import Worker
from mpirl.settings import NonNegative, Share, setting
from mpirl.settings.conditions import EnvCondition
from mpirl.settings.demonstrations import CloningSettings, DemonstrationSettings


def _has_actuated_episodes(job: Job) -> bool:
    robots = robot_views(job.env, env_name(job.settings.env))
    assert isinstance(job.settings, TeamSettings)
    return job.settings.rate(len(robots)) > 0


_ACTUATED = EnvCondition("actuated episodes (ai_object_rate above 0)", _has_actuated_episodes)
_EXPLORING = EnvCondition(
    "no object_model, or actuated episodes",
    lambda job: job.settings.object_model is None or _has_actuated_episodes(job),
)


@dataclass(frozen=True, kw_only=True)
class TeamSettings(HER, without=(DemonstrationSettings, CloningSettings, "n_step")):
    """Settings of robots that train with an actuated object."""

    env = "FetchPush-v4"
    ai_object_rate: Share | None = setting(
        None, "Chance that a training episode is actuated. Unless given: 0.5, or 0 for two robots."
    )

    def rate(self, robots: int) -> float:
        return 0.5 * (robots == 1) if self.ai_object_rate is None else self.ai_object_rate


@dataclass(frozen=True, kw_only=True)
class MADDPG(TeamSettings):
    """Robots and the object each have an actor, and critics judge what they do together."""

    critic_inputs: CriticInputs = setting(
        "all",
        "Beside its agent's view and action, a critic sees everything; the others' actions; or "
        "nothing, which makes them independent learners.",
    )
    object_noise_eps: NonNegative = setting(0.05, "The object's noise_eps.", only_with=_ACTUATED)
    object_random_eps: Share = setting(0.1, "The object's random_eps.", only_with=_ACTUATED)
    object_agent: ClassVar[type[LearningObject]] = LearningObject

    def stages(self, job: Job) -> list[Stage]:
        job.require_goals()
        robots = robot_views(job.env, env_name(self.env))
        learner = partial(TeamLearner, views=robots, inputs=self.critic_inputs)
        if robots[1:] and not self.rate(len(robots)):
            return [
                OffPolicyStage(
                    job, partial(learner, object_agent=ObjectAgent()), self.exploration()
                )
            ]
        views = ObjectViews(job.env, env_name(self.env), job.envs.factory.cleanup)
        actuated = _actuated(job, views)
        object_agent = self.object_agent(
            job, views, actuated.env.actions.size - job.env.actions.size
        )
        return [TeamStage(actuated, learner, object_agent, self.rate(len(robots)))]


@dataclass(frozen=True, kw_only=True)
class ReducedMADDPG(MADDPG):
    """MADDPG whose critics see their own agent's view, and all actions."""

    critic_inputs = "actions"


@dataclass(frozen=True, kw_only=True)
class EstimatingMADDPG(ReducedMADDPG):
    """`maddpg_r`, where an inverse model estimates the action of a passive object."""

    object_agent = EstimatedObject

    def rate(self, robots: int) -> float:
        if rate := super().rate(robots):
            return rate
        raise UsageError("maddpg_rae learns from actuated episodes: give an ai_object_rate above 0")


@dataclass(frozen=True, kw_only=True)
class MADDPGBD(TeamSettings, ObjectSettings):
    """The robots' critic sees the action of the frozen object model, and learns r + r_aux."""

    # Unlike in `ddpg_bd`, a loaded object explores too.
    object_noise_eps: NonNegative = setting(0.05, "The object's noise_eps.", only_with=_EXPLORING)
    object_random_eps: Share = setting(0.2, "The object's random_eps.", only_with=_EXPLORING)

    def stages(self, job: Job) -> list[Stage]:
        earlier, rewards = locomotion_stages(job, "summed")
        robots, object_agent = robot_views(job.env, env_name(self.env)), FrozenObject(rewards)
        actuated = _actuated(job, rewards.views)
        if actuated.env.actions.size != job.env.actions.size + object_agent.action_size:
            raise UsageError(
                f"maddpg_bd needs one object view for each object, unlike {env_name(self.env)}"
            )
        learner = partial(TeamLearner, views=robots, lowest_reward=-1 - rewards.views.count)
        return [
            *earlier,
            TeamStage(actuated, learner, object_agent, self.rate(len(robots)), [rewards]),
        ]


def _actuated(job: Job, views: ObjectViews) -> Job:
    settings = job.settings
    if settings.env_kwargs.get("actuated"):
        raise UsageError(f"{settings.alg} turns actuation on by itself: take it out of env_kwargs")

    def make(name: str) -> FlatEnv:
        env = views.actuated(settings.env, settings.env_kwargs)
        return ReportingEnv(job.envs.factory.cleanup.enter_context(env), name)

    actuated = replace(job, envs=job.envs.training_in(make))
    if actuated.env.layout != job.env.layout or actuated.env.actions.size <= job.env.actions.size:
        raise UsageError(
            f"with actuated=True, {env_name(settings.env)} must keep its observations, "
            "and take the object's actions after the robot's"
        )
    return actuated


class ReportingEnv(FlatEnv):
    """Its `info` says whether the episode is actuated."""

    def reset(self, seed: int, options: Options = None) -> None:
        super().reset(seed, options)
        self._actuated = (options or {}).get("actuated", True)

    def step(self, action: np.ndarray) -> Any:
        step = super().step(action)
        return step._replace(info=step.info | {"actuated": self._actuated})


class TeamStage(OffPolicyStage):
    """Its workers' objects take actions. Tests are passive, and the policy is the robots'."""

    def __init__(
        self,
        job: Job,
        learner: Any,
        object_agent: ActuatedObject,
        rate: float,
        shapers: Sequence[RewardShaper] = (),
    ) -> None:
        settings: Any = job.settings
        if object_agent.sample_contents.successor and (declared_time_limit(job.env.env) or 2) < 2:
            raise UsageError(
                f"{settings.alg} samples three states in a row, so episodes need 2 steps or more"
            )
        make_learner = partial(learner, object_agent=object_agent)
        super().__init__(job, make_learner, settings.exploration(), shapers=shapers)
        self._object_agent, self._rate = object_agent, rate
        self._object_noise = GaussianNoise(settings.object_noise_eps, settings.object_random_eps)

    def episode_options(self, worker: Worker[Any]) -> Options:
        return {"actuated": bool(worker.rng.random() < self._rate)}

    def explore(self, obs: Tensor, rngs: Rngs) -> np.ndarray:
        robots = super().explore(obs, rngs)
        return np.hstack([robots, self._object_noise(self._object_agent.act, obs, rngs)])
