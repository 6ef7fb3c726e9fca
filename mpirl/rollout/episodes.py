"""The loop that plays and scores whole episodes, for tests, `eval`, `play`, `collect` and `cem`."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from mpirl.envs.layers import Env, declared_time_limit
from mpirl.envs.process_state import restore_callers_state
from mpirl.envs.stepping import Options, Step
from mpirl.mpi.world import World
from mpirl.policy.policy import Policy
from mpirl.storage.state import Stateful

Scores = dict[str, float]
T = TypeVar("T")

ENDLESS_STEPS = 50_000  # an episode that lasts so long shows that the environment never ends one
ENDLESS_CAP = 1000  # the length of episodes in such an environment


class SteppedEnv(Protocol):
    """An environment that keeps its latest observation, as `FlatEnv` does."""

    obs: Any

    def reset(self, seed: int, options: Options = None) -> None:
        """Begin an episode, and put its first observation in `obs`."""

    def step(self, action: Any) -> Step:
        """Take an action, update `obs` and return the transition."""


class EpisodeCap(Stateful):
    """Decides after how many steps an evaluation episode is cut off.

    The user may give that number. Otherwise episodes run to their own end, until one of them
    shows that the environment is endless.
    """

    saved = ("endless",)

    def __init__(self, env: Env, given: int | None = None) -> None:
        self.given = given
        self._time_limit = declared_time_limit(env)
        self.endless = False

    @property
    def steps(self) -> int:
        """The number of steps after which an evaluation episode is cut off, as known so far."""
        if self.given is not None:
            return self.given
        if self.endless:
            return self._time_limit or ENDLESS_CAP
        return max(ENDLESS_STEPS, self._time_limit or 0)

    def note_cut(self) -> None:
        """Note that an episode was cut off at the step limit.

        Unless the user set that limit, the environment now counts as one whose episodes never end.
        """
        self.endless = self.given is None

    def explain(self, flag: str) -> str:
        """Return a message on why episodes were cut off. `flag` is the one that sets the limit."""
        if self.given is not None:
            return f"cut at --{flag}={self.given}"
        return (
            f"cut at {self.steps} steps, since one had not ended after {ENDLESS_STEPS}; "
            f"--{flag} sets another cap"
        )

    def play_all(self, count: int, play: Callable[[int], T], world: World) -> list[T]:
        """Play `count` episodes, split over the ranks, and return all results. Collective.

        `play(number)` plays one of them. If an episode shows that the environment is endless, all
        are played again under the new cap, so that the results do not depend on which rank played
        which.
        """
        while True:
            was_endless = self.endless
            own_results = []
            for number in world.share(count):
                own_results.append(play(number))
                if self.endless != was_endless:
                    break
            of_ranks = world.allgather((self.endless, own_results))
            self.endless = any(endless for endless, _ in of_ranks)
            if self.endless == was_endless:
                return [result for _, results in of_ranks for result in results]


class Episode:
    """A test episode in progress, which keeps its return, length and success, but no steps."""

    def __init__(
        self,
        env: SteppedEnv,
        seed: int,
        options: Options,
        cap: EpisodeCap,
        policy: Policy | None = None,
    ) -> None:
        """Begin an episode by resetting `env`.

        A `policy` is told of each step, in case it keeps a state.
        """
        self.env = env
        self._cap = cap
        self._policy = policy
        self.length = 0
        self.total_reward = 0.0
        self.success: float | None = None  # as long as no step has reported it
        self.over = self.was_cut = False
        env.reset(seed, options)

    def step(self, action: Any) -> Step:
        """Take an action, update the episode's return and success, and note whether it is over."""
        step = self.env.step(action)
        self.length += 1
        self.total_reward += step.reward
        if (success := step.success) is not None or self.success is not None:
            self.success = success or 0.0
        self.was_cut = not step.ends_episode and self.length >= self._cap.steps
        self.over = step.ends_episode or self.was_cut
        if self.was_cut:
            self._cap.note_cut()
        if self._policy is not None:
            self._policy.remember(step.obs, step.action, step.reward, step.next_obs, self.over)
        if self.over:
            restore_callers_state()
        return step

    def play(self, act: Callable[[Any], Any]) -> Iterator[Step]:
        """Play the episode to its end and yield each step. `act` maps observations to actions."""
        while not self.over:
            yield self.step(act(self.env.obs))

    def scores(self) -> Scores:
        """Return the episode's return and length, and whether it succeeded or was cut off.

        A score that is absent counts as 0 in the logged means.
        """
        scores = {"return": self.total_reward, "length": self.length}
        if self.success is not None:
            scores["success_rate"] = self.success
        if self.was_cut:
            scores["cut_rate"] = 1.0
        return scores
