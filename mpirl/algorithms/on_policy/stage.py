"""The cycle of every on-policy algorithm: a rollout by each worker, then one improvement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from mpirl import logger
from mpirl.algorithms.batch_memory import reserve_batches
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Kit
from mpirl.algorithms.stage import Stage, adopt_learner
from mpirl.memory import reserve
from mpirl.mpi import mpi_moments
from mpirl.nets.arithmetic import computing_with
from mpirl.nets.kernels.tape import Tapes
from mpirl.nets.normalizer import RunningMoments
from mpirl.nets.policy import Policy
from mpirl.nets.stochastic import Categorical, Gaussian, StochasticActor
from mpirl.rollout.collector import collect
from mpirl.rollout.exploration import Streams
from mpirl.rollout.store import Columns, RolloutStore, advantages
from mpirl.rollout.worker import Worker
from mpirl.settings import NonNegative, Positive, PositiveCount, Share, setting
from mpirl.settings.networks import InputSettings, NetworkSettings
from mpirl.state import State, Stateful, is_state

REWARD_CLIP = 10.0  # of normalized rewards, as in baselines


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(NetworkSettings, InputSettings):
    """Settings of the algorithms that learn from rollouts."""

    env = "CartPole-v1"
    epoch_steps: PositiveCount = 10_240
    hidden = 64
    nsteps: Annotated[int, Interval(ge=1, le=10**7)] = setting(
        2048, "Steps in a rollout.", total="total_nsteps"
    )
    gamma: Share = setting(0.99, "Discount per step. `1-1/T` takes it from the time limit T.")
    lam: Share = setting(0.95, "The lambda of generalized advantage estimation.")
    ent_coef: NonNegative = setting(0.0, "Weight of the policy's entropy.")
    normalize_rewards: bool = setting(True, "Divide rewards by the deviation of running returns.")
    reward_scale: Positive = setting(1.0, "Then multiplies the rewards in updates, not in the log.")

    def minibatch_count(self, size: int) -> int:
        """How many of about `size` samples a rollout gives. Every worker has a part in each."""
        return min(max(self.nsteps * self.workers // size, 1), self.nsteps)


@dataclass(frozen=True)
class Rollout:
    """Each is [workers, steps, ...], or [B, ...] in a minibatch. Observations are normalized."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor  # standardized over all workers
    target: Tensor  # for the value

    def flat(self, every: int = 1) -> "Rollout":
        return Rollout(*(column[:, ::every].flatten(0, 1) for column in vars(self).values()))

    def minibatches(self, count: int, streams: Streams) -> list["Rollout"]:
        """One pass. Each worker shuffles its own steps, and gives each minibatch a part."""
        workers, steps = self.value.shape
        order = np.stack([rng.permutation(steps) for rng in streams]).T + steps * np.arange(workers)
        sizes = [part.size for part in np.array_split(order, count)]
        places = torch.from_numpy(order.ravel()).to(self.value.device)
        columns = (column[places].split(sizes) for column in vars(self.flat()).values())
        return [Rollout(*parts) for parts in zip(*columns, strict=True)]


class RolloutLearner(Stateful, ABC):
    """Checkpoints hold each attribute that is a number, or networks and optimizers."""

    aliases: ClassVar[dict[str, str]]  # from baselines' log keys to mpirl's
    recent_episodes: ClassVar[int]  # over which baselines averages returns

    def __init__(self, job: Job, kit: Kit) -> None:
        self.job = job
        self.actor: StochasticActor = kit.actor_of(Categorical if job.is_discrete else Gaussian)
        self.critic = kit.critics(1, of_actions=False)

    @abstractmethod
    def improve(self, rollout: Rollout, streams: Streams, progress: float) -> dict[str, float]:
        """Returns means over this rank's workers, to log. `progress` is below 1. Collective."""

    def saved_names(self) -> tuple[str, ...]:
        return tuple(name for name, part in vars(self).items() if is_state(part))


class Shaper(Stateful):
    """Changes the rewards of rollouts."""

    def shape(self, rollouts: list[Columns]) -> None:
        """Replace each hosted worker's `reward`, which starts as what was `paid`. Collective."""

    def memory(self, index: int) -> dict[str, Any]:
        """What a checkpoint is to hold for this worker."""
        return {}

    def write_files(self, folder: Path) -> None:
        """Add to the run folder the models that another run could use."""


