"""Computes a goal environment's rewards and terminations for goals that hindsight substitutes.

Users write `compute_reward` and `compute_terminated` for single goals, for batches or for both, and
some are silently wrong on a batch. A short random rollout at the start shows how each must be
called.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mpirl.envs.goal_wrappers import (
    goals_are_stacked,
    reward_wrappers,
    through_wrappers,
    watching_own_goals,
)
from mpirl.envs.info_fields import Info, InfoFields, WatchedInfo
from mpirl.envs.layers import optional
from mpirl.envs.process_state import default_dtype, restore_callers_state, users_dtype
from mpirl.envs.spaces import ObservationLayout, nested
from mpirl.envs.stepping import FlatEnv, Step
from mpirl.errors import TrainingError, UsageError, one_line

PROBE_STEPS = 19  # prime, so that a batch's length is unlikely to equal a goal's
PROBE_EPISODE_STEPS = 7


def has_goals(env: FlatEnv) -> bool:
    """Tell whether an environment has achieved and desired goals, and a `compute_reward`."""
    return env.layout.goal_size > 0 and optional(env.env, "compute_reward") is not None


def for_hindsight(env: FlatEnv) -> FlatEnv:
    """Return a handle on `env` whose flat observations end in goals that can be replaced."""
    stacked = goals_are_stacked(env.env)
    return env.with_layout(env.layout.for_hindsight(goals_are_stacked=stacked))


def random_episodes(env: FlatEnv, count: int, longest: int) -> tuple[list[Step], np.ndarray | None]:
    """Take `count` random steps, in episodes of at most `longest` steps, and return them.

    Also return their goals as they were before the outer wrappers, or None without such wrappers.
    """
    steps: list[Step] = []
    own_goals, rng = [], np.random.default_rng(0)
    with watching_own_goals(env.env) as latest:
        for number in range(count):
            if number % longest == 0 or steps[-1].ends_episode:
                env.reset(number)
            step = env.step(env.random_action(rng))
            # Copied, since the environment may reuse the dict and its arrays.
            info = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in step.info.items()}
            steps.append(step._replace(info=info))
            own_goals += [goals for goals in latest if goals is not None]
    restore_callers_state()
    return steps, np.stack(own_goals) if own_goals else None


def _pairings(achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Build pairs of goals on which to test `compute_reward`.

    Each achieved goal is paired with its desired goal, with itself, and with another achieved one.
    """
    return np.tile(achieved, (3, 1)), np.concatenate([desired, achieved, np.roll(achieved, 1, 0)])


def _are_close(values: np.ndarray, expected: np.ndarray, share: float) -> np.ndarray:
    """Tell which values are within a `share` of the largest expected one, whatever their unit."""
    return np.abs(values - expected) <= share * np.abs(expected).max(initial=0)


def _goals_changed() -> UsageError:
    return UsageError(
        "a wrapper changes the goals, so the environment's compute_reward is wrong for them: leave "
        "the goals as they are, or give that wrapper a compute_reward of its own"
    )


