"""From a meta-trained PEARL agent: infer z on one task, and go on there with soft actor-critic."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mpirl.algorithms.meta.pearl import PEARL_MODEL, PEARL_MODEL_FILE, context_rows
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
from mpirl.nets.models.conditioned import ConditionedActor, ConditionedMLP
from mpirl.nets.models.task_belief import TaskBelief, posterior
from mpirl.policy.loading import policy_from_snapshot
from mpirl.policy.policy import Policy
from mpirl.rollout.exploration import Rngs, sample_policy
from mpirl.rollout.worker import Worker
from mpirl.settings import Count, RunOf, setting
from mpirl.storage.state import Inherited

_LENT = (
    *("env", "env_kwargs", "eval_env_kwargs", "hidden", "layers", "gamma", "reward_scale"),
    *("reward_transform", "normalize_observations", "norm_eps", "norm_clip", "clip_obs"),
)


@dataclass(frozen=True, kw_only=True)
class FinetunedPEARL(SAC, without=(*NOT_FOR_TASKS, "normalize_rewards")):
    """SAC on one task, from a run of `pearl`. In start_steps, its policy gathers the context."""

    env = "mpirl/PointGoal-v0"
    start_steps: Count = 1800
    actor_lr = critic_lr = alpha_lr = 1e-4
    tau = 0.01
    meta_run: str | None = setting(
        None,
        "The folder of that run. Its environment, sizes, gamma and reward scale become defaults.",
        path=True,
        run_of=RunOf("pearl", _LENT),
    )
    task: int | None = setting(None, "The task's index. Unless given: the first held-out one.")
    freeze_z: bool = setting(True, "Stop inferring z when the updates begin.")

    def stages(self, job: Job) -> list[Stage]:
        if self.meta_run is None:
            raise UsageError("pearl_finetune needs --meta_run, the folder of a run of pearl")
        family = family_of(job)
        task = family.test[0] if self.task is None else self.task
        family.require(task, "--task")
        if self.start_steps == 0 and self.init_from is None:
            raise UsageError("pearl_finetune infers z in start_steps, so they cannot be 0")
        return [
            FinetuneStage(job, job.own_copy(PEARL_MODEL, Path(self.meta_run, PEARL_MODEL)), task)
        ]


class ConditionedKit(Kit):
    """Its actor and critics have the weights of a PEARL model, and hold their z."""

    def __init__(self, kit: Kit, meta: Policy, critics: dict[str, Any]) -> None:
        assert isinstance(meta.policy_state, TaskBelief)
        super().__init__(kit.job)
        self._latent_size, self._weights = meta.policy_state.latent_size, critics
        self._meta, self._wide = (
            meta,
            kit.resized(kit.obs_size + self._latent_size, kit.action_size),
        )

    def gaussian_actor(self) -> GaussianActor:
        actor = self._wide.actor_of(ConditionedActor, latent_size=self._latent_size)
        if actor.sizes != self._meta.actor.sizes:
            raise UsageError(
                f"the actor of meta_run has layers {self._meta.actor.sizes}, not {actor.sizes}"
            )
        actor.load_state_dict(self._meta.actor.state_dict(), strict=False)
        return actor

    def critics(self, count: int, *, of_actions: bool = True) -> Critics:
        critics = self._wide.critics(count)
        critics.load_state_dict(self._weights)
        critics.mlp = ConditionedMLP(critics.mlp, self.obs_size, self._latent_size)
        return critics


class FinetuneStage(OffPolicyStage):
    """All workers share the task, and z is the posterior mean given all of their steps."""

    saved = (*OffPolicyStage.saved, Inherited("evidence"), "meta")

    def __init__(self, job: Job, path: Path, task: int) -> None:
        self._file = PEARL_MODEL_FILE.read(path)
        meta = policy_from_snapshot(self._file["policy"])
        self.meta = meta.networks.to(job.device)  # the encoder keeps its own, frozen normalizer

        def make_learner(settings: SAC, kit: Kit) -> SACLearner:
            return SACLearner(settings, ConditionedKit(kit, meta, self._file["critics"]))

        super().__init__(job, make_learner, sample_policy)
        if self.normalizer.describe() != meta.normalizer.describe():
            raise UsageError(f"meta_run has the inputs {meta.normalizer.describe()}: keep to them")
        self.normalizer.load_state_dict(meta.normalizer.state_dict())
        assert isinstance(meta.policy_state, TaskBelief)
        self._belief, self._meta_normalizer = meta.policy_state, meta.normalizer
        self.policy.task, self.evidence = task, np.zeros(2 * self._belief.latent_size)

    def episode_options(self, worker: Worker[Any]) -> Options:
        return {"task": self.policy.task}

    def act(self, rngs: Rngs) -> np.ndarray:
        return self.explore(self.current_obs(), rngs)

    def cycle(self, limit: int) -> None:
        settings: Any = self.settings
        before, gathers = self.done, self.warming_up
        super().cycle(min(limit, settings.start_steps - before) if gathers else limit)
        if gathers or not settings.freeze_z:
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
        """Collective."""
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
