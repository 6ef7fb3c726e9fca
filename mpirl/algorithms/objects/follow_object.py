"""The algorithm Follow the Object (Kilinc and Montana 2020): DDPG with hindsight, in which a robot
trains on easier goals along the path that the manipulated object would take if self-moving.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

from annotated_types import Interval

from mpirl.algorithms.ddpg import DDPGLearner
from mpirl.algorithms.her import HER
from mpirl.algorithms.objects.curriculum import CurriculumRules, CurriculumStage
from mpirl.algorithms.objects.goal_part_rewards import GoalPartRewards
from mpirl.algorithms.objects.moving import (
    RAW_OBSERVATIONS,
    MovingObjectSettings,
    moving_stage,
    object_env,
)
from mpirl.algorithms.objects.paths import PathObjective, PathStage
from mpirl.algorithms.objects.team import TeamLearner
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.off_policy.learner import MakeLearner
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import FittingStage
from mpirl.envs.boundary import time_limit
from mpirl.envs.making import EnvSource, env_name
from mpirl.envs.objects.views import ObjectViews, robot_views
from mpirl.errors import UsageError
from mpirl.memory import reserve_test_episodes
from mpirl.nets.models.trajectories import Subgoals, TrajectoryModel
from mpirl.rollout.episodes import ENDLESS_CAP
from mpirl.settings import Condition, PositiveCount, Share, Width, setting
from mpirl.settings.conditions import EnvCondition
from mpirl.settings.demonstrations import CloningSettings, DemonstrationSettings
from mpirl.settings.sampling import Mirror

_PROGRESSIVE = Condition("subgoals=progressive", lambda s: s.subgoals == "progressive")
_FIXED = Condition("subgoals=fixed", lambda s: s.subgoals == "fixed")


def _has_several_objects(job: Job) -> bool:
    views = ObjectViews(job.env, env_name(job.settings.env), job.envs.factory.cleanup)
    return object_env(job, views.whole_task).layout.goal_size < job.env.layout.goal_size


@dataclass(frozen=True, kw_only=True)
class FollowObject(
    HER,
    MovingObjectSettings,
    without=(
        DemonstrationSettings,
        CloningSettings,
        "n_step",
        "progress_reward",
        *RAW_OBSERVATIONS,
    ),
):
    """DDPG with hindsight, on easier goals along the manipulated object's predicted path."""

    env: EnvSource = "FetchPush-v4"
    subgoals: Literal["progressive", "fixed"] = setting(
        "progressive",
        "How the robot gets easier goals from the manipulated object's predicted path. "
        "progressive: an episode's goal lies up to k_max steps along it, and k_max grows. fixed: "
        "the policy sees the real goal and one that lies subgoal_steps ahead.",
    )
    actors: Literal["central", "per_robot"] = setting(
        "central", "Whether two robots are driven by one central actor, or each by its own."
    )
    critic_per_object: bool = setting(
        False,
        "In a task with several objects to move, train a separate critic for each object's goal.",
        only_with=EnvCondition("several objects", _has_several_objects),
    )
    trajectory_episodes: Annotated[int, Interval(ge=2, le=100_000)] = setting(
        400,
        "Noise-free episodes of a simulated, self-moving copy of the manipulated object, "
        "recorded to train the model that predicts the object's path to a goal.",
    )
    trajectory_updates: PositiveCount = setting(
        3000, "Gradient updates of the model that predicts the manipulated object's path to a goal."
    )
    trajectory_hidden: Width = setting(
        128,
        "Width of the three hidden layers of the model that predicts the manipulated object's "
        "path to a goal.",
    )
    subgoal_steps: PositiveCount = setting(
        5,
        "Environment steps for which the robot keeps a sub-goal. The sub-goal is where the "
        "manipulated object is predicted to be after that many steps.",
        only_with=_FIXED,
    )
    real_goal_share: Share = setting(
        0.2,
        "Probability that a training episode keeps its real goal, instead of getting a nearer one "
        "from the goal curriculum.",
        only_with=_PROGRESSIVE,
    )
    probe_steps: PositiveCount = setting(
        1900,
        "Environment steps between the tests (probes) that decide whether the goal curriculum "
        "advances. They test the robot on its farthest goals so far.",
        total="total_probe_steps",
        only_with=_PROGRESSIVE,
    )
    probe_episodes: PositiveCount = setting(
        38,
        "Noise-free episodes, over all workers, in each test (probe) that decides whether the "
        "goal curriculum advances.",
        only_with=_PROGRESSIVE,
    )
    probe_success: Share = setting(
        0.25,
        "Success rate that the robot needs in the goal curriculum's test (probe) for its goals to "
        "move one step farther along the manipulated object's predicted path.",
        only_with=_PROGRESSIVE,
    )

    def stages(self, job: Job) -> list[Stage]:
        views = ObjectViews(job.env, env_name(self.env), job.envs.factory.cleanup)
        job.require_goals()
        earlier, model = self._trajectory_stages(job, views)
        layout = job.env.layout
        robots = robot_views(job.env, env_name(self.env))
        if self.actors == "per_robot" and len(robots) < 2:
            raise UsageError(f"actors=per_robot needs two robots, unlike {env_name(self.env)}")
        part_size = model.goal_size if self.critic_per_object else layout.goal_size
        if self.subgoals == "fixed":
            policy_state = Subgoals(layout.own_size, layout.goal_size, self.subgoal_steps, model)
            envs = job.envs.augmented(policy_state, job.envs.goal_task.widened(policy_state.layout))
            mirrors = [_doubled(mirror, layout.goal_size) for mirror in self.mirrors]
            job = replace(job, settings=replace(self, mirrors=mirrors), envs=envs)

        critics = job.env.layout.goal_size // part_size
        shapers = []
        if critics > 1:
            shapers.append(GoalPartRewards(job.envs.goal_task, part_size, self.reward_transform))
        learner: MakeLearner = partial(DDPGLearner, critics=critics)
        if self.actors == "per_robot":
            learner = partial(TeamLearner, views=robots, critics=critics)
        if self.subgoals == "fixed":
            return [*earlier, OffPolicyStage(job, learner, self.exploration(), shapers=shapers)]
        rules = CurriculumRules(
            self.real_goal_share, self.probe_steps, self.probe_episodes, self.probe_success
        )
        return [*earlier, CurriculumStage(job, learner, self.exploration(), model, rules, shapers)]

    def _trajectory_stages(
        self, job: Job, views: ObjectViews
    ) -> tuple[list[Stage], TrajectoryModel]:
        """Build a model that predicts the manipulated object's path, and return its training stages
        and the model.

        The stages train a self-moving copy of the object, record its paths, and fit the model.
        """
        env = object_env(job, views.whole_task)
        if not env.layout.goal_size or job.env.layout.goal_size % env.layout.goal_size:
            raise UsageError(
                f"the goal of {env_name(self.env)} must be its objects' goals in a row"
            )
        moving = moving_stage(job, views.whole_task, env, views.for_new_goal(0, env.layout))
        kit = Kit(moving.job)
        hidden = [self.trajectory_hidden] * 3
        horizon = time_limit(env.env) or moving.job.envs.tester.cap.given or ENDLESS_CAP
        model = TrajectoryModel(env.layout.goal_size, hidden, horizon, views.quaternion, kit.rng)
        paths = PathStage(moving, model.to(job.device), self.trajectory_episodes)
        reserve_test_episodes(self.probe_episodes, "probe_episodes")
        reserve_batches(moving.job, self.object_batch_size, model, "--object_batch_size")
        interval = self.subgoal_steps if self.subgoals == "fixed" else None
        fitting = FittingStage(
            replace(moving.job, name="trajectory"),
            model,
            kit.optimizer(model.parameters(), self.object_lr),
            PathObjective(model, paths, moving, interval),
            self.trajectory_updates,
        )
        return [moving, paths, fitting], model


def _doubled(mirror: Mirror, goal_size: int) -> Mirror:
    """Extend a mirror symmetry for data augmentation to goals that are followed by a sub-goal of
    the same size.
    """
    doubled = mirror.copy()
    indices = mirror.get("goal", [])
    doubled["goal"] = indices + [index + goal_size for index in indices]
    if "sizes" in mirror:
        own, goal, actions = mirror["sizes"]
        doubled["sizes"] = [own, 2 * goal, actions]
    return doubled
