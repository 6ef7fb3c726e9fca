"""Replay samplers, uniform and hindsight, which decide what is stored and how it is drawn."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpirl.datasets.episodes import Episodes
from mpirl.datasets.matching import info_rows
from mpirl.envs.goals import GoalTask
from mpirl.envs.stepping import Step
from mpirl.errors import UsageError
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.tolerance import GoalTolerance
from mpirl.settings.sampling import Strategy
from mpirl.storage.state import Stateful

# To find steps after which the achieved goal still moves, so many are tried for each sample. If too
# few of them move, those are repeated. If none does, a second and larger draw is tried.
MOVING_CANDIDATES = 2
MOVING_SECOND_LOOK = 1024
# To find the frontier, each draw compares so many desired goals with so many achieved ones.
FRONTIER_GOALS = 64
FRONTIER_CANDIDATES = 4096


def _with_successors(
    buffer: ReplayBuffer, transition_ids: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace each sampled transition that has no stored next step by a nearby one that has."""
    transition_ids = transition_ids.copy()
    last = np.flatnonzero(buffer.episode_range(transition_ids)[1] == transition_ids + 1)
    start, end = buffer.episode_range(transition_ids[last])
    neighbour = np.where(start - 2 >= buffer.oldest, start - 2, np.minimum(end, buffer.added - 1))
    earlier = rng.integers(start, np.maximum(end - 1, start + 1))
    transition_ids[last] = np.where(end - start > 1, earlier, neighbour)
    return transition_ids


@dataclass(frozen=True)
class SampleContents:
    """Options for the extra data that each replay sample holds beyond its own transition."""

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
    """A sampler that draws all stored transitions equally often, and reads them as stored."""

    def __init__(self, contents: SampleContents = _ONE_TRANSITION) -> None:
        self.contents = contents

    def widths(self, obs_size: int, action_size: int) -> dict[str, int]:
        """Return the names and widths of the columns that the replay buffer must have."""
        vectors = {"obs": obs_size, "next_obs": obs_size, "action": action_size}
        return {
            **vectors,
            "reward": 1,
            "terminated": 1,
            **dict.fromkeys(self.contents.info_keys, 1),
        }

    def columns(self, step: Step) -> dict[str, Any]:
        """Return the values that the replay buffer is to store for one environment step."""
        return step._asdict() | {name: step.info[name] for name in self.contents.info_keys}

    def recorded(self, episodes: Episodes, steps: np.ndarray) -> Rows:
        """Return a dataset's steps at these indices as rows for the replay buffer."""
        return episodes.transitions(steps)

    def sample(self, buffer: ReplayBuffer, count: int, rng: np.random.Generator) -> Rows:
        """Draw `count` transitions uniformly from the replay buffer, with replacement."""
        return self.read(buffer, rng.integers(buffer.oldest, buffer.added, count), rng)

    def read(
        self, buffer: ReplayBuffer, transition_ids: np.ndarray, rng: np.random.Generator
    ) -> Rows:
        """Return the transitions with these ids, and the ids themselves as the column `number`."""
        if self.contents.successor:
            transition_ids = _with_successors(buffer, transition_ids, rng)
        return buffer.take(transition_ids) | {"number": transition_ids[:, None]}

    def read_ahead(self, buffer: ReplayBuffer, later_ids: np.ndarray, first: Rows) -> Rows:
        """Return the rewards and terminations of the later steps of n-step samples.

        Their observations, which take most of the time, are read only if `contents` asks for them.
        """
        names = ("reward", "terminated", *["obs"] * self.contents.n_step_states)
        return {name: buffer.take_part(later_ids, name, slice(None)) for name in names}

    def following(self, later: Rows, first: Rows) -> Rows:
        """Give the later steps of n-step samples the same goals as the samples' first steps.

        `later` has equally many rows for each row of `first`. Without hindsight, nothing changes.
        """
        return later

    def for_demonstrations(self) -> "UniformSampler":
        """Return the sampler to use for demonstrations, whose actions are imitated."""
        return self


