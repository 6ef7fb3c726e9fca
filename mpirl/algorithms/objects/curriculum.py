"""A curriculum for robot manipulation, which moves the goals farther away as the robot improves.

The goals lie on the path that the manipulated object would take if it could move by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mpirl.accel.backend import TORCH, computing_with
from mpirl.engine.job import Job
from mpirl.engine.off_policy.learner import MakeLearner
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import Fork
from mpirl.envs.goals import GoalTask
from mpirl.envs.stepping import FlatEnv, FlatWrapper, Options, Step
from mpirl.nets.models.trajectories import TrajectoryModel
from mpirl.rollout.episodes import Scores
from mpirl.rollout.exploration import Exploration
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng
from mpirl.rollout.worker import Worker
from mpirl.storage.state import Inherited


class ImaginedGoalEnv(FlatWrapper):
    """An environment wrapper that can replace an episode's goal by a nearer, easier one.

    With the reset option `ahead`, the goal is where a learned model predicts the manipulated object
    to be after so many steps on its way to the real goal.
    """

    def __init__(self, inner: FlatEnv, model: TrajectoryModel, task: GoalTask) -> None:
        super().__init__(inner, inner.layout)
        self._model, self._task = model, task
        self._is_imagined = False

    def reset(self, seed: int, options: Options = None) -> None:
        self.inner.reset(seed)
        layout = self.layout
        self.obs = self.inner.obs.copy()
        self._is_imagined = bool(options)
        if options:
            obs = torch.from_numpy(self.obs[None]).to(self._model.scale.device)
            with torch.no_grad(), computing_with(TORCH):
                goals = obs[:, layout.achieved], obs[:, layout.desired]
                self.obs[layout.desired] = self._model.imagine(*goals, options["ahead"]).cpu()

    def step(self, action: np.ndarray) -> Step:
        layout, before = self.layout, self.obs
        step = self.inner_step(action)
        self.obs = step.next_obs.copy()
        if not self._is_imagined:
            return step
        self.obs[layout.desired] = before[layout.desired]
        info = self._task.info_fields.encode(step.info)[None]
        outcome = self.obs[None, layout.achieved], self.obs[None, layout.desired], info
        return step._replace(
            obs=before,
            next_obs=self.obs,
            reward=self._task.reward(*outcome).item(),
            info=step.info | {"is_success": self._task.reaches(*outcome).item()},
        )


@dataclass(frozen=True)
class CurriculumRules:
    """The settings of a goal curriculum: how often an episode keeps its real goal, and how the
    robot is tested before its goals move farther away.

    Each field copies the setting of `--alg=follow_object` that has the same name.
    """

    real_goal_share: float
    probe_steps: int
    probe_episodes: int
    probe_success: float


class CurriculumStage(OffPolicyStage):
    """The training stage in which a robot learns on a curriculum of ever farther goals. They lie up
    to `k_max` steps along the manipulated object's predicted path to the real goal.

    A probe is a set of noise-free episodes with goals `k_max` steps ahead, and `k_max` rises when
    enough of them succeed. Probes steer training, so `steps` counts theirs too. The budget counts
    the workers' steps alone.
    """

    saved = (*OffPolicyStage.saved, Inherited("k_max"))

    def __init__(
        self,
        job: Job,
        make_learner: MakeLearner,
        exploration: Exploration,
        model: TrajectoryModel,
        rules: CurriculumRules,
        shapers: Sequence[RewardShaper],
    ) -> None:
        task = job.envs.goal_task
        envs = job.envs.wrapped(lambda env: ImaginedGoalEnv(env, model, task), task)
        super().__init__(replace(job, envs=envs), make_learner, exploration, shapers=shapers)
        self._rules, self._horizon = rules, model.horizon
        self.k_max = 1

    def episode_options(self, worker: Worker[Any]) -> Options:
        if self.k_max >= self._horizon or worker.rng.random() < self._rules.real_goal_share:
            return None
        return {"ahead": int(worker.rng.integers(self.k_max)) + 1}

    def cycle(self, limit: int) -> None:
        interval = self._rules.probe_steps
        super().cycle(min(limit, interval - self.done % interval))
        if self.done % interval == 0 and self.k_max < self._horizon:
            with self.job.stopwatch.timing("env"):
                scores = self._probe()
            self.steps += round(scores["length"] * self._rules.probe_episodes)
            if scores["success_rate"] >= self._rules.probe_success:
                self.k_max += 1

    def warm_start(self, fork: Fork) -> list[str]:
        notes = super().warm_start(fork)
        self.k_max = min(self.k_max, self._horizon)
        return notes

    def statistics(self) -> dict[str, float]:
        return super().statistics() | {"k_max": self.k_max}

    def _probe(self) -> Scores:
        """Test the robot on the curriculum's farthest goals, and return mean scores. Collective."""
        job = self.job
        seed = episode_seed(seeded_rng(job.settings.seed, SeedDomain.PROBE, self.done))
        tester = replace(job.envs.tester, env=job.env, seed=seed, options={"ahead": self.k_max})
        return tester.evaluate(self.policy, self._rules.probe_episodes, job.world)