class _GoalFunction:
    """A user's `compute_reward` or `compute_terminated`, called in the form that it accepts."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._users_function = function
        self._needs_batches = False  # with a list of infos, as Stable-Baselines3 calls it
        self.takes_batches = False

    def _function(self, *arguments: Any) -> Any:
        with default_dtype(users_dtype()):
            return self._users_function(*arguments)

    def try_rows(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Info]) -> None:
        """Test whether a user's goal function, such as `compute_reward`, takes single goals.

        If it does not, it must take batches, or it is refused.
        """
        try:
            self._by_row(achieved, desired, infos)
        except NotImplementedError:
            raise
        except Exception as error:
            self._needs_batches = True
            with suppress(Exception):
                self._by_row(achieved, desired, infos)
                return
            raise UsageError(f"the environment's {self.name} fails: {one_line(error)}") from error

    def try_batch(self, fields: InfoFields, *rows: np.ndarray) -> None:
        """Test whether a user's `compute_reward` or `compute_terminated` is right on batches.

        It must give a batch the same answers as its single rows.
        """
        complete = ~np.isnan(rows[-1]).any(axis=1)  # only these are ever passed as a batch
        rows = tuple(part[complete] for part in rows)
        expected = self(fields, *rows)
        self.takes_batches = True
        agrees = False
        with suppress(Exception):  # whatever the reason, it cannot take a batch
            agrees = bool(_are_close(self(fields, *rows), expected, 1e-4).all())
        self.takes_batches = agrees and bool(complete.any())

    def __call__(
        self, fields: InfoFields, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray
    ) -> np.ndarray:
        try:
            if not self.takes_batches or np.isnan(info).any():
                answers = self._by_row(achieved, desired, [*map(fields.decode, info)])
            elif self._needs_batches:
                answers = self._function(achieved, desired, np.array([*map(fields.decode, info)]))
            else:
                answers = self._function(achieved, desired, fields.decode(info))
        except KeyError as error:
            error.add_note("Hindsight stores only the fields of info that the first steps report.")
            raise
        return np.broadcast_to(np.ravel(answers), len(achieved)).astype(np.float32)

    def _by_row(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Info]) -> Any:
        rows = zip(achieved, desired, infos, strict=True)
        if self._needs_batches:
            rows = zip(achieved[:, None], desired[:, None], np.array(infos)[:, None], strict=True)
        return [np.asarray(self._function(*row)).item() for row in rows]


class GoalTask:
    """Computes a goal environment's rewards and terminations for any batch of goals.

    Its methods take flat achieved and desired goals [B, goal_size], and each step's `info` as a row
    that `info_fields` has encoded.
    """

    def __init__(
        self,
        env: FlatEnv,
        for_new_goal: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Probe `env` with a few random steps, to learn how its goal functions must be called.

        `for_new_goal` is for observations with values that depend on the goal. From such
        observations and new goals, it computes all that comes before their two goals.
        """
        self.for_new_goal = for_new_goal
        self.layout = layout = env.layout
        self._leaves = [replace(leaf, path=leaf.path[1:]) for leaf in layout.goal_leaves]
        self._origin = layout.origin[layout.desired]
        self.goal_size = layout.goal_size
        self._reward_wrappers = reward_wrappers(env.env)
        steps, own_goals = random_episodes(env, PROBE_STEPS, PROBE_EPISODE_STEPS)
        seen = np.stack([step.next_obs for step in steps])
        if own_goals is not None:
            own_goals = (own_goals - layout.origin[layout.own_size :]).astype(np.float32)
            self._require_shift(own_goals, seen)
        achieved, desired = _pairings(seen[:, layout.achieved], seen[:, layout.desired])
        goals = self._as_goals(achieved, desired)
        infos = [step.info for step in steps] * 3

        read_keys: set[str] = set()
        self._functions: dict[str, _GoalFunction] = {}
        for name in ("compute_reward", "compute_terminated"):
            if method := optional(env.env, name):
                if self._leaves[0].path:
                    method = partial(self._call_on_nested, method)
                function = _GoalFunction(name, method)
                with suppress(NotImplementedError):
                    function.try_rows(
                        goals[0], goals[1], [WatchedInfo(i, read_keys) for i in infos]
                    )
                    self._functions[name] = function
        if "compute_reward" not in self._functions:
            raise UsageError("the environment's compute_reward is not implemented")
        self.info_fields = InfoFields(read_keys, infos)
        info = np.stack([*map(self.info_fields.encode, infos)])

        self.notes: list[str] = []
        for name, function in self._functions.items():
            function.try_batch(self.info_fields, *goals, info)
            if not function.takes_batches:
                self.notes.append(
                    f"{name} is wrong on a batch, so it is called row by row (slower)"
                )
        rewards = self.reward(achieved, desired, info)
        if own_goals is not None:
            unwrapped = self.reward(*_pairings(*np.split(own_goals, 2, axis=1)), info)
            relabelled = slice(len(steps), None)
            if not _are_close(rewards[relabelled], unwrapped[relabelled], 1e-3).all():
                raise _goals_changed()

        own, *others = rewards.reshape(3, -1)
        self.replaces_step_rewards = False
        if (others == own).all():
            self.notes.append("compute_reward seems to ignore its goals, so hindsight cannot help")
        elif not self._explains_rewards(steps, own, info[: len(steps)]):
            # Two reward functions in one batch would make the same goal worth two values.
            self.replaces_step_rewards = True
            self.notes.append(
                "step's reward differs from compute_reward, so hindsight learns from "
                "compute_reward alone; logged returns are step's"
            )

    def _require_shift(self, own_goals: np.ndarray, seen: np.ndarray) -> None:
        """Refuse wrappers that distort the goals, since `compute_reward` would be wrong for them.

        A wrapper may only move all goals by one vector, or set other desired goals.
        """
        wrapped = np.hstack([seen[:, self.layout.achieved], seen[:, self.layout.desired]])
        if wrapped.shape != own_goals.shape:
            raise _goals_changed()
        size = max(np.abs(wrapped).max(), np.abs(own_goals).max() / 20)  # for float32's rounding
        changes = np.abs(np.diff(wrapped - own_goals, axis=0)) > 1e-5 * size
        of_achieved, of_desired = np.split(changes, 2, axis=1)
        # A goal that a wrapper sets holds for a while, unlike one relative to the state.
        if of_achieved.any() or of_desired.any(axis=1).mean() > 0.5:
            raise _goals_changed()

    def _explains_rewards(self, steps: list[Step], rewards: np.ndarray, info: np.ndarray) -> bool:
        """Tell whether `compute_reward` reproduces the rewards that `step` returned.

        Each step may be judged by the goal before it or by the goal after it.
        """
        achieved = np.stack([step.next_obs[self.layout.achieved] for step in steps])
        earlier_goals = np.stack([step.obs[self.layout.desired] for step in steps])
        candidates = np.stack([rewards, self.reward(achieved, earlier_goals, info)])
        env_rewards = [step.reward for step in steps]
        return bool(_are_close(candidates, np.array(env_rewards), 1e-3).any(axis=0).all())

    @property
    def tells_ending(self) -> bool:
        """Whether the environment has a `compute_terminated`."""
        return "compute_terminated" in self._functions

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        """Return the reward [B] for each pair of goals, after the environment's reward wrappers."""
        function = self._functions["compute_reward"]
        rewards = function(self.info_fields, *self._as_goals(achieved, desired), info)
        if not np.isfinite(rewards).all():
            raise TrainingError("the reward that compute_reward gave is NaN or infinite")
        return through_wrappers(rewards, self._reward_wrappers)

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        """Tell for each pair of goals whether `compute_terminated` ends the episode there."""
        function = self._functions["compute_terminated"]
        return function(self.info_fields, *self._as_goals(achieved, desired), info) > 0

    def reaches(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        """Tell whether each achieved goal reaches the desired one, judged by its reward.

        It does if its reward is as good as that for being exactly at the goal.
        """
        return self.reward(achieved, desired, info) >= self.reward(desired, desired, info)

    def shortfall(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        """Return how much less reward each achieved goal gets than an exact hit of its goal."""
        return self.reward(desired, desired, info) - self.reward(achieved, desired, info)

    def set_goals(self, obs: np.ndarray, chosen: np.ndarray, goals: np.ndarray) -> None:
        """Give the `chosen` rows of `obs` other desired goals, in place."""
        if self.for_new_goal is not None and len(goals):
            obs[chosen, : self.layout.own_size] = self.for_new_goal(obs[chosen], goals)
        obs[chosen, self.layout.desired] = goals

    def widened(self, layout: ObservationLayout) -> "GoalTask":
        """Return a copy of this reward computer for goals that have extra values at their end.

        `layout` is that of the widened observations. The extra values are ignored.
        """
        task = copy(self)
        task.layout = layout
        return task

    def _as_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert flat goals into the shape and type of the environment's goal space.

        Nested goals stay flat, since they are yet to be split by row.
        """
        achieved, desired = achieved[:, : self.goal_size], desired[:, : self.goal_size]
        if self._origin.any():
            achieved, desired = achieved + self._origin, desired + self._origin
        if self._leaves[0].path:
            return achieved, desired
        return self._typed(achieved), self._typed(desired)

    def _typed(self, goals: np.ndarray) -> Any:
        """Give flat goals [..., goal_size] the nesting, shapes and types of the goal space."""
        arrays, start = [], 0
        for leaf in self._leaves:
            part = goals[..., start : start + leaf.size]
            arrays.append(part.reshape((*goals.shape[:-1], *leaf.kept_shape)).astype(leaf.dtype))
            start += leaf.size
        return nested([leaf.path for leaf in self._leaves], arrays)

    def _call_on_nested(self, method: Any, achieved: Any, desired: Any, info: Any) -> Any:
        return method(self._typed(achieved), self._typed(desired), info)
