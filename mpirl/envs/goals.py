"""The reward and the ending of a goal environment, for goals that it never had."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from mpirl.envs.stepping import FlatEnv, Step
from mpirl.errors import TrainingError, UsageError, one_line

GoalFunction = Callable[[Any, Any, dict[str, Any]], Any]
PROBE_STEPS = 19  # prime, so that a batch's length is unlikely to equal a goal's
PROBE_EPISODE_STEPS = 7


class _WatchedInfo(dict[str, Any]):
    """An `info` that notes the keys asked of it."""

    def __init__(self, info: dict[str, Any], asked: set[str]) -> None:
        super().__init__(info)
        self._asked = asked

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _method(env: FlatEnv, name: str) -> GoalFunction | None:
    try:
        return env.env.get_wrapper_attr(name)
    except AttributeError:
        return None


def has_goals(env: FlatEnv) -> bool:
    return env.layout.goal_size > 0 and _method(env, "compute_reward") is not None


def _random_steps(env: FlatEnv, rng: np.random.Generator) -> list[Step]:
    steps: list[Step] = []
    for number in range(PROBE_STEPS):
        if number % PROBE_EPISODE_STEPS == 0 or steps[-1].ends_episode:
            env.reset(number)
        step = env.step(rng.uniform(-1, 1, env.actions.size))
        steps.append(step._replace(info=copy.deepcopy(step.info)))
    return steps


class GoalTask:
    """Calls `compute_reward` and `compute_terminated` on rows of flat goals.

    A short random rollout shows which fields of `info` they read, and whether they give the same
    answers on a batch as row by row.
    """

    def __init__(self, env: FlatEnv) -> None:
        self.layout = layout = env.layout
        self.notes: list[str] = []
        names = ("compute_reward", "compute_terminated")
        self._functions = {name: found for name in names if (found := _method(env, name))}
        self._batched: set[str] = set()

        rng = np.random.default_rng(0)
        steps = _random_steps(env, rng)
        seen = np.stack([step.next_obs for step in steps])
        reached = seen[:, layout.achieved]
        # Each step meets its own goal, the one that it achieved, and one achieved elsewhere.
        achieved = np.tile(reached, (3, 1))
        desired = np.concatenate([seen[:, layout.desired], reached, rng.permutation(reached)])
        self._info_fields = self._find_info_fields(achieved, desired, steps * 3)
        self.info_size = sum(blank.size for blank in self._info_fields.values())
        info = np.stack([self.encode_info(step.info) for step in steps * 3])

        rewards = self.reward(achieved, desired, info)
        for name in self._functions:
            self._try_batch(name, achieved, desired, info)
        self.sparse = set(rewards.tolist()) <= {-1.0, 0.0}
        if not np.allclose(rewards[: len(steps)], [step.reward for step in steps], atol=1e-3):
            self.notes.append("step's reward differs from compute_reward, which hindsight uses")

    @property
    def tells_ending(self) -> bool:
        return "compute_terminated" in self._functions

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        rewards = self._call("compute_reward", achieved, desired, info)
        if not np.isfinite(rewards).all():
            raise TrainingError("the reward that compute_reward gave is NaN or infinite")
        return rewards

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        return self._call("compute_terminated", achieved, desired, info) > 0

    def encode_info(self, info: dict[str, Any]) -> np.ndarray:
        """The fields that the functions read, as one vector. NaN stands for a missing field."""
        parts = [
            np.ravel(info[key]) if key in info else np.full(blank.size, np.nan)
            for key, blank in self._info_fields.items()
        ]
        return np.concatenate([np.zeros(0), *parts], dtype=np.float32)

    def _decode_info(self, info: np.ndarray) -> dict[str, Any]:
        fields, start = {}, 0
        for key, blank in self._info_fields.items():
            values = info[..., start : start + blank.size].reshape(info.shape[:-1] + blank.shape)
            start += blank.size
            if not np.isnan(values).any():
                fields[key] = values.astype(blank.dtype)[()]
        return fields

    def _decode_goals(self, goals: np.ndarray) -> np.ndarray:
        leaf = self.layout.leaves[-1]
        return goals.reshape(-1, *leaf.shape).astype(leaf.dtype)

    def _call(
        self, name: str, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray
    ) -> np.ndarray:
        function = self._functions[name]
        achieved, desired = self._decode_goals(achieved), self._decode_goals(desired)
        if name in self._batched and not np.isnan(info).any():
            answers = function(achieved, desired, self._decode_info(info))
        else:
            rows = zip(achieved, desired, map(self._decode_info, info), strict=True)
            answers = [np.asarray(function(*row)).item() for row in rows]
        return np.broadcast_to(np.ravel(answers), len(achieved)).astype(np.float32)

    def _find_info_fields(
        self, achieved: np.ndarray, desired: np.ndarray, steps: list[Step]
    ) -> dict[str, np.ndarray]:
        """A blank of the right shape and type for each field that must be stored."""
        asked: set[str] = set()
        goals = self._decode_goals(achieved), self._decode_goals(desired)
        for name, function in list(self._functions.items()):
            try:
                for *pair, step in zip(*goals, steps, strict=True):
                    function(pair[0], pair[1], _WatchedInfo(step.info, asked))
            except Exception as error:
                if name == "compute_terminated" and isinstance(error, NotImplementedError):
                    del self._functions[name]
                    continue
                raise UsageError(f"the environment's {name} fails: {one_line(error)}") from error
        seen = {
            key: np.asarray(v) for step in steps for key, v in step.info.items() if key in asked
        }
        for key, value in seen.items():
            if value.dtype.kind not in "biuf":
                raise UsageError(f"hindsight needs info[{key!r}], which must hold numbers")
        # Integers widen, since a field that starts as 0 may well go on as 0.5.
        return {
            key: np.zeros(value.shape, dtype=bool if value.dtype == bool else float)
            for key in sorted(asked)
            for value in [seen.get(key, np.zeros(()))]
        }

    def _try_batch(self, name: str, *rows: np.ndarray) -> None:
        expected = self._call(name, *rows)
        self._batched.add(name)
        try:
            agrees = np.allclose(self._call(name, *rows), expected, rtol=1e-4, atol=1e-6)
        except Exception:  # whatever the reason, it cannot take a batch
            agrees = False
        if not agrees:
            self._batched.remove(name)
            self.notes.append(f"{name} is wrong on a batch, so it is called row by row (slower)")
