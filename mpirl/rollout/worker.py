"""A worker: an environment, a memory and a random stream."""

from array import array
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np

from mpirl import logger
from mpirl.envs.boundary import Boundary
from mpirl.envs.process_state import restore_callers_state
from mpirl.envs.stepping import FlatEnv, Options, Step
from mpirl.rollout.episode_log import EpisodeLog
from mpirl.rollout.streams import episode_seed
from mpirl.state import State, Stateful, capture

MAX_REPLAYED_STEPS = 100_000


class Memory(Protocol):
    def add(self, step: Step) -> None: ...

    def end_episode(self) -> None: ...


T = TypeVar("T")
M = TypeVar("M", bound=Memory)


class Student(Stateful, Generic[T]):
    """A worker that takes no steps."""

    saved: ClassVar[tuple[str, ...]] = ("rng", "memory")

    def __init__(self, index: int, memory: T, rng: np.random.Generator) -> None:
        self.index, self.memory, self.rng = index, memory, rng

    def start(self, folder: Path) -> bool:
        """Whether it goes on exactly as it was saved."""
        return True


class Worker(Student[M]):
    """Simulators cannot be pickled, so an episode in progress is saved as its seed and actions."""

    saved = (*Student.saved, "log", "_episode_seed")

    def __init__(
        self,
        index: int,
        env: FlatEnv,
        memory: M,
        rng: np.random.Generator,
        log: EpisodeLog,
        *,
        shares_simulator: bool = False,
    ) -> None:
        """With `shares_simulator`, tests and other stages use the worker's simulator too."""
        super().__init__(index, memory, rng)
        self.env, self.log = env, log
        self._shares_simulator = shares_simulator
        self._resets_seen = 0  # the process's count of resets after this worker's last
        self._has_warned = False
        self._episode_seed: int | None = None
        self._actions = array("f")
        self.options: Options = None  # of the episode in progress
        self.choose_options: Callable[[Worker[M]], Options] = lambda _: None

    def start(self, folder: Path) -> bool:
        """Begin the first episode, or rebuild a saved one. False if that had to be given up."""
        self.log.open(folder / f"{self.index}.0.monitor.csv")
        saved_seed = self._episode_seed
        is_rebuilt = saved_seed is not None and self._rebuild_episode(saved_seed)
        if not is_rebuilt:
            self._begin_episode()
        restore_callers_state()
        return is_rebuilt or saved_seed is None

    def reclaim_simulator(self) -> None:
        """If others have used a shared simulator, bring it back to where this worker left it."""
        if not self._shares_simulator or self._resets_seen == Boundary.resets:
            return
        assert self._episode_seed is not None
        if not self._rebuild_episode(self._episode_seed):
            if self.log.length and not self._has_warned:
                self._has_warned = True
                logger.warn(
                    "tests use the simulator that trains, and it does not repeat an episode from "
                    "its seed, so each test cuts the training episode in progress"
                )
            self._begin_episode()

    def step(self, action: np.ndarray) -> None:
        action = action.astype(np.float32)
        step = self.env.step(action)
        self.memory.add(step)
        self.log.add(step)
        if self.log.length <= MAX_REPLAYED_STEPS:
            self._actions.frombytes(action.tobytes())
        if step.ends_episode:
            self._begin_episode()

    def state_dict(self) -> State:
        return super().state_dict() | {
            "actions": capture(np.array(self._actions, dtype=np.float32)),
            "obs": capture(self.env.obs),
            "steps": self.env.steps,
            "options": self.options,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._actions = array("f", state["actions"].numpy().tobytes())
        self.env.obs, self.env.steps = state["obs"].numpy().copy(), state["steps"]
        self.options = state.get("options")

    def _begin_episode(self) -> None:
        self.memory.end_episode()
        self.options = self.choose_options(self)
        self._episode_seed = episode_seed(self.rng)
        del self._actions[:]
        self.log.begin_episode()
        self._reset(self._episode_seed)

    def _reset(self, seed: int) -> None:
        self.env.reset(seed, self.options)
        self._resets_seen = Boundary.resets

    def _rebuild_episode(self, seed: int) -> bool:
        if self.log.length > MAX_REPLAYED_STEPS:
            return False
        expected, steps = self.env.obs, self.env.steps
        self._reset(seed)
        actions = np.array(self._actions, dtype=np.float32).reshape(-1, self.env.actions.size)
        replayed_return, ended = 0.0, False
        for step in map(self.env.step, actions):
            replayed_return += step.reward
            if ended := step.ends_episode:
                break
        self.env.steps = steps
        # The return gives away wrappers with a memory of their own, such as an exploration bonus.
        same = replayed_return == self.log.episode_return and np.array_equal(self.env.obs, expected)
        return same and not ended
