"""Makes the environments of a training stage: one for each worker, and one for test episodes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mpirl.envs.boundary import is_vector_row
from mpirl.envs.goals import GoalTask, has_goals
from mpirl.envs.making import env_name, make_env, make_vector_env
from mpirl.envs.sharing import share_a_simulator
from mpirl.envs.stepping import FlatEnv
from mpirl.envs.vector import FlatVectorEnv
from mpirl.errors import UsageError
from mpirl.nets.policy_state import ObservationAugmenter
from mpirl.rollout.augmented_env import AugmentedEnv
from mpirl.rollout.episodes import EpisodeCap
from mpirl.rollout.evaluation import Tester
from mpirl.rollout.seeding import constructor_seed
from mpirl.settings import Settings

_ONE_WORKER_PER_RANK = "give each worker a rank of its own, as with mpirun -np N and no --workers"


@dataclass(frozen=True)
class EnvFactory:
    """Makes further instances of the environment that `settings` name, and closes them later."""

    settings: Settings
    first: FlatEnv  # the instance that was made first; all others must have its spaces
    workers_here: int  # the number of workers on this rank
    cleanup: ExitStack  # closes when the run is over
    notes: list[str]  # for the banner
    live_normalizers: bool = False  # see `make_env`

    def make(self, kwargs: Mapping[str, Any], name: str) -> FlatEnv:
        """Make an instance of the environment with these keywords. Messages call it `name`."""
        seed = constructor_seed(self.settings.seed, name)
        made = make_env(
            self.settings.env,
            kwargs,
            seed,
            live_normalizers=self.live_normalizers,
            fast_simulator=self.settings.fast_simulator,
            action_masks=self.first.layout.mask is not None,
        )
        env = FlatEnv(self.cleanup.enter_context(made), name)
        first = FlatEnv(self.first.env, name)  # without the run's changes to its layout
        if env.layout != first.layout or env.actions.describe() != first.actions.describe():
            raise UsageError(f"the environment of {name} has other spaces than that of training")
        return env.with_layout(self.first.layout)

    def make_for_training(self, name: str) -> FlatEnv:
        """Make a training environment, or reuse the first if a process can open only one."""
        try:
            return self.make(self.settings.env_kwargs, name)
        except UsageError as error:
            if self.workers_here > 1:
                cure = f"if a process can open it only once, {_ONE_WORKER_PER_RANK}"
                raise UsageError(f"{error}; {cure}") from error
            self.notes.append(f"{name} reuses the first environment, after this: {error}")
            return self.first.renamed(name)

    def make_tester(self) -> Tester:
        """Make the object that plays test episodes.

        It uses the first instance of the environment, unless `eval_env_kwargs` asks for another.
        """
        settings, env = self.settings, self.first.renamed("a test episode")
        if settings.eval_env_kwargs:
            env = self.make(settings.env_kwargs | settings.eval_env_kwargs, env.name)
        return Tester(env, settings.seed, EpisodeCap(env.env, settings.max_test_steps))


@dataclass(frozen=True)
class Environments:
    """The training and test environments of a stage. An algorithm may change the former alone."""

    factory: EnvFactory
    tester: Tester
    example: FlatEnv  # an instance like the workers' that belongs to none of them
    make_for_training: Callable[[str], FlatEnv]  # it gets the instance's name
    augmenter: ObservationAugmenter | None = None  # what adds to the learner's observations
    given_goal_task: GoalTask | None = None  # in place of the one that `example` would give

    @classmethod
    def of(cls, factory: EnvFactory, goal_task: GoalTask | None = None) -> "Environments":
        """Return the training and test environments for the run's task, without any wrapper."""
        tester = factory.make_tester()
        return cls(factory, tester, factory.first, factory.make_for_training, None, goal_task)

    def make_vector(self, workers: range) -> FlatVectorEnv | None:
        """Make one vector environment for these workers, or return None if they need their own.

        They do unless the task comes as a vector environment, and no algorithm has wrapped it.
        """
        factory, name = self.factory, f"workers {workers[0]} to {workers[-1]}"
        if self.example is not factory.first or not is_vector_row(self.example.env):
            return None
        seed = constructor_seed(factory.settings.seed, name)
        made, state = make_vector_env(
            factory.settings.env, factory.settings.env_kwargs, seed, len(workers)
        )
        factory.cleanup.callback(made.close)
        env = FlatVectorEnv(made, self.example, state, name)
        if env.mode_is_assumed:
            factory.notes.append(
                "the vector environment declares no metadata['autoreset_mode'], so it is taken to "
                "spend the step after an episode's end on the reset"
            )
        if not env.takes_seeds:
            factory.notes.append(
                "the vector environment takes no seed for each episode, so a resume begins new "
                "episodes, and the results depend on the number of ranks"
            )
        return env

    def training_in(
        self, make: Callable[[str], FlatEnv], goal_task: GoalTask | None = None
    ) -> "Environments":
        """Return a copy whose training environments come from `make(name)`. Tests are unchanged."""
        example = make(self.example.name)
        return replace(self, example=example, make_for_training=make, given_goal_task=goal_task)

    def wrapped(
        self, wrap: Callable[[FlatEnv], FlatEnv], goal_task: GoalTask | None = None
    ) -> "Environments":
        """Return a copy whose training environments are wrapped by `wrap`. Tests are unchanged."""
        return self.training_in(lambda name: wrap(self.make_for_training(name)), goal_task)

    def augmented(
        self, augmenter: ObservationAugmenter, goal_task: GoalTask | None = None
    ) -> "Environments":
        """Return a copy whose training environments have `augmenter` extend each observation."""
        wrapped = self.wrapped(lambda env: AugmentedEnv(env, augmenter), goal_task)
        return replace(wrapped, augmenter=augmenter)

    def require_goals(self) -> None:
        """Refuse an environment without goals, on which hindsight replay cannot work."""
        if not has_goals(self.example):
            raise UsageError(
                f"{env_name(self.factory.settings.env)} has no goals: hindsight needs observations "
                "with achieved_goal and desired_goal, and a compute_reward method"
            )

    @cached_property
    def goal_task(self) -> GoalTask:
        """The object that computes the task's rewards and terminations for any goal.

        The first use plays some random steps.
        """
        self.require_goals()
        task = self.given_goal_task or GoalTask(self.example)
        self.factory.notes.extend(task.notes)
        return task

    def tests_share_simulator_with(self, envs: Sequence[FlatEnv]) -> bool:
        """Tell whether the tests drive the same simulator as these workers' environments."""
        tested, *others = (FlatEnv(e.env, "the start-up check") for e in (self.tester.env, *envs))
        if not share_a_simulator(tested, others):
            return False
        if len(envs) > 1:
            raise UsageError(
                f"all instances of {env_name(self.factory.settings.env)} drive one simulator: "
                f"make a new environment at each call, or {_ONE_WORKER_PER_RANK}"
            )
        self.factory.notes.append(
            "tests share the worker's simulator, whose episode is then replayed"
        )
        return True
