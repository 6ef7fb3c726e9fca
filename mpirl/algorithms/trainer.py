"""The learning half of an off-policy algorithm: from the workers' memories to updates."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from mpirl import logger
from mpirl.algorithms.batch_memory import reserve_batches
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Learner
from mpirl.algorithms.memories import Memories
from mpirl.algorithms.stage import adopt_learner
from mpirl.algorithms.updater import Updater
from mpirl.datasets.episodes import VALUES_AT_ONCE
from mpirl.envs.stepping import Step
from mpirl.errors import UsageError
from mpirl.mpi.progress import heartbeat
from mpirl.nets.actor_critic import Actor
from mpirl.nets.arithmetic import computing_with
from mpirl.nets.normalizer import RunningMoments
from mpirl.nets.policy import Policy
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.replay import Replay, demo_rows
from mpirl.rewards.shaping import TASK_REWARD, TRANSFORMS, Rewards
from mpirl.rollout.episodes import Scores
from mpirl.settings.replay import ReplaySettings
from mpirl.state import State, Stateful

SMALL_BATCH = 32  # below it, the fixed costs of an update outweigh its products
VALUES_SAMPLED_AT_ONCE = 2**19  # of observations, over all workers; keeps batches in the cache
STEPS_AHEAD_AT_ONCE = 16  # for each of those; a longer n_step samples for fewer updates at once
_SAMPLERS_OWN = {"number", "relabelled", "failed", "info"}  # columns that no learner reads


class Reader(Protocol):
    """A worker, as far as learning goes."""

    index: int
    memory: Replay
    rng: np.random.Generator


class Trainer(Stateful):
    """`make_learner` is called with (settings, kit). A stage gives it its `readers`."""

    readers: Sequence[Reader]

    def __init__(
        self,
        job: Job,
        make_learner: Callable[[Any, Kit], Learner],
        rewards: Rewards = TASK_REWARD,
        *,
        images: bool = False,
    ) -> None:
        """With `images`, the networks take pixels as they are, and buffers store them as such."""
        settings = job.settings
        assert isinstance(settings, ReplaySettings)
        self.job, self.settings, self.rewards = job, settings, rewards
        if job.world.size > 1 and len(job.hosted) * settings.batch_size < SMALL_BATCH:
            job.notes.append(
                f"with under {SMALL_BATCH} samples per rank, updates hardly gain from more ranks: "
                "raise total_batch_size and lower total_updates_per_step"
            )
        if settings.n_step > 1 and rewards is not TASK_REWARD:
            raise UsageError("n_step must be 1, since the auxiliary reward is that of one step")
        self.normalizer = job.make_normalizer(standardize=not images)
        self.reward_moments = RunningMoments(1)
        kit = Kit(job, settings, self.normalizer.size)
        kit.normalizer = self.normalizer
        self.learner = make_learner(settings, kit)
        self._update = Updater(self.learner)
        flags = f"the batch size of the stage {job.name}" if job.name else "--batch_size"
        flags += " or --n_step" if settings.n_step > 1 else ""
        reserve_batches(job, settings.batch_size, self.learner, flags, steps=settings.n_step)

        self.memories = Memories(job, settings, self.learner, frames=images)
        self.demo_data = self.memories.demo_data
        self.sparse = not self.demo_data or self.demo_data.sparse  # till a reward is not -1 or 0
        self.saw_demos = False

    def saved_names(self) -> tuple[str, ...]:
        names = ["learner", "normalizer", "reward_moments", "sparse"]
        names += ["rewards"] if self.rewards.saved else []
        return (*names, "demo_data", "saw_demos") if self.demo_data else tuple(names)

    def observe(self, drawn: list[Rows]) -> None:
        """Bring new transitions into the statistics. Collective."""
        world = self.job.world
        obs = np.concatenate([rows["obs"] for rows in drawn])
        self.normalizer.add(obs, world)
        self.learner.observe(obs)
        rewards = np.concatenate([rows["reward"] for rows in drawn])
        if self.settings.normalize_rewards:
            self.reward_moments.add(self._transformed(torch.from_numpy(rewards)).numpy(), world)
        if self.sparse:
            mine = np.array([((rewards == 0) | (rewards == -1)).all()], dtype=np.int8)
            self.sparse = bool(world.allreduce(mine, "min").item())

    def observe_stored(self, parts: Sequence[tuple[ReplayBuffer, range]]) -> None:
        """Of each reader's part, as many evenly spread rows as memory allows. Collective."""
        most = max(1, VALUES_AT_ONCE // self.job.env.layout.size // self.settings.workers)
        drawn = []
        for reader, (buffer, numbers) in zip(self.readers, parts, strict=True):
            spread = np.array(numbers[:: len(numbers) // most + 1], dtype=np.int64)
            drawn.append(reader.memory.read(buffer, spread, reader.rng))
        self.observe(drawn)

    def learn(self, numbers: range, prefix: str, *, anneal: bool = True) -> None:
        """The updates of these numbers. `anneal` lets the priorities' beta follow. Collective."""
        job, history = self.job, defaultdict[str, list[float]](list)
        if (demos := self.memories.demos) and not self.saw_demos:
            workers, self.saw_demos = self.settings.workers, True
            self.observe_stored(
                [(demos, range(r.index, len(demos), workers)) for r in self.readers]
            )
        # The optimizer reports what is not finite.
        with computing_with(job.arithmetic), np.errstate(all="ignore"):
            for batch in self._batches(numbers, anneal):
                metrics, errors = self._update(batch)
                if batch.weight is not None:
                    self._reprioritize(errors)
                for key, value in metrics.items():
                    history[key].append(value.item())
                heartbeat()
        for key, values in history.items():
            mean, weight = sum(values) / len(values), len(values) * len(self.readers)
            logger.logkv_mean(prefix + key, mean, weight)

    @torch.no_grad()
    def score(self, episode: list[Step]) -> Scores:
        obs = self.job.tensor(np.stack([step.obs for step in episode]))
        action = self.job.tensor(np.stack([step.action for step in episode]))
        value = self.learner.value(self.normalizer(obs), action)
        return {} if value is None else {"mean_Q": value.mean().item()}

    def start_from_policy(self, policy: Policy) -> None:
        for part in vars(self.learner).values():  # the target too
            if isinstance(part, Actor) and part.describe() == policy.actor.describe():
                part.load_state_dict(policy.actor.state_dict())

    def adopt(self, shared: State, changed: Collection[str]) -> list[str]:
        return adopt_learner(self, self.learner, ("normalizer", "reward_moments"), shared, changed)

    def _transformed(self, reward: Tensor) -> Tensor:
        return TRANSFORMS[self.settings.reward_transform](reward)

    def _batches(self, numbers: range, anneal: bool) -> Iterator[Batch]:
        """Samples and normalizes for many updates at once, unless priorities change in between."""
        settings, size = self.settings, self.settings.batch_size
        values_per_update = size * settings.workers * self.job.env.layout.size
        values_per_update *= math.ceil(settings.n_step / STEPS_AHEAD_AT_ONCE)
        most = 1 if settings.prioritized_replay else VALUES_SAMPLED_AT_ONCE // values_per_update
        unit = settings.reward_scale
        if settings.normalize_rewards:
            unit /= self.reward_moments.root_mean_square()
        streams = [reader.rng for reader in self.readers]
        for first in range(0, len(numbers), max(most, 1)):
            block = numbers[first : first + max(most, 1)]
            drawn = [self._draw(reader, block) for reader in self.readers]
            names = [name for name in drawn[0] if name not in _SAMPLERS_OWN]
            rows = {n: self.job.tensor(np.hstack([rows[n] for rows in drawn])) for n in names}
            near, far = self._near(rows, unit), self._far(rows, unit)
            if "chance" in rows:
                near["weight"] = self._weights(rows["chance"][..., 0], block[0] if anneal else 0)
            with torch.no_grad():
                extras = self.learner.prepare(rows)
            for i, number in enumerate(block):
                fields: dict[str, Any] = {name: column[i] for name, column in near.items()}
                fields["extras"] = {name: column[i] for name, column in extras.items()}
                batch = Batch(
                    **fields, number=number, reward_unit=unit, sparse=self.sparse, streams=streams
                )
                if far:
                    fields = {name: column[i] for name, column in far.items()}
                    ahead = replace(batch, **fields)
                    batch = (
                        replace(batch, ahead=ahead) if self.learner.takes_both_returns else ahead
                    )
                yield batch

    def _draw(self, reader: Reader, updates: range) -> Rows:
        """A worker's minibatches for the updates of these numbers."""
        count, size = len(updates), self.settings.batch_size
        if self.memories.demos is None:
            return reader.memory.minibatches(count, size, reader.rng)
        shown = demo_rows(self.settings.demo_share * size, reader.index, updates)
        return reader.memory.minibatches(count, size, reader.rng, shown)

    def _near(self, rows: dict[str, Tensor], unit: float) -> dict[str, Tensor]:
        """The fields of batches, stacked."""
        obs, next_obs, reward = rows["obs"], rows["next_obs"], self._transformed(rows["reward"])
        reward = self.rewards(obs.flatten(0, 1), next_obs.flatten(0, 1), reward.flatten())
        fields = {
            "obs": self.normalizer(obs),
            "action": rows["action"],
            "reward": reward.unflatten(-1, (len(obs), -1)).movedim(-2, 0) * unit,
            "next_obs": self.normalizer(next_obs),
            "terminated": rows["terminated"].squeeze(-1).bool(),
        }
        if "demo" in rows:
            fields["demo"] = rows["demo"].squeeze(-1)
        if "shown_obs" in rows:
            fields["shown_obs"] = self.normalizer(rows["shown_obs"])
        return fields

    def _far(self, rows: dict[str, Tensor], unit: float) -> dict[str, Tensor]:
        """Those that differ for n-step returns."""
        if "far_obs" not in rows:
            return {}
        gamma = self.settings.gamma
        steps = torch.arange(self.settings.n_step, device=self.job.device)
        fields = {
            "reward": (self._transformed(rows["far_reward"]) * gamma**steps).sum(dim=-1) * unit,
            "next_obs": self.normalizer(rows["far_obs"]),
            "terminated": rows["far_terminated"].squeeze(-1).bool(),
            "discount": gamma ** (rows["far_steps"].squeeze(-1) - 1),
        }
        if "between_obs" in rows:
            passed = steps[1:] < rows["far_steps"]
            fields["between_obs"] = self.normalizer(rows["between_obs"])
            fields["between_discount"] = torch.where(passed, gamma ** steps[1:], 0.0)
        return fields

    def _weights(self, chance: Tensor, updates: int) -> Tensor:
        """(N P)^-beta, over its largest value on any rank. Collective."""
        start, span = (
            self.settings.prioritized_replay_beta0,
            self.settings.prioritized_replay_beta_iters,
        )
        beta = start + (1 - start) * min(updates / span, 1)
        least = self.job.world.allreduce(np.array([chance.min().item()]), "min").item()
        return (least / chance).pow(beta).float()

    def _reprioritize(self, errors: list[Tensor]) -> None:
        if not errors:
            raise UsageError("prioritized_replay needs a critic's loss from batch.mean_loss")
        parts = np.split(errors[0].cpu().numpy().astype(float), len(self.readers))
        for reader, part in zip(self.readers, parts, strict=True):
            assert reader.memory.priorities
            reader.memory.priorities.update(part)
