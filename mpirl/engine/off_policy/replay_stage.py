"""The part of off-policy training that samples the replay buffers and runs gradient updates."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from mpirl import logger
from mpirl.datasets.episodes import VALUES_AT_ONCE
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.global_rngs import seeded_global_rngs
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.learner import LearnerStage, UpdateFacts
from mpirl.engine.network_checks import check_networks
from mpirl.engine.off_policy.batch import Batch
from mpirl.engine.off_policy.batch_sampler import BatchSampler, RewardUnits
from mpirl.engine.off_policy.learner import Learner, MakeLearner
from mpirl.engine.off_policy.replay_factory import ReplayFactory
from mpirl.engine.off_policy.return_range import ReturnRange
from mpirl.engine.off_policy.symptoms import goal_stays_put, values_diverged
from mpirl.engine.rewards import TRANSFORMS, RewardShaper
from mpirl.engine.stage import TASK, learned
from mpirl.envs.stepping import Step
from mpirl.errors import TrainingError, UsageError
from mpirl.nets.actor_critic import Actor
from mpirl.nets.batch_rows import BatchRows
from mpirl.nets.normalizer import RunningMoments
from mpirl.policy.policy import Policy
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.replay import Replay
from mpirl.rollout.episodes import Scores
from mpirl.rollout.worker import WorkerState
from mpirl.settings.replay import ReplaySettings
from mpirl.storage.state import Declaration

_SMALL_BATCH = 32  # below it, the fixed costs of an update outweigh its products


class ReplayStage(LearnerStage):
    """The base of training stages that learn from replay buffers. Subclasses fill the buffers."""

    saved = (*LearnerStage.saved, learned("reward_moments", unless_changed=TASK), "sparse")
    learner: Learner
    policy: Policy

    def __init__(
        self,
        job: Job,
        make_learner: MakeLearner,
        shapers: Sequence[RewardShaper] = (),
    ) -> None:
        """Build the learner, the policy and the workers' replay buffers for off-policy training."""
        self.settings = settings = job.settings_as(ReplaySettings)
        if settings.n_step > 1 and shapers:
            raise UsageError("n_step must be 1, since the auxiliary reward is that of one step")
        kit = Kit(job)
        with seeded_global_rngs(job):
            learner = make_learner(settings, kit)
        super().__init__(job, settings.num_timesteps, settings.epoch_steps, learner, shapers)
        self._check_batch_size()

        self.normalizer, self.reward_moments = kit.normalizer, RunningMoments(1)
        # That of the class, since a learner may keep a statistic of its own under this name.
        self._largest_return = type(learner).largest_return
        self.return_range = ReturnRange(job) if self._largest_return else None
        self._normalizes_rewards = settings.normalize_rewards and not self.return_range
        tested, policy_state = job.envs.tester.env, learner.policy_state() or job.envs.augmenter
        self.policy = Policy(
            self.normalizer, learner.tested_actor(), tested.actions, policy_state, tested.layout
        )
        kit.require_networks_used()
        check_networks(job, self.policy, self.train_mode.modules)

        self.replays = ReplayFactory(job, learner.sample_contents)
        self.demo_data = self.replays.demo_data
        self.saw_demos = False  # whether they have entered the statistics
        self.sparse = not self.demo_data or self.demo_data.sparse  # till a reward is not -1 or 0
        self.workers = self.make_workers()
        self.rngs = [worker.rng for worker in self.workers]
        self._sampler = BatchSampler(job, self.workers, self.normalizer, shapers, learner)

    @abstractmethod
    def make_workers(self) -> Sequence[WorkerState[Any]]:
        """Make this rank's workers, each with a replay buffer from `self.replays`."""

    def declared_state(self) -> Declaration:
        declared = super().declared_state()
        if self.return_range:
            declared = (*declared, learned("return_range", by_part=True))
        return (*declared, "demo_data", "saw_demos") if self.demo_data else declared

    def rows_of(self, batch: Batch) -> BatchRows:
        return BatchRows(len(batch.obs), batch.rngs, False, self.job.mean_over_workers)

    def batches(self, numbers: range, *, anneal: bool = True) -> Iterator[Batch]:
        """Yield a replay batch for each gradient update in the range `numbers`. Collective."""
        facts = UpdateFacts(progress=self.done / max(self.budget, 1), sparse_rewards=self.sparse)
        return self._sampler.batches(numbers, facts, self._reward_units(), anneal=anneal)

    def _reward_units(self) -> RewardUnits:
        scale = self.settings.reward_scale
        if self.return_range and self._largest_return:
            scale *= self._largest_return / (self.return_range.largest or 1.0)
        typical = self._typical_reward()
        return RewardUnits(scale / typical, typical)

    def _typical_reward(self) -> float:
        """Return the size by which rewards are normalized, or 1 if they are not."""
        return self.reward_moments.root_mean_square() if self._normalizes_rewards else 1.0

    def learn(self, numbers: range, log_prefix: str, *, anneal: bool = True) -> None:
        """Run the gradient updates in the range `numbers`, and log mean metrics. Collective."""
        self._observe_demonstrations()
        if not numbers:
            return
        try:
            with self.learning(numbers.start) as metrics:
                for batch in self.batches(numbers, anneal=anneal):
                    self.update(batch)
        except TrainingError as error:
            raise TrainingError(f"{error}, at step {self.steps}") from error
        for key, values in metrics.items():
            weight = len(values) * len(self.workers)
            logger.logkv_mean(log_prefix + key, sum(values) / len(values), weight)

    def learn_until(self, updates: int) -> None:
        """Run gradient updates until their total count reaches `updates`. Collective."""
        self.learn(range(self.updates + 1, updates + 1), self.job.prefix)
        self.updates = max(self.updates, updates)

    def observe(self, new_steps: Sequence[Rows]) -> None:
        """Update the observation and reward statistics from new transitions. Collective.

        `new_steps` holds those of each worker on this rank.
        """
        world = self.job.world
        obs = np.concatenate([rows["obs"] for rows in new_steps])
        self.normalizer.add(obs, world)
        self.learner.observe(obs)
        for shaper in self.shapers:
            shaper.observe(new_steps)
        rewards = np.concatenate([rows["reward"] for rows in new_steps])
        if self.return_range:
            by_worker = [self._transformed(rows["reward"]) for rows in new_steps]
            self.return_range.add(by_worker, [rows["terminated"] for rows in new_steps])
        if self._normalizes_rewards:
            # Without the zeros, a reward that is rare keeps its size, however rare it is.
            rewards = self._transformed(rewards)
            self.reward_moments.add(rewards[rewards != 0, None], world)
        if self.sparse:
            is_cost = np.isclose(rewards, -self._typical_reward(), rtol=1e-6, atol=0)
            mine = np.array([((rewards == 0) | is_cost).all()], dtype=np.int8)
            self.sparse = bool(world.allreduce(mine, "min").item())

    def _transformed(self, rewards: np.ndarray) -> np.ndarray:
        return TRANSFORMS[self.settings.reward_transform](torch.from_numpy(rewards)).numpy()

    def observe_stored(self, parts: Sequence[tuple[ReplayBuffer, range]]) -> None:
        """Update the normalization statistics from buffers, subsampled evenly to bound memory.

        `parts` holds a buffer and the ids of transitions in it for each hosted worker. Collective.
        """
        most = max(1, VALUES_AT_ONCE // self.job.env.layout.size // self.settings.workers)
        drawn = []
        for worker, (buffer, ids) in zip(self.workers, parts, strict=True):
            spread = np.array(ids[:: len(ids) // most + 1], dtype=np.int64)
            drawn.append(worker.experience.read(buffer, spread, worker.rng))
        self.observe(drawn)

    @torch.no_grad()
    def score(self, steps: list[Step]) -> Scores:
        if self.policy.policy_state is not None:
            return {}  # the critic would need that state too
        obs = self.job.tensor(np.stack([step.obs for step in steps]))
        action = self.job.tensor(np.stack([step.action for step in steps]))
        value = self.learner.value(self.normalizer(obs), action)
        return {} if value is None else {"mean_Q": value.mean().item()}

    def why_not_learning(self, row: Mapping[str, float]) -> str | None:
        replays = [w.experience for w in self.workers if isinstance(w.experience, Replay)]
        world, gamma = self.job.world, self.settings.gamma
        per_reward = self._reward_units().reward_unit / (1 - gamma) if gamma < 1 else 0.0
        diverged = values_diverged(replays, world, row.get("test/mean_Q", 0.0), per_reward)
        return diverged or goal_stays_put(replays, world)

    def start_from_policy(self, policy: Policy) -> None:
        parts = vars(self.learner).values()
        actor_and_targets = [part for part in parts if _is_copy_of(part, self.learner.actor)]
        super().start_from_policy(policy)
        for part in actor_and_targets:
            part.load_state_dict(policy.actor.state_dict())

    def _observe_demonstrations(self) -> None:
        """Add the demonstrations to the normalization statistics, before the first update.

        Collective.
        """
        demos, workers = self.replays.demos, self.settings.workers
        if demos and not self.saw_demos:
            self.saw_demos = True
            shares = [range(worker.index, len(demos), workers) for worker in self.workers]
            self.observe_stored([(demos, share) for share in shares])

    def _check_batch_size(self) -> None:
        job, settings = self.job, self.settings
        flags = f"the batch size of the stage {job.name}" if job.name else "--batch_size"
        if settings.n_step > 1:
            flags += " or --n_step"
        reserve_batches(job, settings.batch_size, self.learner, flags, steps=settings.n_step)
        if job.world.size > 1 and len(job.hosted) * settings.batch_size < _SMALL_BATCH:
            job.notes.append(
                f"with under {_SMALL_BATCH} samples per rank, updates hardly gain from more ranks: "
                "raise total_batch_size and lower total_updates_per_step"
            )


def _is_copy_of(part: object, actor: nn.Module) -> bool:
    """Tell whether a learner's attribute is its actor, or a copy of it such as a target network."""
    if not isinstance(part, nn.Module) or type(part) is not type(actor):
        return False
    if isinstance(part, Actor) and isinstance(actor, Actor):
        return part.describe() == actor.describe()
    # A critic may be of the same plain class, so only equal weights tell a copy.
    theirs, ours = part.state_dict(), actor.state_dict()
    return theirs.keys() == ours.keys() and all(torch.equal(theirs[key], ours[key]) for key in ours)
