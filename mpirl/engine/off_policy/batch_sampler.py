"""Turns the transitions in the workers' replay buffers into the batches of updates."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpirl.engine.job import Job
from mpirl.engine.learner import UpdateFacts
from mpirl.engine.off_policy.batch import Batch
from mpirl.engine.off_policy.learner import Learner
from mpirl.engine.rewards import TRANSFORMS, RawSteps, RewardShaper, shaped_rewards
from mpirl.errors import UsageError
from mpirl.nets.normalizer import Normalizer
from mpirl.replay.buffer import Rows
from mpirl.replay.replay import Replay, demo_rows
from mpirl.rollout.worker import WorkerState
from mpirl.settings.replay import ReplaySettings

_VALUES_SAMPLED_AT_ONCE = 2**19  # of observations, over all workers; keeps batches in the cache
_STEPS_AHEAD_AT_ONCE = 16  # for each of those; a longer n_step samples for fewer updates at once
_SAMPLERS_OWN = {"number", "relabelled", "failed", "info"}  # columns that no learner reads

Stacked = dict[str, Tensor]  # each is [updates, B, ...]


class RewardUnits(NamedTuple):
    """The sizes that relate a batch's rewards to the environment's. `Batch` describes each."""

    reward_unit: float
    step_cost: float


class BatchSampler:
    """A sampler that builds training batches from the replay buffers of a rank's workers.

    It draws each worker's minibatch, joins them, normalizes them and scales the rewards.
    """

    def __init__(
        self,
        job: Job,
        workers: Sequence[WorkerState[Replay]],
        normalizer: Normalizer,
        shapers: Sequence[RewardShaper],
        learner: Learner,
    ) -> None:
        self._job, self._settings = job, job.settings_as(ReplaySettings)
        self._workers, self._rngs = workers, [worker.rng for worker in workers]
        self._normalizer, self._shapers, self._prepare = normalizer, shapers, learner.prepare
        self._transform = TRANSFORMS[self._settings.reward_transform]
        self._errors: list[Tensor] = []  # that the update in progress has reported

    def batches(
        self, numbers: range, facts: UpdateFacts, units: RewardUnits, *, anneal: bool
    ) -> Iterator[Batch]:
        """Yield a replay batch for each gradient update in the range `numbers`. Collective.

        With `anneal`, the exponent of prioritized replay's weights rises with the number.
        """
        block_size = self._block_size()
        reward_unit = units.reward_unit
        common: dict[str, Any] = {"rngs": self._rngs}
        for name, value in units._asdict().items():
            common[name] = torch.tensor(value, dtype=torch.float32, device=self._job.device)
        for first in range(0, len(numbers), block_size):
            block = numbers[first : first + block_size]
            rows = self._draw(block)
            one_step = self._one_step_fields(rows, reward_unit)
            n_step = self._n_step_fields(rows, reward_unit)
            if self._settings.prioritized_replay:
                probability = rows["probability"][..., 0]
                one_step["weight"] = self._weights(probability, block[0] if anneal else 0)
                common["report_errors"] = self._errors.append
            with torch.no_grad():
                extras = self._prepare(rows)
            parts = (_by_update(stacked, len(block)) for stacked in (one_step, n_step, extras))
            for number, own, of_n_steps, own_extras in zip(block, *parts, strict=True):
                own |= common
                own["extras"] = own_extras
                own["facts"] = UpdateFacts(number, facts.progress, facts.sparse_rewards)
                batch = Batch(**own)
                yield Batch(**own | of_n_steps, one_step=batch) if n_step else batch
                if self._settings.prioritized_replay:
                    self._update_priorities()

    def _block_size(self) -> int:
        """Return for how many updates to sample at once, which saves much of sampling's cost."""
        settings = self._settings
        if settings.prioritized_replay:
            return 1  # each update changes the priorities
        values = settings.batch_size * settings.workers * self._job.env.layout.size
        values *= math.ceil(settings.n_step / _STEPS_AHEAD_AT_ONCE)
        return max(_VALUES_SAMPLED_AT_ONCE // values, 1)

    def _draw(self, updates: range) -> Stacked:
        drawn = [self._minibatches(worker, updates) for worker in self._workers]
        names = [name for name in drawn[0] if name not in _SAMPLERS_OWN]
        return {name: self._job.tensor(np.hstack([rows[name] for rows in drawn])) for name in names}

    def _minibatches(self, worker: WorkerState[Replay], updates: range) -> Rows:
        count, size = len(updates), self._settings.batch_size
        if self._settings.demo_file is None:
            return worker.experience.minibatches(count, size, worker.rng)
        demonstrations = demo_rows(self._settings.demo_share * size, worker.index, updates)
        return worker.experience.minibatches(count, size, worker.rng, demonstrations)

    def _one_step_fields(self, rows: Stacked, reward_unit: float) -> Stacked:
        """Turn sampled transitions into a batch's fields: normalized, with 1-step rewards."""
        obs, action, next_obs = rows["obs"], rows["action"], rows["next_obs"]
        reward = self._transform(rows["reward"]).flatten()
        steps = RawSteps(obs.flatten(0, 1), action.flatten(0, 1), reward, next_obs.flatten(0, 1))
        reward = shaped_rewards(self._shapers, steps)
        fields = {
            "obs": self._normalizer(obs),
            "action": action,
            "reward": reward.unflatten(-1, (len(obs), -1)).movedim(-2, 0) * reward_unit,
            "next_obs": self._normalizer(next_obs),
            "terminated": rows["terminated"].squeeze(-1).bool(),
        }
        if "demo" in rows:
            fields["demo"] = rows["demo"].squeeze(-1)
        if "served_obs" in rows:
            fields["served_obs"] = self._normalizer(rows["served_obs"])
        return fields

    def _n_step_fields(self, rows: Stacked, reward_unit: float) -> Stacked:
        """Return the fields of a batch that n-step returns replace or add, or none if n is 1."""
        gamma, n = self._settings.gamma, self._settings.n_step
        if n == 1:
            return {}
        steps = torch.arange(n, device=self._job.device)
        discounted = self._transform(rows["n_step_rewards"]) * gamma**steps
        fields = {
            "reward": discounted.sum(dim=-1) * reward_unit,
            "next_obs": self._normalizer(rows["n_step_obs"]),
            "terminated": rows["n_step_terminated"].squeeze(-1).bool(),
            "discount": gamma ** (rows["n_step_count"].squeeze(-1) - 1),
        }
        if "between_obs" in rows:
            is_passed = steps[1:] < rows["n_step_count"]
            fields["between_obs"] = self._normalizer(rows["between_obs"])
            fields["between_discount"] = torch.where(is_passed, gamma ** steps[1:], 0.0)
        return fields

    def _weights(self, probability: Tensor, updates: int) -> Tensor:
        """Return prioritized replay's importance weights, (N P)^-beta. Collective.

        They are divided by the largest on any rank.
        """
        first_beta = self._settings.prioritized_replay_beta0
        annealed = min(updates / self._settings.prioritized_replay_beta_iters, 1)
        beta = first_beta + (1 - first_beta) * annealed
        least = self._job.world.allreduce(np.array([probability.min().item()]), "min").item()
        return (least / probability).pow(beta).float()

    def _update_priorities(self) -> None:
        if not self._errors:
            raise UsageError("prioritized_replay needs a critic's loss from batch.mean_loss")
        parts = np.split(self._errors[0].cpu().numpy().astype(float), len(self._workers))
        self._errors.clear()
        for worker, part in zip(self._workers, parts, strict=True):
            assert worker.experience.priorities
            worker.experience.priorities.update(part)


def _by_update(stacked: Stacked, updates: int) -> list[dict[str, Any]]:
    """Split columns [updates, B, ...] into the fields of each update's batch."""
    columns = {name: column.unbind() for name, column in stacked.items()}
    return [{name: parts[i] for name, parts in columns.items()} for i in range(updates)]
