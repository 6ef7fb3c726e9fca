"""MADDPG (Lowe et al. 2017) with hindsight and its variants, whose agents are robots and the object
that they manipulate.

In a fraction of the training episodes the object is actuated: it moves by actions of its own, as
one of the team. In all others, and in tests, only the robots move it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from mpirl.algorithms.ddpg import DDPG
from mpirl.algorithms.her import HER
from mpirl.algorithms.objects.locomotion import ObjectSettings, locomotion_stages
from mpirl.algorithms.objects.moving import RAW_OBSERVATIONS
from mpirl.algorithms.objects.object_agents import (
    EstimatedObject,
    FrozenObject,
    LearningObject,
)
from mpirl.algorithms.objects.team import CriticInputs, TeamLearner
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import Stage
from mpirl.envs.layers import declared_time_limit
from mpirl.envs.making import env_name
from mpirl.envs.objects.views import ObjectViews, robot_views
from mpirl.envs.stepping import FlatEnv, Options, Step
from mpirl.errors import UsageError
from mpirl.rollout.exploration import GaussianNoise, Rngs
from mpirl.rollout.worker import Worker
from mpirl.settings import NonNegative, Share, setting
from mpirl.settings.conditions import EnvCondition
from mpirl.settings.demonstrations import CloningSettings, DemonstrationSettings
from mpirl.settings.networks import ArchitectureSettings


def _has_actuated_episodes(job: Job) -> bool:
    robots = robot_views(job.env, env_name(job.settings.env))
    return job.settings_as(TeamSettings).actuation_rate(len(robots)) > 0


_ACTUATED = EnvCondition("actuated episodes (ai_object_rate above 0)", _has_actuated_episodes)
_EXPLORING = EnvCondition(
    "no object_model, or actuated episodes",
    lambda job: job.settings.object_model is None or _has_actuated_episodes(job),
)


@dataclass(frozen=True, kw_only=True)
class TeamSettings(
    HER,
    without=(
        ArchitectureSettings,
        DemonstrationSettings,
        CloningSettings,
        "n_step",
        "random_shift",
        *RAW_OBSERVATIONS,
    ),
):
    """Settings of multi-agent training in which the manipulated object can be an agent too."""

    env = "FetchPush-v4"
    normalize_rewards = False  # the rewards that it adds are in the task's own units
    ai_object_rate: Share | None = setting(
        None,
        "Probability that the manipulated object is actuated in a training episode: it then moves "
        "by actions of its own, as an agent beside the robot. Unless given: 0.5, or 0 for two "
        "robots.",
    )

    def actuation_rate(self, robots: int) -> float:
        """Return the probability that the manipulated object acts as an agent in a training
        episode. The default depends on the number of `robots`.
        """
        if self.ai_object_rate is not None:
            return self.ai_object_rate
        return 0.5 if robots == 1 else 0.0


@dataclass(frozen=True, kw_only=True)
class MADDPG(TeamSettings):
    """Multi-agent DDPG, in which each robot and the object that they manipulate has an actor."""

    critic_inputs: CriticInputs = setting(
        "all",
        "What each agent's critic sees in multi-agent DDPG. all: every agent's observation and "
        "action. actions: its own observation and every action. own: only its own observation and "
        "action, as for independent learners.",
    )
    object_noise_eps: NonNegative = setting(
        0.05,
        "Standard deviation of the exploration noise on the actions of the manipulated object, "
        "which is simulated as a self-moving agent in training.",
        only_with=_ACTUATED,
    )
    object_random_eps: Share = setting(
        0.1,
        "Probability of a uniformly random action for the manipulated object, which is simulated "
        "as a self-moving agent in training.",
        only_with=_ACTUATED,
    )
    object_agent: ClassVar[type[LearningObject]] = LearningObject

    def stages(self, job: Job) -> list[Stage]:
        job.require_actions(discrete=False)
        robots = robot_views(job.env, env_name(self.env))
        learner = partial(TeamLearner, views=robots, inputs=self.critic_inputs)
        if job.env.actions.agents:  # a PettingZoo team has no object
            return [OffPolicyStage(job, learner, self.exploration())]
        job.require_goals()
        if len(robots) > 1 and self.actuation_rate(len(robots)) == 0:
            return [OffPolicyStage(job, learner, self.exploration())]
        views = ObjectViews(job.env, env_name(self.env), job.envs.factory.cleanup)
        actuated = _actuated(job, views)
        action_size = actuated.env.actions.size - job.env.actions.size
        learner = partial(
            learner,
            make_object_agent=partial(self.object_agent, job, views, action_size),
            object_action_size=action_size,
        )
        object_noise = GaussianNoise(self.object_noise_eps, self.object_random_eps)
        return [TeamStage(actuated, learner, object_noise, self.actuation_rate(len(robots)))]


@dataclass(frozen=True, kw_only=True)
class ReducedMADDPG(MADDPG):
    """MADDPG whose critics see only their own agent's observation, but the actions of all
    agents.
    """

    critic_inputs = "actions"


@dataclass(frozen=True, kw_only=True)
class EstimatingMADDPG(ReducedMADDPG):
    """MADDPG as in `maddpg_r`, where an inverse model infers the manipulated object's action from
    its motion whenever only the robot moves it.
    """

    object_agent = EstimatedObject

    def actuation_rate(self, robots: int) -> float:
        if rate := super().actuation_rate(robots):
            return rate
        raise UsageError("maddpg_rae learns from actuated episodes: give an ai_object_rate above 0")


@dataclass(frozen=True, kw_only=True)
class MADDPGBD(TeamSettings, ObjectSettings):
    """MADDPG in which the manipulated object is a pre-trained, frozen agent. The robots' critic
    sees its action, and an auxiliary reward for moving it well is added to the task's.
    """

    # Unlike in `ddpg_bd`, a loaded object explores too.
    object_noise_eps: NonNegative = setting(
        0.05,
        "Standard deviation of the exploration noise on the actions of the manipulated object, "
        "which is simulated as a self-moving agent in training.",
        only_with=_EXPLORING,
    )
    object_random_eps: Share = setting(
        0.2,
        "Probability of a uniformly random action for the manipulated object, which is simulated "
        "as a self-moving agent in training.",
        only_with=_EXPLORING,
    )

    def stages(self, job: Job) -> list[Stage]:
        earlier, rewards = locomotion_stages(job, "summed")
        robots = robot_views(job.env, env_name(self.env))
        object_agent = FrozenObject(rewards)
        actuated = _actuated(job, rewards.views)
        if actuated.env.actions.size != job.env.actions.size + object_agent.action_size:
            raise UsageError(
                f"maddpg_bd needs one object view for each object, unlike {env_name(self.env)}"
            )
        learner = partial(
            TeamLearner,
            views=robots,
            make_object_agent=lambda _: object_agent,
            object_action_size=object_agent.action_size,
            lowest_reward=-1 - rewards.views.count,
        )
        object_noise = GaussianNoise(self.object_noise_eps, self.object_random_eps)
        rate = self.actuation_rate(len(robots))
        return [*earlier, TeamStage(actuated, learner, object_noise, rate, [rewards])]


def _actuated(job: Job, views: ObjectViews) -> Job:
    """Return a copy of the job whose training environments take actions for the manipulated object
    as well as for the robot.
    """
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
    """An environment that reports in each step's `info` whether the manipulated object moves by
    actions of its own in this episode.
    """

    _actuated = True

    def reset(self, seed: int, options: Options = None) -> None:
        super().reset(seed, options)
        self._actuated = (options or {}).get("actuated", True)

    def step(self, action: np.ndarray) -> Step:
        step = super().step(action)
        return step._replace(info=step.info | {"actuated": self._actuated})


class TeamStage(OffPolicyStage):
    """The multi-agent training stage in which the manipulated object takes actions of its own
    beside the robots, in some of the training episodes.

    In test episodes only the robots act, and the saved policy is theirs alone.
    """

    learner: TeamLearner

    def __init__(
        self,
        job: Job,
        make_learner: Callable[[DDPG, Kit], TeamLearner],
        object_noise: GaussianNoise,
        actuation_rate: float,
        shapers: Sequence[RewardShaper] = (),
    ) -> None:
        exploration = job.settings_as(TeamSettings).exploration()
        super().__init__(job, make_learner, exploration, shapers=shapers)
        self._object_noise, self._actuation_rate = object_noise, actuation_rate
        if self.learner.sample_contents.successor and declared_time_limit(job.env.env) == 1:
            raise UsageError(
                f"{job.settings.alg} samples three states in a row, "
                "so episodes need 2 steps or more"
            )

    def episode_options(self, worker: Worker[Any]) -> Options:
        return {"actuated": bool(worker.rng.random() < self._actuation_rate)}

    def explore(self, obs: Tensor, rngs: Rngs) -> np.ndarray:
        robot_actions = super().explore(obs, rngs)
        object_actions = self._object_noise(self.learner.object_agent.act, obs, rngs)
        return np.hstack([robot_actions, object_actions])
