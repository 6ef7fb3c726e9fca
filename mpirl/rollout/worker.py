"""Defines a worker: one environment, one random generator, and a store for the steps it takes."""

from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from mpirl import logger
from mpirl.envs.boundary import Boundary
from mpirl.envs.process_state import restore_callers_state
from mpirl.envs.stepping import FlatEnv, Options, Step
from mpirl.envs.vector import RowSteps
from mpirl.rollout.episode_log import EpisodeLog
from mpirl.rollout.seeding import episode_seed
from mpirl.storage.state import Declaration, State, Stateful, to_stored

MAX_REPLAYED_STEPS = 100_000  # of an episode in progress; a longer one is not rebuilt on resume


class Experience(Protocol):
    """The store in which a worker puts its steps: a replay buffer, or an on-policy rollout."""

    def add(self, step: Step) -> None:
        """Store one environment step in the replay buffer or the rollout."""

    def end_episode(self) -> None:
        """Mark the end of an episode in the store, so that the next step begins a new one."""


T = TypeVar("T")
E = TypeVar("E", bound=Experience)


class WorkerState(Stateful, Generic[T]):
    """A worker's random generator and stored experience, without an environment.

    Training from a dataset uses it as it is, and `Worker` adds the environment.
    """

    saved: ClassVar[Declaration] = ("rng", "experience", "shaper_state")

    def __init__(
        self,
        index: int,
        experience: T,
        rng: np.random.Generator,
        shaper_state: dict[str, Any] | None = None,
    ) -> None:
        """Set up the worker numbered `index`, with its store of experience and its generator.

        `shaper_state` is what reward shapers keep for this worker, to be saved with it.
        """
        self.index = index
        self.experience = experience
        self.rng = rng
        self.shaper_state = shaper_state or {}


class Worker(WorkerState[E]):
    """A worker, which steps its own copy of the environment and stores and logs the steps.

    Simulators cannot be pickled, so an episode in progress is saved as its seed and actions.
    """

    saved = (*WorkerState.saved, "log", "episode_seed")

    def __init__(
        self,
        index: int,
        experience: E,
        rng: np.random.Generator,
        shaper_state: dict[str, Any] | None = None,
        *,
        env: FlatEnv,
        log: EpisodeLog,
        choose_options: Callable[["Worker[E]"], Options] = lambda _: None,
        shares_simulator: bool = False,
    ) -> None:
        """Set up a worker that steps `env`, stores the steps and reports episodes to `log`.

        With `shares_simulator`, tests and other stages use the worker's simulator too.
        """
        super().__init__(index, experience, rng, shaper_state)
        self.env = env
        self.log = log
        self._choose_options = choose_options
        self._shares_simulator = shares_simulator
        self._resets_seen = 0  # the process's count of resets after this worker's last
        self._has_warned = False
        self.episode_seed: int | None = None
        self._actions = array("f")
        self.options: Options = None  # of the reset that began the episode in progress

    def start(self, folder: Path) -> bool:
        """Begin the worker's first episode, or on a resume replay the one that was in progress.

        Return false if that episode could not be rebuilt.
        """
        self.log.open(self.monitor_path(folder))
        saved_seed = self.episode_seed
        is_rebuilt = saved_seed is not None and self._rebuild_episode(saved_seed)
        if not is_rebuilt:
            self._begin_episode()
        restore_callers_state()
        return is_rebuilt or saved_seed is None

    def monitor_path(self, folder: Path) -> Path:
        """Return the path of the file that lists the worker's episodes."""
        return folder / f"{self.index}.0.monitor.csv"

    def reclaim_simulator(self) -> None:
        """If others have used a shared simulator, bring it back to where this worker left it."""
        if not self._shares_simulator or self._resets_seen == Boundary.resets:
            return
        assert self.episode_seed is not None
        if not self._rebuild_episode(self.episode_seed):
            if self.log.length and not self._has_warned:
                self._has_warned = True
                logger.warn(
                    "tests use the simulator that trains, and it does not repeat an episode from "
                    "its seed, so each test cuts the training episode in progress"
                )
            self._begin_episode()

    def step(self, action: np.ndarray) -> None:
        """Take one action, store and log the step, and begin a new episode if this one ends."""
        action = action.astype(np.float32)
        step = self.env.step(action)
        self.experience.add(step)
        self.log.add(step)
        if self.log.length <= MAX_REPLAYED_STEPS:
            self._actions.frombytes(action.tobytes())
        if step.ends_episode:
            self._begin_episode()

    def add_steps(self, steps: RowSteps, *, may_replay: bool) -> None:
        """Store and log the steps that a vector environment took in this worker's row."""
        experience: Any = self.experience
        experience.add_steps(steps)
        self.log.add_steps(steps)
        self.env.steps += int(steps.is_real.sum())
        if may_replay and self.log.length <= MAX_REPLAYED_STEPS:
            if self.log.length <= len(steps.action):
                del self._actions[:]
            self._actions.frombytes(
                steps.action[max(len(steps.action) - self.log.length, 0) :].tobytes()
            )

    def episode_actions(self) -> np.ndarray:
        """Return the actions of the episode in progress, shape [steps, size]."""
        return np.array(self._actions, dtype=np.float32).reshape(-1, self.env.actions.size)

    def forget_episode(self) -> int:
        """Close the episode in progress, and return the seed with which to begin the next."""
        self.experience.end_episode()
        self.options = self._choose_options(self)
        self.episode_seed = seed = episode_seed(self.rng)
        del self._actions[:]
        self.log.begin_episode()
        return seed

    def state_dict(self) -> State:
        """Return the worker's state, with the actions that rebuild the episode in progress."""
        return super().state_dict() | {
            "actions": to_stored(np.array(self._actions, dtype=np.float32)),
            "obs": to_stored(self.env.obs),
            "steps": self.env.steps,
            "options": self.options,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore the worker from a checkpoint. Its episode is replayed only later, in `start`."""
        super().load_state_dict(state)
        self._actions = array("f", state["actions"].numpy().tobytes())
        self.env.obs = state["obs"].numpy().copy()
        self.env.steps = state["steps"]
        self.options = state["options"]

    def _begin_episode(self) -> None:
        self._reset(self.forget_episode())

    def _reset(self, seed: int) -> None:
        self.env.reset(seed, self.options)
        self._resets_seen = Boundary.resets

    def _rebuild_episode(self, seed: int) -> bool:
        """Rebuild the episode in progress by replaying its actions from its seed.

        Return whether that led to the same observation and return as before.
        """
        if self.log.length > MAX_REPLAYED_STEPS:
            return False
        expected = self.env.obs
        steps = self.env.steps
        self._reset(seed)
        replayed_return = 0.0
        ended = False
        for action in self.episode_actions():
            if not self.env.allows(action):  # the episode has taken another course
                self.env.steps = steps
                return False
            step = self.env.step(action)
            replayed_return += step.reward
            if ended := step.ends_episode:
                break
        self.env.steps = steps
        # The return gives away wrappers with a memory of their own, such as an exploration bonus.
        same = replayed_return == self.log.episode_return and np.array_equal(self.env.obs, expected)
        return same and not ended
