"""PEARL (Rakelly et al. 2019): soft actor-critic conditioned on a latent vector z, which an encoder
infers from a context of the task's transitions.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from mpirl.algorithms.meta.offline_pearl import OfflinePEARLStage
from mpirl.algorithms.meta.pearl_model import save_pearl_model
from mpirl.algorithms.meta.task_replay import TaskReplay
from mpirl.algorithms.meta.tasks import (
    NOT_FOR_TASKS,
    TaskData,
    TaskSettings,
    family_of,
    reserve_contexts,
    with_ending_episodes,
)
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.learner import Metrics, captured
from mpirl.engine.off_policy.batch import Batch
from mpirl.engine.off_policy.learner import Learner, MakeLearner
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Stage
from mpirl.envs.stepping import Options
from mpirl.errors import UsageError
from mpirl.memory import reserve
from mpirl.nets.actor_critic import GaussianActor, move_towards, squashed, target_of
from mpirl.nets.models.task_belief import TaskBelief, context_of, kl_from_prior
from mpirl.nets.normalizer import Normalizer
from mpirl.nets.policy_state import PolicyState, Transition
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.rollout.exploration import Rngs, sample_policy
from mpirl.rollout.worker import Worker
from mpirl.settings import (
    STAND_IN,
    STEPPING,
    Count,
    Layers,
    NonNegative,
    Positive,
    PositiveCount,
    Width,
    setting,
)
from mpirl.settings.networks import ArchitectureSettings
from mpirl.settings.replay import OffPolicySettings
from mpirl.settings.sampling import PrioritySettings

_CONTEXT_COLUMNS = "obs", "action", "reward", "next_obs", "terminated"
_NOT_FOR_PEARL = (*NOT_FOR_TASKS, PrioritySettings, "n_step", "normalize_rewards")


@dataclass(frozen=True, kw_only=True)
class PEARL(TaskSettings, OffPolicySettings, without=(*_NOT_FOR_PEARL, ArchitectureSettings)):
    """Probabilistic embeddings for actor-critic RL: off-policy meta-RL on a family of tasks."""

    env = "mpirl/PointGoal-v0"
    hidden = 300
    layers: Layers = 3
    batch_size = 4096
    start_steps: Count = 16_000
    cycle_steps = 200
    updates_per_step = 0.5
    actor_lr: Positive = 3e-4
    critic_lr: Positive = 3e-4
    reward_scale = 5.0
    n_test_rollouts = 20
    encoder_hidden: Width = setting(
        200, "Width of the hidden layers of the encoder that infers the task."
    )
    encode_next_obs: bool = setting(
        False,
        "Let the task encoder see each transition's next observation too, for tasks that differ "
        "in their dynamics.",
    )
    kl_weight: NonNegative = setting(
        0.1,
        "Weight, in the task encoder's loss, of the KL divergence of the task's latent vector z "
        "from its prior, summed over the tasks.",
    )
    policy_l2: NonNegative = setting(
        1e-3, "Weight of the penalty on the policy's squared means and log standard deviations."
    )
    prior_steps: PositiveCount = setting(
        400,
        "Environment steps that PEARL takes with the task's latent vector z drawn from the prior, "
        "each time it collects data on a task. They become the context from which z is inferred.",
        only_with=STEPPING,
    )
    posterior_context_steps: Count = setting(
        0,
        "Environment steps that PEARL takes with the task's latent vector z drawn from the "
        "posterior, and that join the context too. They come between the other two kinds.",
        only_with=STEPPING,
    )
    posterior_steps: Count = setting(
        600,
        "Environment steps that PEARL takes with the task's latent vector z drawn from the "
        "posterior, each time it collects data on a task. They never join the context.",
        only_with=STEPPING,
    )
    adaptation_episodes: Annotated[int, Interval(ge=2, le=1000)] = setting(
        3, "Episodes that a test plays on each held-out task. The last one gives the score."
    )
    infer_after: PositiveCount = setting(
        1,
        "Exploratory episodes that a test plays on a held-out task, with the task's latent vector "
        "z drawn from the prior, before it first infers z.",
    )
    dataset: str | None = setting(
        None,
        "An episode file with task ids to learn from offline. Budgets in steps then count updates.",
        path=True,
    )

    @property
    def context_capacity(self) -> int:
        """The number of a task's latest steps from which its contexts are drawn."""
        return self.prior_steps + self.posterior_context_steps

    def stages(self, job: Job) -> list[Stage]:
        if job.settings.env == STAND_IN:
            raise UsageError("pearl needs an --env even offline, to tell it the held-out tasks")
        if self.dataset is not None:
            return [OfflinePEARLStage(job, PEARLLearner, self.dataset)]
        return [PEARLStage(job, self, PEARLLearner)]