class ShapedStore(RolloutStore):
    def __init__(self, parts: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(parts)
        self._parts = tuple(parts)

    def saved_names(self) -> tuple[str, ...]:
        return (*self.saved, *self._parts)


class OnPolicyStage(Stage):
    """Its unit is one step of every worker. An update is the improvement from one rollout."""

    saved = (*Stage.saved, "learner", "normalizer", "return_moments", "shapers", "recent")
    workers: list[Worker[ShapedStore]]

    def __init__(
        self,
        job: Job,
        make_learner: Callable[[Job, Kit], RolloutLearner],
        shapers: Sequence[Shaper] = (),
    ) -> None:
        settings = job.settings
        assert isinstance(settings, OnPolicySettings)
        budget, epoch_length = (
            -(-steps // settings.nsteps) * settings.nsteps
            for steps in (settings.num_timesteps, settings.epoch_steps)
        )
        super().__init__(job, budget, epoch_length)
        if budget != settings.num_timesteps:
            job.notes.append(
                f"num_timesteps is rounded up from {settings.num_timesteps} to {budget} "
                f"(whole rollouts of {settings.nsteps})"
            )
        step_bytes = 1000 + 32 * job.env.layout.size  # with the copies that an update makes
        reserve(
            settings.nsteps * step_bytes, "the rollouts", "lower --nsteps", workers=settings.workers
        )
        self.settings, self.shapers = settings, list(shapers)
        self.normalizer, self.return_moments = job.make_normalizer(), RunningMoments(1)
        self.learner = make_learner(job, Kit(job, settings, self.normalizer.size))
        # A whole rollout passes through each network at once, for the advantages.
        reserve_batches(job, settings.nsteps, self.learner.actor, "--nsteps")
        self.policy = Policy(self.normalizer, self.learner.actor, job.env.actions)
        self.aliases = self.learner.aliases
        self.workers = job.make_workers(
            lambda i: ShapedStore({k: v for s in shapers for k, v in s.memory(i).items()})
        )
        self.recent = np.zeros((0, 2))  # returns and lengths
        self._tapes = Tapes()

    def cycle(self, limit: int) -> None:
        job, streams = self.job, [worker.rng for worker in self.workers]
        with job.timing("env"), computing_with(job.arithmetic.in_float32()):
            rollouts = self._collect()
        with job.timing("learn"), computing_with(job.arithmetic), np.errstate(all="ignore"):
            for shaper in self.shapers:
                shaper.shape(rollouts)
            self._scale_rewards(rollouts)
            metrics = self.learner.improve(
                self._estimate(rollouts), streams, self.done / self.budget
            )
            # Only now, so that the update saw what the policy saw when it acted.
            self.normalizer.add(np.concatenate([steps["obs"] for steps in rollouts]), job.world)
            self._gather_episodes()
        for key, value in metrics.items():
            logger.logkv_mean(key, value, len(self.workers))
        self.done, self.updates = self.done + self.settings.nsteps, self.updates + 1
        self.steps = self.done * self.settings.workers

    def statistics(self) -> dict[str, float]:
        values = super().statistics() | {"train/worker_steps": self.done}
        if len(self.recent):
            values["train/recent_return"], values["train/recent_length"] = self.recent.mean(axis=0)
        return values

    def adopt(
        self, shared: State, inherited: Callable[[int], Iterable[State]], changed: Collection[str]
    ) -> list[str]:
        parts = ["normalizer", "return_moments"]
        parts += [] if any(name.endswith("_model") for name in changed) else ["shapers"]
        return adopt_learner(self, self.learner, parts, shared, changed)

    def write_files(self, folder: Path) -> None:
        for shaper in self.shapers:
            shaper.write_files(folder)

    def _collect(self) -> list[Columns]:
        actor, workers = self.learner.actor, self.workers
        for worker in workers:
            worker.log.ended = []

        def outputs(obs: Tensor) -> Tensor:
            return actor.outputs(self.normalizer(obs))

        noise = np.stack([actor.noise(w.rng, self.settings.nsteps) for w in workers], axis=1)

        def act(step: int) -> np.ndarray:
            obs = self.job.tensor(np.array([worker.env.obs for worker in workers]))
            return actor.draw(self._tapes.call(True, outputs, obs).cpu().numpy(), noise[step])

        collect(workers, self.settings.nsteps, act)
        taken = [worker.memory.take() for worker in workers]
        return [steps | {"paid": steps["reward"].copy()} for steps in taken]

    def _scale_rewards(self, rollouts: list[Columns]) -> None:
        """Collective."""
        settings = self.settings
        if settings.normalize_rewards:
            returns = [
                worker.memory.discounted_returns(steps["reward"], steps["last"], settings.gamma)
                for worker, steps in zip(self.workers, rollouts, strict=True)
            ]
            self.return_moments.add(np.reshape(returns, (-1, 1)), self.job.world)
            spread = self.return_moments.variance.sqrt().item() or 1.0
            for steps in rollouts:
                steps["reward"] = (steps["reward"] / spread).clip(-REWARD_CLIP, REWARD_CLIP)
        for steps in rollouts:
            steps["reward"] *= settings.reward_scale

    @torch.no_grad()
    def _estimate(self, rollouts: list[Columns]) -> Rollout:
        """Collective."""
        job, actor, shape = self.job, self.learner.actor, (len(rollouts), -1)
        obs, action, next_obs = job.columns(rollouts, "obs", "action", "next_obs")
        obs = self.normalizer(obs)
        value, next_value = (
            self.learner.critic.first(inputs).view(shape).cpu().numpy()
            for inputs in (obs, self.normalizer(next_obs))
        )
        discounts = self.settings.gamma, self.settings.lam
        each = zip(rollouts, value, next_value, strict=True)
        advantage = np.stack([advantages(*parts, *discounts) for parts in each])
        target = advantage + value
        mean, std, _ = mpi_moments(np.stack([advantage.ravel(), target.ravel()], 1), comm=job.world)
        if std[1] > 0:
            logger.logkv_mean("train/explained_variance", 1 - (std[0] / std[1]) ** 2)
        standardized = ((advantage - mean[0]) / (std[0] + 1e-8)).astype(np.float32)
        log_prob = actor.log_prob(actor.head(obs), action)
        return Rollout(
            *(column.unflatten(0, shape) for column in (obs, action, log_prob)),
            *map(job.tensor, (value, standardized, target)),
        )

    def _gather_episodes(self) -> None:
        """Collective."""
        mine = [episode for worker in self.workers for episode in worker.log.ended or ()]
        ended = [episode for part in self.job.world.allgather(mine) for episode in part]
        logger.logkv("train/rollout_episodes", len(ended))
        self.recent = np.vstack([self.recent, *ended])[-self.learner.recent_episodes :]
