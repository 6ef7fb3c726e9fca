"""What a run offers its stages: ranks, hardware, environments and a stopwatch."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpirl.envs.actions import ActionChoice
from mpirl.envs.goals import GoalTask, has_goals
from mpirl.envs.making import env_name, make_env
from mpirl.envs.sharing import share_a_simulator
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.mpi.world import World
from mpirl.nets.arithmetic import Arithmetic
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.nets.recall import Augmenting
from mpirl.replay.buffer import Rows
from mpirl.rollout.episode_log import EpisodeLog
from mpirl.rollout.episodes import EpisodeCap
from mpirl.rollout.evaluation import Tester
from mpirl.rollout.remembering import RememberingEnv
from mpirl.rollout.streams import Purpose, constructor_seed, episode_seed, stream
from mpirl.rollout.worker import M, Worker
from mpirl.settings import Settings

_ONE_WORKER_PER_RANK = "give each worker a rank of its own, as with mpirun -np N and no --workers"


@dataclass
class Job:
    settings: Settings
    world: World
    env: FlatEnv  # an instance of the training task that belongs to no worker
    device: torch.device
    arithmetic: Arithmetic  # of updates
    cleanup: ExitStack  # closes when the run is over
    notes: list[str] = field(default_factory=list)  # for the banner
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    name: str = ""  # of a stage that comes before the last
    recall: Augmenting | None = None
    live_normalizers: bool = False  # see `make_env`

    def __post_init__(self) -> None:
        self.hosted = self.world.share(self.settings.workers)
        self.tester = self._make_tester()
        self._make_training_env: Callable[[str], FlatEnv]
        self._make_training_env = self.make_training_env

    @property
    def prefix(self) -> str:
        """Of the stage's log keys, so that the plain ones always speak of the run's own task."""
        return self.name and f"{self.name}/"

    def for_stage(self, name: str, settings: Settings, env: FlatEnv) -> "Job":
        """The job of an earlier stage, which has a task, settings and random streams of its own."""
        seed = episode_seed(stream(self.settings.seed, Purpose.STAGE, *name.encode()))
        return replace(self, name=name, settings=replace(settings, seed=seed), env=env)

    def practising_in(self, make: Callable[[str], FlatEnv]) -> "Job":
        """The same job with the same tests, whose workers step in `make(name)`."""
        job = copy(self)
        job.env, job._make_training_env = make(self.env.name), make
        return job

    def wrapped(self, wrap: Callable[[FlatEnv], FlatEnv]) -> "Job":
        return self.practising_in(lambda name: wrap(self._make_training_env(name)))

    def remembering(self, recall: Augmenting) -> "Job":
        """The job whose learner sees what `recall` makes of the observations."""
        job = self.wrapped(lambda env: RememberingEnv(env, recall))
        job.recall = recall
        return job

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def columns(self, parts: Sequence[Rows], *names: str) -> list[torch.Tensor]:
        """Each holds the rows of all `parts`."""
        return [self.tensor(np.concatenate([rows[name] for rows in parts])) for name in names]

    def own_copy(self, name: str, original: Path) -> Path:
        """A run keeps a copy of a model that it loads, and so resumes when the original is gone."""
        kept = Path(str(self.settings.log_path), name)
        return kept if self.settings.resume and kept.exists() else original

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.env.actions, ActionChoice)

    def require_actions(self, *, discrete: bool) -> None:
        if discrete != self.is_discrete:
            needed = (
                "a Discrete action space" if discrete else "continuous actions (a Box of floats)"
            )
            raise UsageError(
                f"this algorithm needs {needed}, but they are {self.env.env.action_space}"
            )

    def make_normalizer(self, *, standardize: bool = True) -> Normalizer:
        rules, layout = InputRules.of(self.settings), self.env.layout
        if (rules.relative_goals or not rules.observe_achieved_goal) and not layout.goal_size:
            raise UsageError(
                "relative_goals and observe_achieved_goal need an environment with goals"
            )
        rules = replace(rules, normalize_observations=rules.normalize_observations and standardize)
        return Normalizer(layout, rules).to(self.device)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Over all workers, of `values` that are means over this rank's. Collective."""
        return self.world.allreduce(values * (len(self.hosted) / self.settings.workers))

    def require_goals(self) -> None:
        if not has_goals(self.env):
            raise UsageError(
                f"{env_name(self.settings.env)} has no goals: hindsight needs observations with "
                "achieved_goal and desired_goal, and a compute_reward method"
            )

    @cached_property
    def goal_task(self) -> GoalTask:
        self.require_goals()
        task = GoalTask(self.env)
        self.notes += task.notes
        return task

    def make_env(self, kwargs: Mapping[str, Any], name: str) -> FlatEnv:
        seed = constructor_seed(self.settings.seed, name)
        made = make_env(self.settings.env, kwargs, seed, live_normalizers=self.live_normalizers)
        env = FlatEnv(self.cleanup.enter_context(made), name)
        if (env.layout, env.actions.describe()) != (self.env.layout, self.env.actions.describe()):
            raise UsageError(f"the environment of {name} has other spaces than that of training")
        return env

    def make_training_env(self, name: str) -> FlatEnv:
        """Make another instance of the task, or reuse the first if only one can be open."""
        try:
            return self.make_env(self.settings.env_kwargs, name)
        except UsageError as error:
            if len(self.hosted) > 1:
                cure = f"if a process can open it only once, {_ONE_WORKER_PER_RANK}"
                raise UsageError(f"{error}; {cure}") from error
            self.notes.append(f"{name} reuses the first environment, after this: {error}")
            return FlatEnv(self.env.env, name)

    def make_workers(self, make_memory: Callable[[int], M]) -> list[Worker[M]]:
        """The workers that this rank hosts. `make_memory` gets the index."""
        settings, workers = self.settings, []
        envs = [self._make_training_env(f"worker {index}") for index in self.hosted]
        shares = self._share_a_simulator(envs)
        for index, env in zip(self.hosted, envs, strict=True):
            rng = stream(settings.seed, Purpose.WORKER, index)
            name, keywords = env_name(settings.env), settings.info_keywords
            log = EpisodeLog(name, env.actions.size, keywords, self.prefix)
            self.cleanup.callback(log.close)
            memory = make_memory(index)
            workers.append(Worker(index, env, memory, rng, log, shares_simulator=shares))
        return workers

    def _share_a_simulator(self, envs: Sequence[FlatEnv]) -> bool:
        """Tell whether these environments and that of the tests drive one simulator."""
        tested, *others = (FlatEnv(e.env, "the start-up check") for e in (self.tester.env, *envs))
        if not share_a_simulator(tested, others):
            return False
        if len(envs) > 1:
            raise UsageError(
                f"all instances of {env_name(self.settings.env)} drive one simulator: make a new "
                f"environment at each call, or {_ONE_WORKER_PER_RANK}"
            )
        self.notes.append("tests share the worker's simulator, whose episode is then replayed")
        return True

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Book the block's time to `activity`, and its time in collectives to `wait`."""
        started, waited_before = time.perf_counter(), self.world.wait_seconds
        yield
        waited = self.world.wait_seconds - waited_before
        self.seconds[activity] += time.perf_counter() - started - waited
        self.seconds["wait"] += waited

    def _make_tester(self) -> Tester:
        settings, env = self.settings, FlatEnv(self.env.env, "a test episode")
        if settings.eval_env_kwargs:
            env = self.make_env(settings.env_kwargs | settings.eval_env_kwargs, env.name)
        return Tester(env, settings.seed, EpisodeCap(env.env, settings.max_test_steps))
