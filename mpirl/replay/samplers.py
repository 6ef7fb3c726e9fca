"""A sampler decides what is stored of a step, which transitions are drawn, and how they read."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpirl.datasets.episodes import Episodes
from mpirl.datasets.matching import info_rows
from mpirl.envs.goals import GoalTask
from mpirl.envs.stepping import Step
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.settings.replay import Strategy
from mpirl.storage.state import Stateful

MOVING_CANDIDATES = 2  # looked at for each sample; where too few of them move, those repeat
MOVING_SECOND_LOOK = 1024  # candidates, where a smaller number held none that moves
FRONTIER_GOALS, FRONTIER_CANDIDATES = 64, 4096  # desired and achieved ones, compared at each draw


def off_the_last(buffer: ReplayBuffer, numbers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The last stored transition of an episode gives way to another that has a successor."""
    numbers = numbers.copy()
    last = np.flatnonzero(buffer.episode_range(numbers)[1] == numbers + 1)
    start, end = buffer.episode_range(numbers[last])
    neighbour = np.where(start - 2 >= buffer.oldest, start - 2, np.minimum(end, buffer.added - 1))
    earlier = rng.integers(start, np.maximum(end - 1, start + 1))
    numbers[last] = np.where(end - start > 1, earlier, neighbour)
    return numbers


@dataclass(frozen=True)
class SampleContents:
    """What each sample from a replay is to hold beyond its own transition."""

    # With n-step returns, the observations that the steps pass: a batch's `between_obs`.
    n_step_states: bool = False
    # Under hindsight, the observation with a goal that the action really served: `served_obs`.
    served_goal: bool = False
    # The observation after `next_obs`, as the column `third_obs`. Episodes' last steps have none,
    # and are not drawn.
    successor: bool = False
    # Numbers in a step's `info`, each as a column of its own.
    info_keys: tuple[str, ...] = ()


_ONE_TRANSITION = SampleContents()


class UniformSampler(Stateful):
    """Draws every stored transition with the same chance, and reads it as it was stored."""

    def __init__(self, contents: SampleContents = _ONE_TRANSITION) -> None:
        self.contents = contents

    def widths(self, obs_size: int, action_size: int) -> dict[str, int]:
        """The columns that its buffer needs."""
        vectors = {"obs": obs_size, "next_obs": obs_size, "action": action_size}
        return {
            **vectors,
            "reward": 1,
            "terminated": 1,
            **dict.fromkeys(self.contents.info_keys, 1),
        }

    def columns(self, step: Step) -> dict[str, Any]:
        return step._asdict() | {name: step.info[name] for name in self.contents.info_keys}

    def recorded(self, episodes: Episodes, steps: np.ndarray) -> Rows:
        """The columns of many steps of a dataset."""
        return episodes.transitions(steps)

    def sample(self, buffer: ReplayBuffer, count: int, rng: np.random.Generator) -> Rows:
        return self.read(buffer, rng.integers(buffer.oldest, buffer.added, count), rng)

    def read(self, buffer: ReplayBuffer, numbers: np.ndarray, rng: np.random.Generator) -> Rows:
        if self.contents.successor:
            numbers = off_the_last(buffer, numbers, rng)
        return buffer.take(numbers) | {"number": numbers[:, None]}

    def following(self, later: Rows, first: Rows) -> Rows:
        """Reads like `first` the transitions that follow it, as many for each of its rows."""
        return later

    def for_demonstrations(self) -> "UniformSampler":
        """The sampler for transitions whose actions are imitated."""
        return self


