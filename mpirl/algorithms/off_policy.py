"""The cycle of every off-policy algorithm: a fixed number of steps, then the updates now due."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpirl import logger
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Learner
from mpirl.algorithms.stage import Stage
from mpirl.algorithms.updater import Updater
from mpirl.envs.stepping import Step
from mpirl.errors import TrainingError, UsageError
from mpirl.mpi.watchdog import beat
from mpirl.nets.actor_critic import Actor
from mpirl.nets.arithmetic import computing_with
from mpirl.nets.normalizer import InputRules, Normalizer, RunningMoments
from mpirl.nets.policy import Policy
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.mirrors import fitting
from mpirl.replay.replay import Replay
from mpirl.replay.samplers import HindsightSampler, UniformSampler
from mpirl.replay.sizing import require_memory
from mpirl.rewards.shaping import TASK_REWARD, Rewards
from mpirl.rollout.evaluation import Scores
from mpirl.rollout.exploration import Exploration, Streams, uniform_actions
from mpirl.rollout.streams import Purpose, stream
from mpirl.rollout.worker import Worker
from mpirl.settings import OffPolicySettings
from mpirl.state import State, adopt_if_fits

SMALL_BATCH = 32  # below it, the fixed costs of an update outweigh its products
VALUES_SAMPLED_AT_ONCE = 2**19  # of observations, over all workers; keeps batches in the cache


class OffPolicyStage(Stage):
    """Its unit is one step of every worker. `make_learner` is called with (settings, kit)."""

    saved = (*Stage.saved, "learner", "normalizer", "reward_moments", "sparse")
    workers: list[Worker[Replay]]

    def __init__(
        self,
        job: Job,
        make_learner: Callable[[Any, Kit], Learner],
        exploration: Exploration,
        *,
        rewards: Rewards = TASK_REWARD,
    ) -> None:
        settings = job.settings
        assert isinstance(settings, OffPolicySettings)
        super().__init__(job, settings.num_timesteps, settings.epoch_steps)
        self.settings, self.exploration, self.rewards = settings, exploration, rewards
        if (
            settings.relative_goals or not settings.observe_achieved_goal
        ) and not job.env.layout.goal_size:
            raise UsageError(
                "relative_goals and observe_achieved_goal need an environment with goals"
            )
        if 0 < self.budget <= settings.start_steps:
            job.notes.append("the budget ends within start_steps, so nothing will be learned")
        if job.world.size > 1 and len(job.hosted) * settings.batch_size < SMALL_BATCH:
            job.notes.append(
                f"with under {SMALL_BATCH} samples per rank, updates hardly gain from more ranks: "
                "raise total_batch_size and lower total_updates_per_step"
            )

        widths = self._make_sampler().widths(job.env.layout.size, job.env.actions.size)
        row_bytes = ReplayBuffer.row_bytes(widths)
        require_memory(settings.buffer_size * row_bytes, settings.workers, job.world)
        self.worker_bytes = min(settings.buffer_size, self.budget) * row_bytes
        mirrors = fitting(settings.mirrors, job.env.layout, job.env.actions.size)
        if len(mirrors) < len(settings.mirrors):
            job.notes.append("mirrors whose sizes are not this environment's are left out")
        self.workers = job.make_workers(
            lambda: Replay(
                ReplayBuffer(settings.buffer_size, widths), self._make_sampler(), mirrors
            )
        )
        self.streams = [worker.rng for worker in self.workers]

        self.normalizer = Normalizer(job.env.layout, InputRules.of(settings)).to(job.device)
        self.reward_moments = RunningMoments(1)
        self.sparse = True  # until a reward is neither -1 nor 0
        self.learner = make_learner(settings, Kit(job, settings, self.normalizer.size))
        self._update = Updater(self.learner)
        self.policy = Policy(self.normalizer, self.learner.tested_actor(), job.env.actions)

    def saved_names(self) -> tuple[str, ...]:
        return (*self.saved, "rewards") if self.rewards.saved else self.saved

    def write_files(self, folder: Path) -> None:
        self.rewards.write_files(folder)

    def cycle(self, limit: int) -> None:
        settings = self.settings
        count = min(settings.cycle_steps, limit)
        with self.job.timing("env"), computing_with(self.job.arithmetic.in_float32()):
            self._collect(count)
        with self.job.timing("learn"):
            self._update_moments(count)
            # The small term keeps a product such as 10 * 0.3 from falling below its integer.
            due = math.floor((self.done - settings.start_steps) * settings.updates_per_step + 1e-6)
            try:
                self._learn(due - self.updates)
            except TrainingError as error:
                raise TrainingError(f"{error}, at step {self.steps}") from error

    @torch.no_grad()
    def score(self, episode: list[Step]) -> Scores:
        obs = self.job.tensor(np.stack([step.obs for step in episode]))
        action = self.job.tensor(np.stack([step.action for step in episode]))
        value = self.learner.value(self.normalizer(obs), action)
        return super().score(episode) | ({} if value is None else {"mean_Q": value.mean().item()})

    def statistics(self) -> dict[str, float]:
        return super().statistics() | self.normalizer.statistics()

    def start_from_policy(self, policy: Policy) -> None:
        self.normalizer.load_state_dict(policy.normalizer.state_dict())
        for part in vars(self.learner).values():
            if isinstance(part, Actor):  # the target too
                part.load_state_dict(policy.actor.state_dict())

    def adopt(
        self,
        shared: State,
        inherited: Callable[[int], Iterable[State]],
        changed: Collection[str],
    ) -> list[str]:
        notes = []
        if "relative_goals" in changed or "normalize_observations" in changed:
            notes.append("not kept, since their inputs changed: the networks and the normalizer")
        else:
            misfits = adopt_if_fits(self.learner, self.learner.saved_names(), shared["learner"])
            misfits += adopt_if_fits(self, ("normalizer", "reward_moments"), shared)
            if misfits:
                notes.append(f"not kept, since the shapes differ: {', '.join(misfits)}")
        if "env" in changed or "env_kwargs" in changed:
            return [*notes, "not kept, since the environment changed: the buffers"]
        self.sparse = shared["sparse"]
        for worker in self.workers:
            buffer, offered = worker.memory.buffer, 0
            for state in inherited(worker.index):
                old = state["memory"]["buffer"]
                if old["widths"] != buffer.widths:
                    return [*notes, "not kept, since their columns changed: the buffers"]
                buffer.absorb(old)
                offered += len(old["table"])
            if offered > len(buffer):
                notes.append("not kept, since buffer_size is too small: the oldest transitions")
        return notes

    def _make_sampler(self) -> UniformSampler:
        settings = self.settings
        if settings.replay_strategy == "none":
            return UniformSampler()
        return HindsightSampler(
            self.job.goal_task,
            settings.replay_strategy,
            settings.replay_k,
            moving_share=settings.moving_share,
            other_goal_share=settings.other_goal_share,
            frontier_share=settings.frontier_share,
            goal_noise=settings.goal_noise,
        )

    def _noise_streams(self) -> Streams:
        """Seeded anew at each step, they repeat their draws and need no place in a checkpoint."""
        seed, repeat = self.settings.seed, self.settings.noise_repeat
        if repeat == 1:
            return self.streams
        return [stream(seed, Purpose.HELD_NOISE, i, self.done // repeat) for i in self.job.hosted]

    @torch.no_grad()
    def _collect(self, count: int) -> None:
        for _ in range(count):
            streams = self._noise_streams()
            if self.done < self.settings.start_steps:
                actions = uniform_actions(streams, self.job.env.actions.size)
            else:
                obs = self.job.tensor(np.stack([worker.env.obs for worker in self.workers]))
                actions = self.exploration(self.learner.actor, self.normalizer(obs), streams)
            for worker, action in zip(self.workers, actions, strict=True):
                worker.step(action)
            self.done += 1
        self.steps = self.done * self.settings.workers

    def _update_moments(self, count: int) -> None:
        """Collective."""
        latest = [worker.memory.latest(count, worker.rng) for worker in self.workers]
        self.normalizer.add(np.concatenate([rows["obs"] for rows in latest]), self.job.world)
        rewards = np.concatenate([rows["reward"] for rows in latest])
        if self.settings.normalize_rewards:
            self.reward_moments.add(rewards, self.job.world)
        if self.sparse:
            mine = np.array([((rewards == 0) | (rewards == -1)).all()], dtype=np.int8)
            self.sparse = bool(self.job.world.allreduce(mine, "min").item())

    def _learn(self, updates: int) -> None:
        """Collective."""
        history: defaultdict[str, list[Any]] = defaultdict(list)
        # The optimizer reports what is not finite.
        with computing_with(self.job.arithmetic), np.errstate(all="ignore"):
            for batch in self._batches(updates):
                for key, value in self._update(batch).items():
                    history[key].append(value)
                beat()
        for key, values in history.items():
            mean, weight = float(sum(values)) / len(values), len(values) * len(self.workers)
            logger.logkv_mean(self.job.prefix + key, mean, weight)

    def _batches(self, count: int) -> Iterator[Batch]:
        """Samples and normalizes for many updates at once, since the buffers stand still."""
        settings, size = self.settings, self.settings.batch_size
        values_per_update = size * settings.workers * self.job.env.layout.size
        most = max(1, VALUES_SAMPLED_AT_ONCE // values_per_update)
        unit = settings.reward_scale
        if settings.normalize_rewards:
            unit /= self.reward_moments.root_mean_square()
        for first in range(0, count, most):
            updates = min(most, count - first)
            drawn = [worker.memory.sample(updates * size, worker.rng) for worker in self.workers]
            obs, action, reward, next_obs, terminated = (
                self.job.tensor(
                    np.hstack([rows[name].reshape(updates, size, -1) for rows in drawn])
                )
                for name in ("obs", "action", "reward", "next_obs", "terminated")
            )
            reward = self.rewards(obs.flatten(0, 1), next_obs.flatten(0, 1), reward.flatten())
            for parts in zip(
                self.normalizer(obs),
                action,
                reward.unflatten(-1, (updates, -1)).movedim(-2, 0) * unit,
                self.normalizer(next_obs),
                terminated.squeeze(-1).bool(),
                strict=True,
            ):
                self.updates += 1
                yield Batch(*parts, self.updates, unit, self.sparse, self.streams)