def kl_penalty(mean: Tensor, variance: Tensor, weight: Tensor, settings: PEARL) -> Tensor:
    """Return PEARL's KL loss: `kl_weight` times the sum, over the tasks, of the KL divergence of
    each task's latent vector z from its prior.

    The sum is that of the whole meta-batch once the ranks have averaged their gradients.
    """
    weighted = weight * kl_from_prior(mean, variance)
    return settings.kl_weight * settings.meta_batch * weighted.mean()


def with_z(obs: Tensor, z: Tensor) -> Tensor:
    """Append each task's latent vector [tasks, latent] to its observations [tasks * rows, size]."""
    each = z[:, None].expand(-1, len(obs) // len(z), -1)
    return torch.cat([obs, each.reshape(len(obs), -1)], dim=1)


def context_rows(rows: Mapping[str, Tensor], normalizer: Normalizer, with_next: bool) -> Tensor:
    """Convert transitions from a replay buffer into inputs of PEARL's context encoder."""
    return context_of(Transition.of(rows), normalizer, with_next=with_next)


class PEARLLearner(Learner):
    """PEARL's networks and their update: a context encoder that infers the task's latent vector z,
    and an actor, two critics and a value network that all take z as an input.

    As in the first version of SAC, the temperature is 1, and `reward_scale` takes its place.
    """

    actor: GaussianActor

    def __init__(self, settings: PEARL, kit: Kit, action_size: int | None = None) -> None:
        """Build PEARL's networks and their optimizers.

        `action_size` is the size of the actor's output, if that differs from the environment's.
        """
        if settings.infer_after >= settings.adaptation_episodes:
            raise UsageError("infer_after must be below adaptation_episodes, or no test adapts")
        self.settings, self._normalizer = settings, kit.normalizer
        row_size = kit.obs_size + kit.action_size + 1
        if settings.encode_next_obs:
            row_size += kit.obs_size
        encoder_widths = [settings.encoder_hidden] * len(settings.hidden_sizes)
        self.belief = TaskBelief(
            sizes=[row_size, *encoder_widths, settings.latent_size],
            with_next=settings.encode_next_obs,
            infer_after=settings.infer_after,
            episodes=settings.adaptation_episodes,
            rng=kit.rng,
        ).to(kit.device)
        kit = kit.resized(kit.obs_size + settings.latent_size, action_size or kit.action_size)
        self.actor = kit.gaussian_actor()
        self.critics = kit.critics(2)
        self.state_value = kit.critics(1, of_actions=False)
        self.target_value = target_of(self.state_value)
        critics_and_encoder = *self.critics.parameters(), *self.belief.parameters()
        self.critic_optimizer = kit.optimizer(critics_and_encoder, settings.critic_lr)
        self.value_optimizer = kit.optimizer(self.state_value.parameters(), settings.critic_lr)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Compute PEARL's extra batch columns: the task encoder's inputs [batches, tasks, rows,
        width], and the loss weights of transitions and of tasks.
        """
        columns = {name: rows[f"context_{name}"] for name in _CONTEXT_COLUMNS}
        context = context_rows(columns, self._normalizer, self.belief.with_next)
        context = context.unflatten(1, (-1, self.settings.context_size))
        row_weight = rows["task_weight"].squeeze(-1)
        task_weight = row_weight.unflatten(1, (context.shape[1], -1))[..., 0].contiguous()
        return {"context": context, "row_weight": row_weight, "task_weight": task_weight}

    @captured
    def update(self, batch: Batch) -> Metrics:
        """Step the critics and the encoder together, and then the value network and the actor."""
        settings = self.settings
        batch = replace(batch, weight=batch.extras["row_weight"])
        mean, variance = self.belief.infer(batch.extras["context"])
        z = mean + variance.sqrt() * batch.noise(mean)
        obs = with_z(batch.obs, z)
        with torch.no_grad():
            next_value = self.target_value.first(with_z(batch.next_obs, z))
            target = batch.bootstrap(next_value, settings.gamma)
        q_loss = batch.mean((self.critics(obs, batch.action) - target).square())
        kl = kl_penalty(mean, variance, batch.extras["task_weight"], settings)
        self.critic_optimizer.minimize(q_loss + kl)

        value_loss, actor_loss, log_prob = self.policy_losses(obs, batch)
        self.value_optimizer.minimize(value_loss)
        self.actor_optimizer.minimize(actor_loss)
        move_towards(self.target_value, self.state_value, settings.tau)
        losses = {"loss/critic": q_loss, "loss/value": value_loss, "loss/actor": actor_loss}
        belief = {"loss/kl": kl, "z_variance": variance.detach().mean()}
        return losses | belief | {"entropy": -log_prob.detach().mean()}

    def policy_losses(self, obs: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the value network's loss, the actor's loss, and the actions' log-probabilities.

        Neither loss has a gradient in the encoder.
        """
        obs = obs.detach()
        head = self.actor.mlp(obs)
        action, log_prob = squashed(head, batch.noise())
        soft_value = self.critics(obs, action).amin(dim=0) - log_prob
        value_loss = batch.mean((self.state_value(obs) - soft_value.detach()).square())
        # The mean square of the means, plus that of the log standard deviations.
        penalty = 2 * self.settings.policy_l2 * head.square().mean(dim=-1)
        return value_loss, batch.mean(penalty - soft_value), log_prob

    def policy_state(self) -> PolicyState:
        return self.belief


class BeliefStage(OffPolicyStage):
    """The base class of PEARL's training stages, whose workers act on a latent vector z that is
    inferred for each task.

    Each worker has its own tasks, so contexts and z never travel between ranks.
    """

    saved = (*OffPolicyStage.saved, "data")
    workers: list[Worker[TaskReplay]]
    settings: PEARL

    def __init__(self, job: Job, settings: PEARL, make_learner: MakeLearner) -> None:
        self.family = family_of(job)
        job = with_ending_episodes(job, self.family, settings.start_steps)
        self.data = TaskData(job, self.family, settings.task_data)
        widths = UniformSampler().widths(job.env.layout.size, job.env.actions.size)
        self.row_bytes = ReplayBuffer.row_bytes(widths)
        workers = settings.workers
        size = settings.buffer_size * self.row_bytes
        reserve(size, "the buffers", "lower --buffer_size", workers=workers)
        size = len(self.family.share(0, workers)) * settings.context_capacity * self.row_bytes
        reserve(size, "the tasks' contexts", "lower --prior_steps", workers=workers)
        super().__init__(job, make_learner, sample_policy)
        reserve_contexts(job, settings, self.belief)

    @property
    @abstractmethod
    def belief(self) -> TaskBelief:
        """The learner's context encoder, which infers the task from its transitions."""

    def make_experience(self, index: int) -> TaskReplay:
        return TaskReplay.of_worker(self.job, self.settings, self.family, index, self.data.files)

    def episode_options(self, worker: Worker[TaskReplay]) -> Options:
        return {"task": worker.experience.begin_episode(self._infer, worker.rng)}

    def cycle(self, limit: int) -> None:
        if self.done == 0 and not self.data.is_empty:
            self._observe_datasets()
        super().cycle(limit)

    def explore(self, obs: Tensor, rngs: Rngs) -> np.ndarray:
        return self.exploration(self.learner.actor, self.with_current_z(obs), rngs)

    def with_current_z(self, obs: Tensor) -> Tensor:
        """Return the policy's inputs: each local worker's normalized observation, followed by the
        latent task vector z of its episode.
        """
        z = self.job.tensor(np.stack([worker.experience.z for worker in self.workers]))
        return with_z(self.normalizer(obs), z)

    def _observe_datasets(self) -> None:
        """Update the normalization statistics from the offline data in `task_data`. Collective."""
        drawn = [worker.experience.spread_over_stored(worker.rng) for worker in self.workers]
        self.observe(drawn)

    @torch.no_grad()
    def _infer(self, context: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and variance of a task's latent vector, from its
        transitions.
        """
        rows = {name: self.job.tensor(column) for name, column in context.items()}
        inputs = context_rows(rows, self.normalizer, self.belief.with_next)
        mean, variance = self.belief.infer(inputs[None])
        return mean[0].cpu().numpy(), variance[0].cpu().numpy()


class PEARLStage(BeliefStage):
    """PEARL's training stage, which also saves the model that later fine-tuning starts from."""

    learner: PEARLLearner

    @property
    def belief(self) -> TaskBelief:
        return self.learner.belief

    def write_files(self, folder: Path) -> None:
        save_pearl_model(folder, self.policy, self.learner.critics)