def goal_sources(
    strategy: Strategy, buffer: ReplayBuffer, transition_ids: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For hindsight, choose for each transition the step whose achieved goal becomes its goal.

    That step is of the same episode, and `strategy` says which steps may be chosen.
    """
    start, end = buffer.episode_range(transition_ids)
    if strategy == "final":
        return end - 1
    return rng.integers(transition_ids if strategy == "future" else start, end)


def _for_each_goal_value(name: str, given: float | Sequence[float], task: GoalTask) -> np.ndarray:
    """Return a setting's number for each value of a goal. It may give one number for all."""
    if np.size(given) not in (1, task.goal_size):
        raise UsageError(f"{name} has {np.size(given)} values, but a goal has {task.goal_size}")
    return np.resize(np.array(given, np.float32), task.layout.goal_size)


class HindsightSampler(UniformSampler):
    """A sampler for hindsight experience replay (HER; Andrychowicz et al. 2017).

    It replaces k of every k + 1 goals by achieved ones, and computes reward and termination anew.
    The keyword arguments are the settings of the same names.
    """

    saved = ("ends_on_success", "tolerance")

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
        goal_noise: float | Sequence[float] = 0.0,
        progress_reward: float | Sequence[float] = 0.0,
    ) -> None:
        super().__init__(contents)
        self.task = task
        self.strategy = strategy
        self.relabelled_fraction = k / (k + 1)
        self.moving_share = moving_share
        self.other_goal_share = other_goal_share
        self.frontier_share = frontier_share
        self.goal_noise = _for_each_goal_value("goal_noise", goal_noise, task)
        self.progress_reward = _for_each_goal_value("progress_reward", progress_reward, task)
        self.progress_reward[task.goal_size :] = 0  # an algorithm may have widened the goals
        # Noise that differs from value to value tells in which unit each is measured.
        self._goal_unit = self.goal_noise if self.goal_noise.all() else np.float32(1)
        # Without `compute_terminated`, only an episode that ends at its goal reveals this.
        self.ends_on_success = False
        self.tolerance = GoalTolerance()

    def widths(self, obs_size: int, action_size: int) -> dict[str, int]:
        """Return the widths of the replay buffer's columns, with two more for goal relabelling.

        Those two are `failed` and `info`.
        """
        extra = {"failed": 1, "info": self.task.info_fields.size}
        return super().widths(obs_size, action_size) | extra

    def columns(self, step: Step) -> dict[str, Any]:
        """Return the values that the replay buffer is to store for one environment step.

        `failed` marks a termination that another goal would not have prevented.
        """
        info = self.task.info_fields.encode(step.info)
        failed = step.terminated and not self._ended_by_goal(
            step.obs, step.next_obs, step.success, info
        )
        if self.tolerance.is_needed and not step.terminated:
            self._add_continuing(step.obs[None], step.next_obs[None], info[None])
        columns = super().columns(step) | {"failed": failed, "info": info}
        if self.task.replaces_step_rewards:
            layout = self.task.layout
            goals = step.next_obs[None, layout.achieved], step.obs[None, layout.desired]
            columns["reward"] = self.task.reward(*goals, info[None]).item()
        return columns

    def recorded(self, episodes: Episodes, steps: np.ndarray) -> Rows:
        """Return a dataset's steps at these indices as rows for the replay buffer."""
        rows = episodes.transitions(steps)
        info = info_rows(episodes, steps, self.task)
        failed = rows["terminated"].copy()
        successes = episodes.successes()
        for row in np.flatnonzero(failed):
            obs = rows["obs"][row]
            next_obs = rows["next_obs"][row]
            # The data may come from a task with other options, so without a recorded success this
            # task's reward decides.
            is_success = successes is not None and successes[episodes.episode_of[steps[row]]]
            success = 1.0 if is_success else None
            failed[row] = not self._ended_by_goal(obs, next_obs, success, info[row])
        continuing = rows["terminated"][:, 0] == 0
        if self.tolerance.is_needed and continuing.any():
            obs, next_obs = rows["obs"][continuing], rows["next_obs"][continuing]
            self._add_continuing(obs, next_obs, info[continuing])
        return rows | {"failed": failed, "info": info}

    def sample(self, buffer: ReplayBuffer, count: int, rng: np.random.Generator) -> Rows:
        """Draw `count` transitions, and relabel a fraction of them with achieved goals.

        `moving_share` of them are steps after which the achieved goal still moves, and
        `frontier_share` lead up to the outcomes that came nearest to desired goals.
        """
        transition_ids = rng.integers(buffer.oldest, buffer.added, count)
        if self.moving_share:
            # The frontier takes its fraction of these rows too, so there must be more of them.
            probability = self.moving_share / max(1 - self.frontier_share, self.moving_share)
            indices = np.flatnonzero(rng.random(count) < probability)
            moving = self._moving(buffer, MOVING_CANDIDATES * count, rng)
            if len(indices) and not len(moving) and MOVING_CANDIDATES * count < MOVING_SECOND_LOOK:
                moving = self._moving(buffer, MOVING_SECOND_LOOK, rng)
            if len(moving):
                transition_ids[indices] = np.resize(moving, len(indices))
        if not self.frontier_share:
            return self.read(buffer, transition_ids, rng)
        indices = np.flatnonzero(rng.random(count) < self.frontier_share)
        sources = goal_sources(self.strategy, buffer, transition_ids, rng)
        sources[indices] = rng.choice(self._frontier(buffer, rng), len(indices))
        transition_ids[indices] = rng.integers(
            buffer.episode_range(sources[indices])[0], sources[indices] + 1
        )
        return self.read(buffer, transition_ids, rng, sources)

    def read(
        self,
        buffer: ReplayBuffer,
        transition_ids: np.ndarray,
        rng: np.random.Generator,
        sources: np.ndarray | None = None,
    ) -> Rows:
        """Return the transitions with these ids, a fraction of them relabelled with new goals.

        `sources`, if given, are the transitions whose outcomes may become the goals.
        """
        rows = super().read(buffer, transition_ids, rng)
        return self._with_progress(self._with_new_goals(buffer, rows, rng, sources))

    def _with_new_goals(
        self, buffer: ReplayBuffer, rows: Rows, rng: np.random.Generator, sources: np.ndarray | None
    ) -> Rows:
        """Choose which of the rows get a new goal, and relabel those."""
        layout = self.task.layout
        rows["relabelled"] = rng.random((len(rows["obs"]), 1)) < self.relabelled_fraction
        if self.contents.served_goal:
            rows["served_obs"] = rows["obs"].copy()
        chosen = np.flatnonzero(rows["relabelled"])
        if len(chosen) == 0:
            return rows
        transition_ids = rows["number"][chosen, 0]
        if sources is None:
            sources = goal_sources(self.strategy, buffer, transition_ids, rng)
        else:
            start, end = buffer.episode_range(
                transition_ids
            )  # a replaced id may be of another episode
            sources = sources[chosen].clip(start, end - 1)
        goal = buffer.take_part(sources, "next_obs", layout.achieved)
        if self.contents.served_goal:
            is_later = sources >= transition_ids
            self.task.set_goals(rows["served_obs"], chosen[is_later], goal[is_later])
        if self.goal_noise.any():
            goal += self.goal_noise * rng.standard_normal(goal.shape, np.float32)
        if self.other_goal_share:
            other = np.flatnonzero(rng.random(len(chosen)) < self.other_goal_share)
            anywhere = rng.integers(buffer.oldest, buffer.added, len(other))
            goal[other] = buffer.take_part(anywhere, "obs", layout.desired)
        return self._relabel(rows, chosen, goal)

    def read_ahead(self, buffer: ReplayBuffer, later_ids: np.ndarray, first: Rows) -> Rows:
        """Return the later steps of n-step samples, relabelled with their first steps' goals."""
        return self._with_progress(self.following(buffer.take(later_ids), first))

    def following(self, later: Rows, first: Rows) -> Rows:
        """Relabel the later steps of n-step samples with the new goals of their first steps."""
        steps_per_row = len(later["obs"]) // len(first["obs"])
        chosen = np.flatnonzero(first["relabelled"].repeat(steps_per_row))
        goal = first["obs"][chosen // steps_per_row, self.task.layout.desired]
        return self._relabel(later, chosen, goal) if len(chosen) else later

    def for_demonstrations(self) -> "HindsightSampler":
        """Return a sampler for demonstrations, which relabels only with goals achieved later.

        An imitated action is a good example for those goals and for its own, but for no others.
        """
        sampler = copy(self)
        sampler.goal_noise, sampler.other_goal_share = np.zeros_like(self.goal_noise), 0.0
        if self.strategy == "episode":
            sampler.strategy = "future"
        return sampler

    def _relabel(self, rows: Rows, chosen: np.ndarray, goal: np.ndarray) -> Rows:
        """Give the `chosen` rows new goals, and the rewards and terminations that follow."""
        layout = self.task.layout
        for name in ("obs", "next_obs"):
            self.task.set_goals(rows[name], chosen, goal)
        outcome = rows["next_obs"][chosen, layout.achieved], goal, rows["info"][chosen]
        rows["reward"][chosen, 0] = self.task.reward(*outcome)
        rows["terminated"][chosen, 0] = (rows["failed"][chosen, 0] > 0) | self._ends(*outcome)
        return rows

    def _with_progress(self, rows: Rows) -> Rows:
        """Add to each reward by how much the step shortened the weighted distance to its goal."""
        if self.progress_reward.any():
            layout = self.task.layout
            goal = rows["obs"][:, layout.desired]  # the task may set another one after the step
            offsets = (
                np.stack([rows[name][:, layout.achieved] for name in ("obs", "next_obs")]) - goal
            )
            before, after = np.linalg.norm(offsets * self.progress_reward, axis=-1)
            rows["reward"][:, 0] += before - after
        return rows

    def _frontier(self, buffer: ReplayBuffer, rng: np.random.Generator) -> np.ndarray:
        """Find the transitions whose achieved goals are nearest to a sample of desired goals."""
        layout = self.task.layout
        stored = (buffer.oldest, buffer.added)
        candidates = rng.integers(*stored, FRONTIER_CANDIDATES)
        achieved = buffer.take_part(candidates, "next_obs", layout.achieved)
        desired = buffer.take_part(rng.integers(*stored, FRONTIER_GOALS), "obs", layout.desired)
        # Counted from a goal, so that float32 stays accurate.
        achieved, desired = ((each - desired[0]) / self._goal_unit for each in (achieved, desired))
        distances = np.square(achieved).sum(axis=1) - 2 * desired @ achieved.T  # less a constant
        return candidates[distances.argmin(axis=1)]

    def _moving(self, buffer: ReplayBuffer, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `count` transitions; return the ids of those after which the goal moves."""
        transition_ids = rng.integers(buffer.oldest, buffer.added, count)
        return transition_ids[self.still_moves(buffer, transition_ids)]

    def still_moves(self, buffer: ReplayBuffer, transition_ids: np.ndarray) -> np.ndarray:
        """Tell for each transition whether its achieved goal is not yet its episode's last one."""
        achieved = self.task.layout.achieved
        last = buffer.episode_range(transition_ids)[1] - 1
        now = buffer.take_part(transition_ids, "obs", achieved)
        final = buffer.take_part(last, "next_obs", achieved)
        info = buffer.take_part(transition_ids, "info", slice(None))
        return ~self.task.reaches(now, final, info)

    def _ends(self, achieved: np.ndarray, goal: np.ndarray, info: np.ndarray) -> np.ndarray | bool:
        """Tell for each relabelled transition whether its new goal would end the episode there."""
        if self.task.tells_ending:
            return self.task.terminated(achieved, goal, info)
        return self.ends_on_success and self.tolerance.covers(
            self.task.shortfall(achieved, goal, info)
        )

    def _add_continuing(self, obs: np.ndarray, next_obs: np.ndarray, info: np.ndarray) -> None:
        """Note that these steps did not reach their goals, which bounds the goal tolerance above.

        If a step moved the goal, the task may have judged it by the old or by the new goal, so the
        farther of the two counts.
        """
        layout = self.task.layout
        before, after = (
            self.task.shortfall(next_obs[:, layout.achieved], seen[:, layout.desired], info)
            for seen in (obs, next_obs)
        )
        self.tolerance.add_continuing(np.maximum(before, after))

    def _ended_by_goal(
        self, obs: np.ndarray, next_obs: np.ndarray, success: float | None, info: np.ndarray
    ) -> bool:
        """Tell whether a terminal step ended because its goal was reached.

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
        if succeeded:
            self.ends_on_success = True
            self.tolerance.add_ending(min(self.task.shortfall(*each).item() for each in outcomes))
        return succeeded
