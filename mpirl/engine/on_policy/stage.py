"""The cycle of every on-policy algorithm: a rollout by each worker, then one improvement."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl import logger
from mpirl.accel.backend import computing_with
from mpirl.accel.capture import GraphCapture
from mpirl.datasets.episodes import VALUES_AT_ONCE
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.global_rngs import seeded_global_rngs
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.learner import LearnerStage, UpdateFacts
from mpirl.engine.network_checks import check_networks
from mpirl.engine.on_policy.learner import OnPolicyLearner, Rollout, RolloutBatch
from mpirl.engine.on_policy.memory import RolloutMemory
from mpirl.engine.on_policy.novelty import has_nothing_to_learn, with_novelty
from mpirl.engine.on_policy.store import RolloutStore, advantages, real_steps, transitions_of
from mpirl.engine.rewards import RawSteps, RewardShaper, shaped_rewards
from mpirl.engine.stage import TASK, learned
from mpirl.engine.workers import make_collector
from mpirl.errors import UsageError
from mpirl.memory import reserve
from mpirl.mpi import mpi_moments
from mpirl.nets.actor_critic import Critics
from mpirl.nets.batch_rows import BatchRows
from mpirl.nets.encoders import remembering_features
from mpirl.nets.normalizer import RunningMoments
from mpirl.nets.recurrent import RecurrentState, recurrence_of
from mpirl.nets.stochastic import StochasticActor
from mpirl.policy.policy import Policy
from mpirl.replay.buffer import Rows
from mpirl.rollout.collector import Collector
from mpirl.rollout.worker import Worker
from mpirl.settings.on_policy import MemorySettings, OnPolicySettings

REWARD_CLIP = 10.0  # of normalized rewards, as in baselines
# A policy explores no more below this share of a uniform choice's entropy, or this std of actions.
_LEAST_SHARE_OF_ENTROPY, _LEAST_STD = 0.1, 0.05


def _prepare_actor(actor: object, job: Job) -> None:
    """Require an actor that is a distribution, and keep it in eval mode for good.

    An update compares probabilities with those at the time of acting. In train mode, dropout or
    batch statistics would make them differ before any weight has changed.
    """
    if not isinstance(actor, StochasticActor):
        raise UsageError(
            "the actor of an on-policy learner must give a distribution: "
            "pass your module to kit.stochastic_actor(network=factory)"
        )
    actor.eval()
    if any(isinstance(module, nn.Dropout | nn.BatchNorm1d) for module in actor.modules()):
        job.notes.append(
            "the actor stays in eval mode, without dropout or batch statistics, "
            "since they would spoil the probability ratio"
        )


class OnPolicyStage(LearnerStage):
    """Collects a rollout with the present policy, and lets a learner improve the policy from it.

    Its budget counts the steps of one worker, and `updates` counts rollouts. `make_learner` is
    called with the settings and a `Kit`.
    """

    saved = (
        *LearnerStage.saved,
        learned("return_moments", unless_changed=TASK),
        "recent",
        "minibatch_updates",
        learned("has_seen_reward", unless_changed=TASK),
    )
    learner: OnPolicyLearner
    workers: list[Worker[RolloutStore]]
    collector: Collector[RolloutStore]

    def __init__(
        self,
        job: Job,
        make_learner: Callable[[Any, Kit], OnPolicyLearner],
        shapers: Sequence[RewardShaper] = (),
    ) -> None:
        self.settings = settings = job.settings_as(OnPolicySettings)
        nsteps = settings.nsteps
        budget = math.ceil(settings.num_timesteps / nsteps) * nsteps
        epoch_length = math.ceil(settings.epoch_steps / nsteps) * nsteps
        if budget != settings.num_timesteps:
            job.notes.append(
                f"num_timesteps is rounded up from {settings.num_timesteps} to {budget} "
                f"(whole rollouts of {nsteps})"
            )
        step_bytes = 1000 + 32 * job.env.layout.size  # with the copies that an update makes
        reserve(nsteps * step_bytes, "the rollouts", "lower --nsteps", workers=settings.workers)

        kit = Kit(job)
        with seeded_global_rngs(job):
            learner = make_learner(settings, kit)
        _prepare_actor(learner.actor, job)
        super().__init__(job, budget, epoch_length, learner, shapers)
        # A pass outside updates takes no more rows than this, which bounds convolutions' memory.
        self._rows_at_once = max(VALUES_AT_ONCE // job.env.layout.size, 1)
        reserve_batches(job, min(nsteps, self._rows_at_once), self.learner.actor, "--nsteps")
        self.normalizer, self.return_moments = kit.normalizer, RunningMoments(1)
        self._recurrence = recurrence_of(learner.actor)
        memory_size = self._recurrence.memory_size if self._recurrence else 0
        policy_state = RecurrentState(memory_size) if memory_size else None
        self.policy = Policy(self.normalizer, learner.actor, job.env.actions, policy_state)
        kit.require_networks_used()
        check_networks(job, self.policy, self.train_mode.modules)
        self.log_aliases = self.learner.log_aliases
        self.collector = make_collector(job, lambda _: RolloutStore(memory_size), shapers=shapers)
        self.workers = self.collector.workers
        self._rngs = [worker.rng for worker in self.workers]
        self.recent = np.zeros((0, 2))  # the returns and lengths of the latest episodes
        self.minibatch_updates = 0
        self.has_seen_reward = False
        self._memory: RolloutMemory | None = None  # of the rollout in progress
        self._actor_outputs = GraphCapture(self._compute_actor_outputs, watch_each_call=False)

    def cycle(self, limit: int) -> None:
        job = self.job
        with job.stopwatch.timing("env"), computing_with(job.backend.in_float32()):
            rollouts = self._collect()
        with job.stopwatch.timing("learn"), self.learning(self.minibatch_updates + 1) as history:
            seen = np.concatenate([transitions_of(steps)["obs"] for steps in rollouts])
            if is_first := self.normalizer.is_blank:
                self.normalizer.add(seen, job.world)
            rollout = self._with_advantages(
                self._with_learned_rewards(rollouts), was_blind=is_first
            )
            metrics = dict(self.learner.improve(rollout, self._take_update) or {})
            if not is_first:  # only now, so that the update saw what the policy saw when it acted
                self.normalizer.add(seen, job.world)
            self._gather_episodes()
        metrics |= {key: sum(values) / len(values) for key, values in history.items()}
        for key, value in metrics.items():
            logger.logkv_mean(key, value, len(self.workers))
        self.updates += 1
        self.count_steps(self.settings.nsteps, real_steps(rollouts).sum(axis=1))

    def statistics(self) -> dict[str, float]:
        values = super().statistics() | {"train/worker_steps": self.done}
        if len(self.recent):
            values["train/recent_return"], values["train/recent_length"] = self.recent.mean(axis=0)
        return values

    def why_not_learning(self, row: Mapping[str, float]) -> str | None:
        entropy = row.get("loss/policy_entropy", row.get("entropy"))
        actions = self.job.env.actions.size
        if self.job.env.layout.mask is not None:
            return None  # few actions may be allowed
        if self.job.is_discrete:
            least = _LEAST_SHARE_OF_ENTROPY * math.log(actions)
        else:
            least = actions * math.log(_LEAST_STD * math.sqrt(2 * math.pi * math.e))
        if entropy is not None and entropy < least:
            return f"the entropy collapsed, to {entropy:.3g}, so the policy no longer explores"
        return None

    def rows_of(self, batch: RolloutBatch) -> BatchRows:
        return BatchRows(len(batch.obs), self._rngs, True, sequence_length=batch.sequence_length)

    def _take_update(self, batch: RolloutBatch) -> dict[str, float]:
        self.minibatch_updates += 1
        facts = UpdateFacts(self.minibatch_updates, self.done / self.budget)
        return self.update(replace(batch, facts=facts))

    def _compute_actor_outputs(self, given: Tensor) -> Tensor:
        """Return the actor's outputs for raw observations.

        For a recurrent actor, the memory follows in each row, of the inputs and of the result.
        """
        if self._recurrence is None:
            return self.learner.actor.outputs(self.normalizer(given))
        obs, memory = given.split([self.normalizer.layout.size, self._recurrence.memory_size], 1)
        rows = self._recurrence.rows(self.normalizer(obs), memory)
        with remembering_features():
            outputs = self.learner.actor.outputs(rows), self._recurrence.next_memory(rows)
        return torch.cat(outputs, dim=1)

    def _collect(self) -> list[Rows]:
        """Collect a rollout with each worker on this rank, and return the rollouts."""
        actor, workers = self.learner.actor, self.workers
        for worker in workers:
            worker.log.ended = []
        noise = np.stack([actor.noise(w.rng, self.settings.nsteps) for w in workers], axis=1)

        # Observations in unknown units would mislead a new policy, so at first it acts blindly.
        is_blind = self.normalizer.is_blank
        self._memory = memory = (
            RolloutMemory(self._recurrence, self.collector) if self._recurrence else None
        )
        actions = self.job.env.actions.size

        def act(step: int) -> np.ndarray:
            obs = self.collector.obs()
            if is_blind:
                obs = self.normalizer.blinded(obs)
            if memory:
                obs = np.hstack([obs, memory.before_step()])
            outputs = self._actor_outputs(self.job.tensor(obs)).cpu().numpy()
            if memory:
                memory.after_step(outputs[:, actions:])
            return actor.draw(outputs[:, :actions], noise[step])

        self._actor_outputs.check_again()  # the learner's code has run since the last rollout
        self.collector.collect(self.settings.nsteps, act)
        return [worker.experience.take() for worker in workers]

    def _with_learned_rewards(self, rollouts: list[Rows]) -> list[Rows]:
        """Return the rollouts with shaped, normalized and scaled rewards. Collective."""
        settings, rewards = self.settings, self._shape_rewards(rollouts)
        if settings.normalize_rewards:
            returns = [
                worker.experience.discounted_returns(reward, steps["last"], settings.gamma)
                for worker, steps, reward in zip(self.workers, rollouts, rewards, strict=True)
            ]
            is_real = real_steps(rollouts)
            self.return_moments.add(np.array(returns)[is_real, None], self.job.world)
            std = self.return_moments.variance.sqrt().item() or 1.0
            rewards = (rewards / std).clip(-REWARD_CLIP, REWARD_CLIP)
        self.has_seen_reward |= any(self.job.world.allgather(bool(rewards.any())))
        may_seek = settings.seek_novelty and not self.shapers  # those explore in their own way
        if may_seek and has_nothing_to_learn(
            self.job, rollouts, rewards, has_seen_reward=self.has_seen_reward
        ):
            rewards = with_novelty(self.job, rollouts, rewards, self.normalizer)
        pairs = zip(rollouts, rewards * settings.reward_scale, strict=True)
        return [steps | {"reward": reward} for steps, reward in pairs]

    def _shape_rewards(self, rollouts: list[Rows]) -> np.ndarray:
        """Return the rollouts' rewards [workers, steps] after shaping, as by a curiosity bonus.

        The reward shapers then learn from the rollouts. Collective.
        """
        columns = self.job.columns(rollouts, "obs", "action", "reward", "next_obs", "last")
        obs, action, reward, next_obs, last = columns
        steps = RawSteps(obs, action, reward, next_obs, last.view(len(rollouts), -1))
        with torch.no_grad():
            reward = shaped_rewards(self.shapers, steps)
        for shaper in self.shapers:
            shaper.observe([*map(transitions_of, rollouts)])
        is_real = real_steps(rollouts)
        return reward.view(len(rollouts), -1).cpu().numpy() * is_real

    @torch.no_grad()
    def _with_advantages(self, rollouts: list[Rows], *, was_blind: bool = False) -> Rollout:
        """Add values, advantages, targets and log-probabilities to the rollouts. Collective."""
        job, settings, actor, critic = (
            self.job,
            self.settings,
            self.learner.actor,
            self.learner.critic,
        )
        by_worker = len(rollouts), -1
        obs, action, next_obs = job.columns(rollouts, "obs", "action", "next_obs")
        obs, next_obs = self.normalizer(obs), self.normalizer(next_obs)
        if self._memory is not None:
            if was_blind:
                self._memory.recompute(obs.unflatten(0, by_worker))
            obs, next_obs = self._memory.finish(obs, next_obs)
        value_of = critic.first if isinstance(critic, Critics) else critic
        values, next_values, heads = [], [], []
        parts = (each.split(self._rows_at_once) for each in (obs, next_obs))
        for before, after in zip(*parts, strict=True):
            with remembering_features():
                values.append(value_of(before).reshape(len(before)))
                heads.append(actor.head(before))
            next_values.append(value_of(after).reshape(len(after)))
        value, next_value = (
            torch.cat(v).view(by_worker).cpu().numpy() for v in (values, next_values)
        )
        each = zip(rollouts, value, next_value, strict=True)
        advantage = np.stack([advantages(*parts, settings.gamma, settings.lam) for parts in each])
        is_real = real_steps(rollouts)
        target = advantage * is_real + value  # so a step that was only a reset teaches nothing

        both = np.stack([advantage[is_real], target[is_real]], axis=1)
        (advantage_mean, _), (advantage_std, target_std), _ = mpi_moments(both, comm=job.world)
        if target_std > 0:
            logger.logkv_mean("train/explained_variance", 1 - (advantage_std / target_std) ** 2)
        standardized = np.where(is_real, (advantage - advantage_mean) / (advantage_std + 1e-8), 0)
        columns = {
            "obs": obs.unflatten(0, by_worker),
            "action": action.unflatten(0, by_worker),
            "log_prob": actor.log_prob(torch.cat(heads), action).unflatten(0, by_worker),
            "value": job.tensor(value),
            "advantage": job.tensor(standardized.astype(np.float32)),
            "target": job.tensor(target),
        }
        length = job.settings_as(MemorySettings).sequence_length if self._memory else 1
        return Rollout(columns, self._rngs, length)

    def _gather_episodes(self) -> None:
        """Gather the returns and lengths of all ranks' new episodes for the log. Collective."""
        mine = [episode for worker in self.workers for episode in worker.log.ended or ()]
        ended = [episode for part in self.job.world.allgather(mine) for episode in part]
        logger.logkv("train/rollout_episodes", len(ended))
        self.recent = np.vstack([self.recent, *ended])[-self.learner.recent_episodes :]
