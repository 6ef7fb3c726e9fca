"""The off-policy training loop: a fixed number of environment steps, then the updates now due."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mpirl.accel.backend import computing_with
from mpirl.engine.job import Job
from mpirl.engine.off_policy.learner import MakeLearner
from mpirl.engine.off_policy.replay_stage import ReplayStage
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import TASK, Fork
from mpirl.engine.workers import make_collector
from mpirl.envs.layers import package_of
from mpirl.envs.stepping import Options
from mpirl.nets.actor_critic import Actor
from mpirl.rollout.captured_actor import CapturedActor
from mpirl.rollout.collector import Collector
from mpirl.rollout.exploration import Exploration, Rngs, is_built_in
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.rollout.worker import Worker


class OffPolicyStage(ReplayStage):
    """Collects steps into the workers' replay buffers, and updates a learner from them.

    Its budget counts the steps of one worker. `make_learner` is called with the settings and a
    `Kit`, and `exploration` turns the learner's actor into the actions of training.
    """

    workers: list[Worker[Any]]
    collector: Collector[Any]

    def __init__(
        self,
        job: Job,
        make_learner: MakeLearner,
        exploration: Exploration,
        *,
        shapers: Sequence[RewardShaper] = (),
    ) -> None:
        super().__init__(job, make_learner, shapers)
        self.exploration = exploration
        self._captured_actor: CapturedActor | None = None
        self.worker_bytes = min(self.settings.buffer_size, self.budget) * self.replays.row_bytes
        if 0 < self.budget <= self.settings.start_steps:
            job.notes.append("the budget ends within start_steps, so nothing will be learned")

    def make_workers(self) -> list[Worker[Any]]:
        # A subclass may look at the workers between any two steps, so each has an environment.
        options = None if type(self) is OffPolicyStage else self.episode_options
        self.collector = make_collector(self.job, self.make_experience, options, self.shapers)
        return self.collector.workers

    def make_experience(self, index: int) -> Any:
        """Make the empty replay buffer of the worker with this index."""
        return self.replays.empty()

    def episode_options(self, worker: Worker[Any]) -> Options:
        """Return the options for the `reset` that begins a worker's next episode."""
        return None

    def cycle(self, limit: int) -> None:
        job, settings = self.job, self.settings
        count = min(settings.cycle_steps, limit)
        with job.stopwatch.timing("env"), computing_with(job.backend.in_float32()):
            self._renew_captured_actor()
            gained = self.collector.collect(count, self._next_actions)
            self.done -= count  # which rose with each step, for the schedules of exploration
        with job.stopwatch.timing("learn"):
            if self.count_steps(count, gained):
                pairs = zip(self.workers, gained.tolist(), strict=True)
                self.observe([worker.experience.latest(new, worker.rng) for worker, new in pairs])
            # The small term keeps a product such as 10 * 0.3 from falling below its integer.
            due = math.floor((self.done - settings.start_steps) * settings.updates_per_step + 1e-6)
            self.learn_until(due)

    @property
    def warming_up(self) -> bool:
        """Whether the workers are still within `start_steps`, and so act at random."""
        return self.done < self.settings.start_steps

    def act(self, rngs: Rngs) -> np.ndarray:
        """Return the next training action of each worker on this rank, random during warm-up."""
        if self.warming_up:
            return self.collector.random_actions(rngs)
        return self.explore(self.current_obs(), rngs)

    def explore(self, obs: Tensor, rngs: Rngs) -> np.ndarray:
        """Return the actor's exploring actions for raw observations."""
        if self._captured_actor is not None:
            return self.exploration(self._captured_actor, obs, rngs)
        return self.exploration(self.learner.actor, self.normalizer(obs), rngs)

    def current_obs(self) -> Tensor:
        """Return the raw observation of each hosted worker, shape [workers, size]."""
        return self.job.tensor(self.collector.obs())

    def warm_start(self, fork: Fork) -> list[str]:
        notes = super().warm_start(fork)
        if reason := self.why_not_inherit_buffers(fork):
            return [*notes, f"not kept, since {reason}: the buffers"]
        self.sparse &= fork.state.get("sparse", True)
        for worker in self.workers:
            offered = [old.get("experience") or {} for old in fork.workers_of(worker.index)]
            if note := worker.experience.inherit(offered):
                notes.append(note)
        return notes

    def why_not_inherit_buffers(self, fork: Fork) -> str | None:
        """Return why a forked run cannot reuse the old run's replay buffers, or None if it can."""
        return "the environment changed" if fork.changes(*TASK, "observation_origin") else None

    def _renew_captured_actor(self) -> None:
        """Let mpirl's own actors explore through graph capture. A user's may depend on anything."""
        actor, captured = self.learner.actor, self._captured_actor
        is_ours = all(package_of(type(module)) in ("mpirl", "torch") for module in actor.modules())
        if not (isinstance(actor, Actor) and is_ours and is_built_in(self.exploration)):
            self._captured_actor = None
        elif captured is not None and captured.actor is actor:
            captured.notice_changes()
        else:
            self._captured_actor = CapturedActor(self.normalizer, actor)

    def _next_actions(self, _: int) -> np.ndarray:
        actions = self.act(self._exploration_rngs())
        self.done += 1
        return actions

    def _exploration_rngs(self) -> Rngs:
        """Return the random generator of each worker's exploration noise for this step.

        With `noise_repeat`, they repeat their draws for so many steps.

        Those are seeded anew at each step, so they need no place in a checkpoint.
        """
        seed, repeat = self.settings.seed, self.settings.noise_repeat
        if repeat == 1:
            return self.rngs
        period = self.done // repeat
        return [seeded_rng(seed, SeedDomain.HELD_NOISE, index, period) for index in self.job.hosted]
