"""Meta-RL with a neural process: SAC sees the posterior of a pre-trained, frozen task model."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Interval

from mpirl.algorithms.meta.process import (
    INITIAL_LR,
    MAX_TESTED_TASKS,
    TARGETS_PER_TASK,
    ProcessStage,
)
from mpirl.algorithms.meta.random_collection import RandomCollectionStage
from mpirl.algorithms.meta.tasks import (
    NOT_FOR_TASKS,
    BoundedCount,
    TaskSettings,
    family_of,
    with_ending_episodes,
)
from mpirl.algorithms.sac import SAC, SACLearner
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Fork, Stage
from mpirl.envs.stepping import Options
from mpirl.errors import UsageError
from mpirl.nets.models.neural_process import Aggregation, NeuralProcess
from mpirl.policy.loading import load_policy
from mpirl.policy.policy import LATEST_POLICY
from mpirl.rollout.exploration import sample_policy
from mpirl.rollout.worker import Worker
from mpirl.settings import Condition, Positive, PositiveCount, Width, setting

PROCESS_MODEL = "process_model.pt"  # a run's own copy of the policy that `process_model` names
_OF_TRAINING_A_PROCESS = dict.fromkeys(
    (
        *("survey_steps", "process_updates", "process_hidden", "aggregation", "decoder_std"),
        *("latent_size", "meta_batch", "context_size", "task_data"),
    ),
    Condition("no process_model", lambda s: s.process_model is None),
)


@dataclass(frozen=True, kw_only=True)
class NeuralProcessRL(TaskSettings, SAC, without=NOT_FOR_TASKS, only_with=_OF_TRAINING_A_PROCESS):
    """Meta-RL in which a neural process infers the task within each episode, as an input to SAC."""

    env = "mpirl/PointGoal-v0"
    n_test_rollouts = 20
    context_size: BoundedCount = 200  # it should cover an episode
    process_model: str | None = setting(
        None,
        "A policy file of np_rl, or its run folder, whose trained neural process this run uses. "
        "It then trains SAC alone.",
        path=True,
    )
    survey_steps: PositiveCount = setting(
        100_000,
        "Random environment steps on the training tasks, collected to pre-train the neural "
        "process that infers the task.",
        total="total_survey_steps",
    )
    process_updates: PositiveCount = setting(
        10_000,
        "Gradient updates that pre-train the neural process, which infers the task, before SAC "
        "begins.",
    )
    process_hidden: Width = setting(
        64, "Width of the neural process's hidden layers, and of its encoding of a transition."
    )
    aggregation: Aggregation = setting(
        "mean",
        "How the neural process pools the encodings of an episode's transitions. tanh is the tanh "
        "of their sum.",
    )
    decoder_std: Positive = setting(
        0.1,
        "Standard deviation of the Gaussian likelihood with which the neural process predicts a "
        "step's change of state and reward, both standardized.",
    )
    latent_samples: Annotated[int, Interval(ge=0, le=1000)] = setting(
        0,
        "Number of posterior samples of the task's latent vector z that are appended to SAC's "
        "observation. With 0, the posterior's mean and variance are appended instead.",
    )

    def stages(self, job: Job) -> list[Stage]:
        family = family_of(job)
        if self.process_model is not None:
            job = with_ending_episodes(job, family, 0)
            return [
                StoredProcessStage(job, family.training, self.process_model, self.latent_samples)
            ]
        job = with_ending_episodes(job, family, self.survey_steps)
        kit = Kit(job)
        process = NeuralProcess(
            obs_size=kit.obs_size,
            action_size=kit.action_size,
            hidden=[self.process_hidden] * 2,
            latent_size=self.latent_size,
            aggregation=self.aggregation,
            samples=self.latent_samples,
            rng=kit.rng,
        ).to(job.device)
        # A test infers z for all of its tasks at once.
        tested_per_worker = math.ceil(min(len(family.test), MAX_TESTED_TASKS) / len(job.hosted))
        tasks = max(self.tasks_per_worker, tested_per_worker)
        rows = tasks * (self.context_size + TARGETS_PER_TASK)
        reserve_batches(job, rows, process.encoder, "--meta_batch or --context_size")

        collection_job = job.for_stage("survey", self, job.env)
        collection = RandomCollectionStage(collection_job, family, process, self.survey_steps)
        optimizer = kit.optimizer(process.parameters(), INITIAL_LR)
        fitting = ProcessStage(
            collection, process, optimizer, self.process_updates, self.decoder_std
        )
        augmented = replace(job, envs=job.envs.augmented(process))
        return [collection, fitting, ManyTaskStage(augmented, family.training, fitting)]


class ManyTaskStage(OffPolicyStage):
    """The meta-RL stage that trains SAC on a randomly drawn training task in each episode."""

    def __init__(self, job: Job, tasks: list[int], fitting: ProcessStage | None) -> None:
        super().__init__(job, SACLearner, sample_policy)
        self._tasks, self._fitting = tasks, fitting

    def why_not_inherit_buffers(self, fork: Fork) -> str | None:
        if reason := super().why_not_inherit_buffers(fork):
            return reason
        is_same = self._fitting is None or self._fitting.is_finished
        return None if is_same and not fork.changes("process_model") else "the process changes"

    def episode_options(self, worker: Worker[Any]) -> Options:
        return {"task": self._tasks[worker.rng.integers(len(self._tasks))]}


class StoredProcessStage(ManyTaskStage):
    """The meta-RL stage that trains SAC behind the neural process of another run's policy."""

    def __init__(self, job: Job, tasks: list[int], source: str, samples: int) -> None:
        path = Path(source, LATEST_POLICY) if Path(source).is_dir() else Path(source)
        self._source = load_policy(job.own_copy(PROCESS_MODEL, path))
        stored, kit = self._source.policy_state, Kit(job)
        if not isinstance(stored, NeuralProcess) or not stored.moments.count:
            raise UsageError(f"process_model: {path} holds no trained neural process of np_rl")
        form: dict[str, Any] = stored.description | {"samples": samples}
        theirs, ours = (form["obs_size"], form["action_size"]), (kit.obs_size, kit.action_size)
        if theirs != ours:
            raise UsageError(
                f"process_model: the sizes of observation and action are {theirs} in {path}, "
                f"and {ours} here"
            )
        process = NeuralProcess(**form, rng=kit.rng)
        process.load_state_dict(stored.state_dict() | {"draws": process.draws})
        augmented = replace(job, envs=job.envs.augmented(process.to(job.device)))
        super().__init__(augmented, tasks, None)

    def write_files(self, folder: Path) -> None:
        super().write_files(folder)
        self._source.save(folder / PROCESS_MODEL)
