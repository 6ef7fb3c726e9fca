"""Steps all rows of a gymnasium `VectorEnv` in one call, whichever way it resets them.

In each of the three autoreset modes, a step comes back with its true last observation. Where a row
spends a step on its reset, that step is marked as no transition.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from mpirl.envs.boundary import Boundary, boundary_of, without_tensors
from mpirl.envs.masks import BY_METHOD, with_mask
from mpirl.envs.process_state import ProcessState
from mpirl.envs.stepping import FlatEnv, Step
from mpirl.envs.vector_rows import (
    autoreset_mode,
    declared_mode,
    final_observations,
    is_plain_batch,
    row_of_info,
)
from mpirl.errors import TrainingError, UsageError
from mpirl.mpi.progress import heartbeat


class VectorStep(NamedTuple):
    """One step of all rows of a vector environment. Each array has a row for each of them."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_real: np.ndarray  # false where a row did nothing but reset
    info: Mapping[str, Any]


class RowSteps(NamedTuple):
    """Consecutive steps of one row of a vector environment. Each array is [steps, ...]."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_real: np.ndarray
    infos: Sequence[Mapping[str, Any]]  # of all rows
    row: int

    @classmethod
    def by_row(cls, steps: Sequence[VectorStep]) -> list["RowSteps"]:
        """Split some steps of a vector environment by its rows."""
        *columns, infos = zip(*steps, strict=True)
        stacked = [np.stack(column, axis=1) for column in columns]
        return [cls(*own, infos, row) for row, own in enumerate(zip(*stacked, strict=True))]  # type: ignore[call-arg]

    def step(self, index: int) -> Step:
        """Return one of the steps as a single environment would have."""
        obs, action, reward, next_obs, terminated, truncated = (each[index] for each in self[:6])
        info = row_of_info(self.infos[index], self.row, is_last=terminated or truncated)
        return Step(obs, action, float(reward), next_obs, bool(terminated), bool(truncated), info)

    def transitions(self) -> Iterator[Step]:
        """Yield each step that is a transition."""
        return map(self.step, np.flatnonzero(self.is_real).tolist())


class FlatVectorEnv:
    """A vector environment whose observations and actions are flat, as those of `single` are.

    If it `resets_rows`, the caller resets each row whose episode has ended, and may give it a seed.
    Otherwise the environment does that by itself.
    """

    def __init__(self, env: VectorEnv, single: FlatEnv, state: ProcessState, name: str) -> None:
        self._env, self._state, self._name = env, state, name
        self.layout, self.actions = single.layout, single.actions
        boundary = boundary_of(single.env)
        self._masks = boundary.masks if isinstance(boundary, Boundary) else None
        self._mode, self.mode_is_assumed = autoreset_mode(env), declared_mode(env) is None
        # Others may take a reset of some rows for one of all, as gymnasium's own CartPole does.
        self.resets_rows = self._mode is AutoresetMode.DISABLED or is_plain_batch(env)
        self.takes_seeds = self.resets_rows and self._takes_a_list_of_seeds()
        self.obs = np.zeros((env.num_envs, self.layout.size), np.float32)
        self._is_resetting = np.zeros(env.num_envs, bool)  # in its next step

    def reset(self, seeds: Sequence[int]) -> None:
        """Begin an episode in every row. Unless it `takes_seeds`, the first seed is for all."""
        with self._state:
            self._state.seed(seeds[0])
        self._is_resetting[:] = False
        self.obs = self._reset(list(seeds) if self.takes_seeds else seeds[0], None)

    def reset_rows(self, seeds: Mapping[int, int]) -> None:
        """Begin an episode in each row that has an entry in `seeds`, and leave the others alone."""
        chosen, by_row = np.zeros(len(self.obs), bool), np.full(len(self.obs), None)
        chosen[list(seeds)], by_row[list(seeds)] = True, list(seeds.values())
        fresh = self._reset(by_row.tolist() if self.takes_seeds else None, chosen)
        compared = np.ones(self.layout.size, bool)
        compared[self.layout.mask or slice(0)] = False  # `info` has only the new episodes' masks
        if ((fresh != self.obs) & compared)[~chosen].any():
            raise UsageError(
                f"the vector environment of {self._name} declares AutoresetMode.DISABLED, but its "
                "reset changes rows that are not in options['reset_mask']"
            )
        self.obs = np.where(chosen[:, None], fresh, self.obs)

    def step(self, actions: np.ndarray) -> VectorStep:
        """Take a flat action in each row, and return what came of it."""
        before, is_real = self.obs, ~self._is_resetting
        if self.layout.mask is not None and (actions > before[:, self.layout.mask]).any():
            raise TrainingError(f"an action of {self._name} is forbidden by its mask")
        with self._state:
            result = without_tensors(self._env.step(self.actions.to_env(actions)))
        heartbeat()
        observation, reward, terminated, truncated, info = result
        if self.mode_is_assumed:
            self._require_next_step_resets(result)
        reward = np.where(is_real, np.reshape(reward, -1).astype(float), 0.0)
        terminated, truncated = (np.ravel(each).astype(bool) & is_real for each in result[2:4])
        if not np.isfinite(reward).all():
            raise TrainingError(f"a reward of {self._name} is NaN or infinite")
        ended = terminated | truncated
        if self._mode is AutoresetMode.SAME_STEP:
            self.obs = self._flat(observation, info, np.zeros_like(ended))
            after = self._with_final_observations(info, ended)
        else:
            self.obs = after = self._flat(observation, info, ended)
        if self._mode is AutoresetMode.NEXT_STEP and not self.resets_rows:
            self._is_resetting = ended
        kept = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in info.items()}
        return VectorStep(before, actions, reward, after, terminated, truncated, is_real, kept)

    def _require_next_step_resets(self, result: tuple[Any, ...]) -> None:
        """Refuse a step that shows that the rows do not spend the next step on a reset."""
        # Such a step has no reward, and ends no episode.
        is_eventful = any(np.ravel(each)[self._is_resetting].any() for each in result[1:4])
        if is_eventful or {"final_obs", "final_observation"} & result[4].keys():
            raise UsageError(
                f"the vector environment of {self._name} does not reset a row in its next step, "
                "which is gymnasium's default: say how it does in metadata['autoreset_mode']"
            )

    def _takes_a_list_of_seeds(self) -> bool:
        try:
            with self._state:
                self._env.reset(seed=[0] * self._env.num_envs)  # type: ignore[arg-type]
        except Exception:  # such as gymnasium's complaint that a seed must be one integer
            return False
        return True

    def _reset(self, seed: Any, chosen: np.ndarray | None) -> np.ndarray:
        options = None if chosen is None else {"reset_mask": chosen.copy()}
        with self._state:
            observation, info = without_tensors(self._env.reset(seed=seed, options=options))
        heartbeat()
        return self._flat(
            observation, info, np.zeros(len(self.obs), bool) if chosen is None else ~chosen
        )

    def _with_final_observations(self, info: Mapping[str, Any], ended: np.ndarray) -> np.ndarray:
        """Return the present observations, with the last of each episode that has just `ended`."""
        after = self.obs.copy()
        for row in np.flatnonzero(ended).tolist():
            final = final_observations(info)
            final = row_of_info(final, row) if isinstance(final, Mapping) else final[row]
            if self._masks:
                last_info = row_of_info(info, row, is_last=True)
                is_known = self._masks.source != BY_METHOD
                anything = with_mask(final, np.ones(self.actions.size))
                final = (
                    self._masks.added_to(final, last_info, is_last=True) if is_known else anything
                )
            after[row] = self.layout.encode(final)
        return self._checked(after)

    def _flat(
        self, observation: Any, info: Mapping[str, Any], needs_no_mask: np.ndarray
    ) -> np.ndarray:
        if self._masks:
            masks = self._masks.checked(self._read_masks(observation, info), needs_no_mask)
            observation = with_mask(observation, masks)
        return self._checked(self.layout.encode(observation))

    def _read_masks(self, observation: Any, info: Mapping[str, Any]) -> Any:
        assert self._masks is not None
        if self._masks.source != BY_METHOD:
            return self._masks.read(observation, info)
        env: Any = self._env.unwrapped
        with self._state:
            return (
                np.stack(env.call("action_masks")) if hasattr(env, "call") else env.action_masks()
            )

    def _checked(self, obs: np.ndarray) -> np.ndarray:
        if obs.shape != self.obs.shape:
            raise UsageError(
                f"the flat observations of {self._name} have the shape {obs.shape}, "
                f"and not {self.obs.shape}"
            )
        if not np.isfinite(obs).all():
            raise TrainingError(f"an observation of {self._name} is NaN or infinite")
        return obs
