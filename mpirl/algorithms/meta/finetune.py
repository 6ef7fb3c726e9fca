"""Fine-tunes a meta-trained PEARL agent on one task: it infers the task's latent vector z, and then
trains with SAC.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.algorithms.meta.pearl import context_rows
from mpirl.algorithms.meta.pearl_model import PEARL_MODEL, PEARL_MODEL_FILE
from mpirl.algorithms.meta.tasks import NOT_FOR_TASKS, family_of
from mpirl.algorithms.sac import SAC, SACLearner
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Fork, Stage
from mpirl.envs.stepping import Options
from mpirl.errors import UsageError
from mpirl.mpi import faults
from mpirl.nets.actor_critic import Critics, GaussianActor
from mpirl.nets.models.conditioned import ConditionedActor, ConditionedCritics
from mpirl.nets.models.task_belief import TaskBelief, posterior
from mpirl.policy.loading import policy_from_snapshot
from mpirl.policy.policy import Policy
from mpirl.rollout.exploration import Rngs, sample_policy
from mpirl.rollout.worker import Worker
from mpirl.settings import Count, RunOf, setting
from mpirl.settings.networks import ArchitectureSettings
from mpirl.storage.state import Inherited

_INHERITED_SETTINGS = (
    *("env", "env_kwargs", "eval_env_kwargs", "hidden", "layers", "gamma", "reward_scale"),
    *("reward_transform", "normalize_observations", "norm_eps", "norm_clip", "clip_obs"),
    "observation_origin",
)


@dataclass(frozen=True, kw_only=True)
class FinetunedPEARL(SAC, without=(*NOT_FOR_TASKS, ArchitectureSettings, "normalize_rewards")):
    """Fine-tuning of a `pearl` run with SAC on one task, which it first infers during
    start_steps.
    """

    normalize_rewards = False  # PEARL's critics know the rewards in their own units
    env = "mpirl/PointGoal-v0"
    start_steps: Count = 1800
    actor_lr = critic_lr = alpha_lr = 1e-4
    tau = 0.01
    meta_run: str | None = setting(
        None,
        "The folder of the meta-trained PEARL run to fine-tune. Its environment, network sizes, "
        "gamma and reward scale become this run's defaults.",
        path=True,
        run_of=RunOf("pearl", _INHERITED_SETTINGS),
    )
    task: int | None = setting(
        None, "Index of the task to fine-tune on. Unless given: the first held-out one."
    )
    freeze_z: bool = setting(
        True,
        "When fine-tuning PEARL, infer the task's latent vector z only during the initial "
        "start_steps, and hold it fixed while SAC trains. If false, every new step refines z.",
    )

    def stages(self, job: Job) -> list[Stage]:
        if self.meta_run is None:
            raise UsageError("pearl_finetune needs --meta_run, the folder of a run of pearl")
        family = family_of(job)
        task = family.test[0] if self.task is None else self.task
        family.require(task, "--task")
        if self.start_steps == 0 and self.init_from is None:
            raise UsageError("pearl_finetune infers z in start_steps, so they cannot be 0")
        path = job.own_copy(PEARL_MODEL, Path(self.meta_run, PEARL_MODEL))
        return [FinetuneStage(job, path, task)]


class ConditionedKit(Kit):
    """A network factory that gives SAC an actor and critics with meta-trained PEARL weights. Each
    stores the task's latent vector z, and adds it to its own inputs.
    """

    def __init__(
        self, kit: Kit, meta: Policy, critic_weights: dict[str, Tensor], latent_size: int
    ) -> None:
        super().__init__(kit.job)
        self._meta, self._critic_weights, self._latent_size = meta, critic_weights, latent_size
        self._kit_with_z = kit.resized(kit.obs_size + latent_size, kit.action_size)

    def gaussian_actor(self, **_: Any) -> GaussianActor:
        actor = self._kit_with_z.actor_of(ConditionedActor, latent_size=self._latent_size)
        if actor.sizes != self._meta.actor.sizes:
            raise UsageError(
                f"the actor of meta_run has layers {self._meta.actor.sizes}, not {actor.sizes}"
            )
        actor.load_state_dict(self._meta.actor.state_dict(), strict=False)
        return actor

    def critics(self, count: int, **_: Any) -> Critics:
        inputs, *hidden, _ = self._meta.actor.sizes
        critics = ConditionedCritics(
            [inputs + self.action_size, *hidden],
            count,
            self._kit_with_z.rng,
            obs_size=self.obs_size,
            latent_size=self._latent_size,
        )
        critics.load_state_dict(self._critic_weights | {"mlp.z": torch.zeros(self._latent_size)})
        return critics.to(self.device)


class FinetuneStage(OffPolicyStage):
    """The stage that fine-tunes a PEARL agent with SAC on one task. The task's latent vector z is
    the posterior mean, given the steps of all workers.
    """

    saved = (*OffPolicyStage.saved, Inherited("evidence"), "meta")
    settings: FinetunedPEARL

    def __init__(self, job: Job, path: Path, task: int) -> None:
        self._file = PEARL_MODEL_FILE.read(path)
        meta = policy_from_snapshot(self._file["policy"])
        if not isinstance(meta.policy_state, TaskBelief):
            raise UsageError(f"the PEARL model {path} holds no context encoder")
        self._belief = meta.policy_state
        self._meta_normalizer = meta.normalizer  # the encoder keeps this frozen one
        self.meta = meta.networks.to(job.device)
        latent_size = self._belief.latent_size

        def make_learner(settings: SAC, kit: Kit) -> SACLearner:
            conditioned = ConditionedKit(kit, meta, self._file["critics"], latent_size)
            return SACLearner(settings, conditioned)

        super().__init__(job, make_learner, sample_policy)
        if self.normalizer.describe() != meta.normalizer.describe():
            raise UsageError(
                f"meta_run has the inputs {meta.normalizer.describe()}: "
                "give this run the same settings for observations"
            )
        self.normalizer.load_state_dict(meta.normalizer.state_dict())
        self.policy.task = task
        self.evidence = np.zeros(2 * latent_size)  # summed over all steps that z is inferred from

    def episode_options(self, worker: Worker[Any]) -> Options:
        return {"task": self.policy.task}

    def act(self, rngs: Rngs) -> np.ndarray:
        """Return the policy's actions, also within `start_steps`, where SAC would act at random."""
        return self.explore(self.current_obs(), rngs)

    def cycle(self, limit: int) -> None:
        before, is_gathering = self.done, self.warming_up
        if is_gathering:  # so that z is inferred before the first update
            limit = min(limit, self.settings.start_steps - before)
        super().cycle(limit)
        if is_gathering or not self.settings.freeze_z:
            self._infer(self.done - before)

    def warm_start(self, fork: Fork) -> list[str]:
        if "evidence" not in fork.state or fork.changes("task", "meta_run", "env", "env_kwargs"):
            raise faults.shared(
                UsageError("z holds for one task of one run: start from --meta_run, not init_from")
            )
        return super().warm_start(fork)

    def write_files(self, folder: Path) -> None:
        content = {name: self._file[name] for name in ("policy", "critics")}
        PEARL_MODEL_FILE.write(folder / PEARL_MODEL, content)

    @torch.no_grad()
    def _infer(self, new_steps: int) -> None:
        """Update the posterior over the task's latent vector z from each worker's latest steps, and
        give all networks its new mean. Collective.
        """
        summed = np.zeros_like(self.evidence)
        for worker in self.workers:
            drawn = worker.experience.latest(new_steps, worker.rng)
            rows = {name: self.job.tensor(column) for name, column in drawn.items()}
            context = context_rows(rows, self._meta_normalizer, self._belief.with_next)
            summed += self._belief.evidence(context).double().sum(dim=0).cpu().numpy()
        self.evidence = self.evidence + self.job.world.allreduce(summed)
        z = posterior(torch.from_numpy(self.evidence))[0]
        for part in vars(self.learner).values():
            if isinstance(part, nn.Module):
                part.get_buffer("mlp.z").copy_(z)