def goal_sources(
    strategy: Strategy, buffer: ReplayBuffer, numbers: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each transition, the one of its episode whose outcome becomes its goal."""
    start, end = buffer.episode_range(numbers)
    if strategy == "final":
        return end - 1
    return rng.integers(numbers if strategy == "future" else start, end)


class HindsightSampler(UniformSampler):
    """Replaces k of every k+1 goals by achieved ones (Andrychowicz et al. 2017)."""

    saved = ("ends_on_success",)

    def __init__(
        self,
        task: GoalTask,
        strategy: Strategy,
        k: float,
        contents: SampleContents = _ONE_TRANSITION,
        *,
        moving_share: float = 0.0,
        other_goal_share: float = 0.0,
        frontier_share: float = 0.0,
        goal_noise: float = 0.0,
    ) -> None:
        super().__init__(contents)
        self.task, self.strategy, self.share = task, strategy, k / (k + 1)
        self.moving_share, self.other_goal_share = moving_share, other_goal_share
        self.frontier_share, self.goal_noise = frontier_share, goal_noise
        # Without `compute_terminated`, only an episode that ends at its goal reveals this.
        self.ends_on_success = False

    def widths(self, obs_size: int, action_size: int) -> dict[str, int]:
        extra = {"failed": 1, "info": self.task.info_fields.size}
        return super().widths(obs_size, action_size) | extra

    def columns(self, step: Step) -> dict[str, Any]:
        """`failed` marks a termination that another goal would not have prevented."""
        info = self.task.info_fields.encode(step.info)
        failed = step.terminated and not self._ended_by_goal(
            step.obs, step.next_obs, step.success, info
        )
        columns = super().columns(step) | {"failed": failed, "info": info}
        if self.task.replaces_step_rewards:
            layout = self.task.layout
            goals = step.next_obs[None, layout.achieved], step.obs[None, layout.desired]
            columns["reward"] = self.task.reward(*goals, info[None]).item()
        return columns

    def recorded(self, episodes: Episodes, steps: np.ndarray) -> Rows:
        rows, info = episodes.transitions(steps), info_rows(episodes, steps, self.task)
        failed = rows["terminated"].copy()
        for row in np.flatnonzero(failed):
            obs, next_obs = rows["obs"][row], rows["next_obs"][row]
            failed[row] = not self._ended_by_goal(obs, next_obs, None, info[row])
        return rows | {"failed": failed, "info": info}

    def sample(self, buffer: ReplayBuffer, count: int, rng: np.random.Generator) -> Rows:
        numbers = rng.integers(buffer.oldest, buffer.added, count)
        if self.moving_share:
            # The frontier takes its share of these places too, so there must be more of them.
            chance = self.moving_share / max(1 - self.frontier_share, self.moving_share)
            places = np.flatnonzero(rng.random(count) < chance)
            moving = self._moving(buffer, MOVING_CANDIDATES * count, rng)
            if len(places) and not len(moving) and MOVING_CANDIDATES * count < MOVING_SECOND_LOOK:
                moving = self._moving(buffer, MOVING_SECOND_LOOK, rng)
            if len(moving):
                numbers[places] = np.resize(moving, len(places))
        if not self.frontier_share:
            return self.read(buffer, numbers, rng)
        places = np.flatnonzero(rng.random(count) < self.frontier_share)
        sources = goal_sources(self.strategy, buffer, numbers, rng)
        sources[places] = rng.choice(self._frontier(buffer, rng), len(places))
        numbers[places] = rng.integers(
            buffer.episode_range(sources[places])[0], sources[places] + 1
        )
        return self.read(buffer, numbers, rng, sources)

    def read(
        self,
        buffer: ReplayBuffer,
        numbers: np.ndarray,
        rng: np.random.Generator,
        sources: np.ndarray | None = None,
    ) -> Rows:
        """`sources`, if given, are the transitions whose outcomes may become the goals."""
        rows, layout = super().read(buffer, numbers, rng), self.task.layout
        rows["relabelled"] = rng.random((len(numbers), 1)) < self.share
        if self.contents.served_goal:
            rows["served_obs"] = rows["obs"].copy()
        chosen = np.flatnonzero(rows["relabelled"])
        if len(chosen) == 0:
            return rows
        numbers = rows["number"][chosen, 0]
        if sources is None:
            sources = goal_sources(self.strategy, buffer, numbers, rng)
        else:
            start, end = buffer.episode_range(numbers)  # `off_the_last` may have changed episode
            sources = sources[chosen].clip(start, end - 1)
        goal = buffer.take_part(sources, "next_obs", layout.achieved)
        if self.contents.served_goal:
            ahead = sources >= numbers
            self.task.set_goals(rows["served_obs"], chosen[ahead], goal[ahead])
        if self.goal_noise:
            goal += self.goal_noise * rng.standard_normal(goal.shape, np.float32)
        if self.other_goal_share:
            other = np.flatnonzero(rng.random(len(chosen)) < self.other_goal_share)
            anywhere = rng.integers(buffer.oldest, buffer.added, len(other))
            goal[other] = buffer.take_part(anywhere, "obs", layout.desired)
        return self._relabel(rows, chosen, goal)

    def following(self, later: Rows, first: Rows) -> Rows:
        each = len(later["obs"]) // len(first["obs"])
        chosen = np.flatnonzero(first["relabelled"].repeat(each))
        goal = first["obs"][chosen // each, self.task.layout.desired]
        return self._relabel(later, chosen, goal) if len(chosen) else later

    def for_demonstrations(self) -> "HindsightSampler":
        """An action is an example only for its own goal, and for those that it led up to."""
        sampler = copy(self)
        sampler.goal_noise = sampler.other_goal_share = 0.0
        if self.strategy == "episode":
            sampler.strategy = "future"
        return sampler

    def _relabel(self, rows: Rows, chosen: np.ndarray, goal: np.ndarray) -> Rows:
        layout = self.task.layout
        for name in ("obs", "next_obs"):
            self.task.set_goals(rows[name], chosen, goal)
        outcome = rows["next_obs"][chosen, layout.achieved], goal, rows["info"][chosen]
        rows["reward"][chosen, 0] = self.task.reward(*outcome)
        rows["terminated"][chosen, 0] = (rows["failed"][chosen, 0] > 0) | self._ends(*outcome)
        return rows

    def _frontier(self, buffer: ReplayBuffer, rng: np.random.Generator) -> np.ndarray:
        """For each of some desired goals, the step among many whose outcome came nearest."""
        layout, stored = self.task.layout, (buffer.oldest, buffer.added)
        candidates = rng.integers(*stored, FRONTIER_CANDIDATES)
        achieved = buffer.take_part(candidates, "next_obs", layout.achieved)
        desired = buffer.take_part(rng.integers(*stored, FRONTIER_GOALS), "obs", layout.desired)
        achieved, desired = achieved - desired[0], desired - desired[0]  # keeps float32 accurate
        distances = np.square(achieved).sum(axis=1) - 2 * desired @ achieved.T  # less a constant
        return candidates[distances.argmin(axis=1)]

    def _moving(self, buffer: ReplayBuffer, count: int, rng: np.random.Generator) -> np.ndarray:
        """Of `count` random steps, those that start short of what their episode achieves."""
        numbers = rng.integers(buffer.oldest, buffer.added, count)
        achieved, last = self.task.layout.achieved, buffer.episode_range(numbers)[1] - 1
        now = buffer.take_part(numbers, "obs", achieved)
        final = buffer.take_part(last, "next_obs", achieved)
        info = buffer.take_part(numbers, "info", slice(None))
        return numbers[~self.task.reaches(now, final, info)]

    def _ends(self, achieved: np.ndarray, goal: np.ndarray, info: np.ndarray) -> np.ndarray | bool:
        if self.task.tells_ending:
            return self.task.terminated(achieved, goal, info)
        return self.ends_on_success and self.task.reaches(achieved, goal, info)

    def _ended_by_goal(
        self, obs: np.ndarray, next_obs: np.ndarray, success: float | None, info: np.ndarray
    ) -> bool:
        """Whether a terminal step ended because its goal was reached.

        That is the goal that it was taken for, or the next one in a task that moves its goal first.
        """
        layout = self.task.layout
        outcomes = [
            (next_obs[None, layout.achieved], seen[None, layout.desired], info[None])
            for seen in (obs, next_obs)
        ]
        if self.task.tells_ending:
            return any(self.task.terminated(*outcome).item() for outcome in outcomes)
        if success is None:
            succeeded = any(self.task.reaches(*outcome).item() for outcome in outcomes)
        else:
            succeeded = bool(success)
        self.ends_on_success |= succeeded
        return succeeded
