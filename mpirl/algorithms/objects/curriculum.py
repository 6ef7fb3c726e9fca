"""The progressive curriculum: goals move out along the object's path as the robot gets better."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mpirl.accel.backend import TORCH, computing_with
from mpirl.engine.job import Job
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import Fork
from mpirl.envs.goals import GoalTask
from mpirl.envs.stepping import FlatEnv, FlatWrapper, Options, Step
from mpirl.nets.models.trajectories import TrajectoryModel
from mpirl.rollout.episodes import Scores
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng
from mpirl.rollout.worker import Worker
from mpirl.storage.state import Inherited


class ImaginedGoalEnv(FlatWrapper):
    """With the option `ahead`, the goal is where the object would be after so many steps."""

    def __init__(self, inner: FlatEnv, model: TrajectoryModel, task: GoalTask) -> None:
        super().__init__(inner, inner.layout)
        self._model, self._task = model, task

    def reset(self, seed: int, options: Options = None) -> None:
        self.inner.reset(seed)
        self.obs, self._is_imagined, layout = self.inner.obs.copy(), bool(options), self.layout
        if options:
            obs = torch.from_numpy(self.obs[None]).to(self._model.scale.device)
            with torch.no_grad(), computing_with(TORCH):
                goals = obs[:, layout.achieved], obs[:, layout.desired]
                self.obs[layout.desired] = self._model.imagine(*goals, options["ahead"]).cpu()

    def step(self, action: np.ndarray) -> Step:
        before, step, layout = self.obs, self.inner_step(action), self.layout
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


class CurriculumStage(OffPolicyStage):
    """The robot's stage, in which probes decide how far along the path its goals may lie.

    The probes steer training, so `steps` counts theirs too. The budget is the workers' alone.
    """

    saved = (*OffPolicyStage.saved, Inherited("k_max"))

    def __init__(
        self, job: Job, learner: Any, model: TrajectoryModel, shapers: Sequence[RewardShaper]
    ) -> None:
        settings: Any = job.settings
        task = job.envs.goal_task
        job = replace(
            job, envs=job.envs.wrapped(lambda env: ImaginedGoalEnv(env, model, task), task)
        )
        super().__init__(job, learner, settings.exploration(), shapers=shapers)
        self._rules, self._horizon, self.k_max = settings, model.horizon, 1

    def episode_options(self, worker: Worker[Any]) -> Options:
        if self.k_max >= self._horizon or worker.rng.random() < self._rules.real_goal_share:
            return None
        return {"ahead": int(worker.rng.integers(self.k_max)) + 1}

    def cycle(self, limit: int) -> None:
        interval = self._rules.probe_steps
        steps_of_probes = self.steps - self.done * self.settings.workers
        super().cycle(min(limit, interval - self.done % interval))
        self.steps += steps_of_probes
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
        """The mean scores of fresh episodes whose goal is `k_max` steps ahead. Collective."""
        job = self.job
        seed = episode_seed(seeded_rng(job.settings.seed, SeedDomain.PROBE, self.done))
        tester = replace(job.envs.tester, env=job.env, seed=seed, options={"ahead": self.k_max})
        return tester.evaluate(self.policy, self._rules.probe_episodes, job.world)
