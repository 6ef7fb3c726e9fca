"""Adapts an environment to flat observations, checked to be finite, and normalized actions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpirl.envs.actions import ActionChoice, actions_of
from mpirl.envs.boundary import boundary_of
from mpirl.envs.layers import Env, optional
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.success import reported_success
from mpirl.errors import TrainingError, UsageError

Options = dict[str, Any] | None  # the `options` of an environment's `reset`


class Step(NamedTuple):
    """A step is one transition. `next_obs` is the true last observation, also at a time limit."""

    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def ends_episode(self) -> bool:
        """Whether the episode terminated or was truncated at this step."""
        return self.terminated or self.truncated

    @property
    def success(self) -> float | None:
        """What this step's `info` says about success, if anything."""
        return reported_success(self.info)


def _layout_of(env: Env) -> ObservationLayout:
    layout, boundary = ObservationLayout.of(env.observation_space), boundary_of(env)
    return layout.with_mask() if boundary is not None and boundary.masks else layout


class FlatEnv:
    """An environment whose observations and actions are flat float32 vectors."""

    def __init__(self, env: Env, name: str, layout: ObservationLayout | None = None) -> None:
        """Wrap `env`, which messages call `name`. A `layout` must be that of its observations."""
        self.env = env
        self.name = name
        self.layout = layout or _layout_of(env)
        self.actions = actions_of(env.action_space, optional(env, "team_agents") or ())
        self.obs = np.zeros(self.layout.size, dtype=np.float32)
        self.steps = 0  # for messages; the owner may set it

    def renamed(self, name: str) -> "FlatEnv":
        """Return another handle on the same environment, which messages call `name`."""
        return FlatEnv(self.env, name, self.layout)

    def with_layout(self, layout: ObservationLayout) -> "FlatEnv":
        """Return another handle on the same environment, which flattens observations this way."""
        return FlatEnv(self.env, self.name, layout)

    def with_origin(self, origin: Sequence[float] | np.ndarray | None) -> "FlatEnv":
        """Return another handle on the same environment, whose observations count from `origin`."""
        return self.with_layout(self.layout.with_origin(origin))

    def reset(self, seed: int, options: Options = None) -> None:
        """Begin an episode, and put its first observation in `obs`."""
        observation, _ = self.env.reset(seed=seed, options=options)
        self._observe(observation)

    def allows(self, action: np.ndarray) -> bool:
        """Tell whether the present observation's mask, if there is one, allows a flat action."""
        return self.layout.mask is None or not (action > self.obs[self.layout.mask]).any()

    def random_action(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a flat action uniformly from those that are allowed now."""
        if self.layout.mask is not None and isinstance(self.actions, ActionChoice):
            return self.actions.random(rng, self.obs[self.layout.mask])
        return self.actions.random(rng)

    def step(self, action: np.ndarray) -> Step:
        """Take an action that is within [-1, 1] or one-hot, and return the transition."""
        if not self.allows(action):
            raise TrainingError(
                f"the action {self.actions.to_env(action)} is forbidden by the mask at step "
                f"{self.steps} of {self.name}; the kit's actors keep to masks"
            )
        observation, reward, terminated, truncated, info = self.env.step(
            self.actions.to_env(action)
        )
        self.steps += 1
        obs = self.obs
        self._observe(observation)
        if not math.isfinite(reward):
            raise self._not_finite("reward")
        return Step(obs, action, float(reward), self.obs, terminated, truncated, info)

    def _observe(self, observation: Any) -> None:
        self.obs = self.layout.encode(observation).ravel()
        if self.obs.size != self.layout.size:
            raise UsageError(
                f"an observation has {self.obs.size} values, and its space {self.layout.size}"
            )
        if np.count_nonzero(np.isfinite(self.obs)) < self.obs.size:  # faster than `all`
            raise self._not_finite("observation")

    def _not_finite(self, what: str) -> TrainingError:
        return TrainingError(f"the {what} is NaN or infinite at step {self.steps} of {self.name}")


class FlatWrapper(FlatEnv):
    """A base for wrappers that change the flat observations a learner gets from `inner`.

    A subclass sets `obs` in its `reset` and `step`.
    """

    def __init__(self, inner: FlatEnv, layout: ObservationLayout) -> None:
        super().__init__(inner.env, inner.name, layout)
        self.inner = inner

    def inner_step(self, action: np.ndarray) -> Step:
        """Step the wrapped environment, and keep its count of steps equal to this one's."""
        self.inner.steps = self.steps
        self.steps = self.steps + 1
        return self.inner.step(action)


class CutEpisodes(FlatWrapper):
    """An environment whose episodes are truncated after `length` steps."""

    def __init__(self, inner: FlatEnv, length: int) -> None:
        super().__init__(inner, inner.layout)
        self._length = self._left = length

    def reset(self, seed: int, options: Options = None) -> None:
        """Begin an episode, and put its first observation in `obs`."""
        self.inner.reset(seed, options)
        self.obs, self._left = self.inner.obs, self._length

    def step(self, action: np.ndarray) -> Step:
        """Take an action, and return the transition, which is truncated if it is the last."""
        step = self.inner_step(action)
        self.obs, self._left = step.next_obs, self._left - 1
        return step if self._left > 0 else step._replace(truncated=True)
