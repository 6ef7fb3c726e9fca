"""Plays the episodes that are shown or recorded, with a policy, an expert or a person acting."""

from collections.abc import Callable
from itertools import islice
from typing import Any, cast

import numpy as np

from mpirl.envs.actions import ActionScale, actions_of
from mpirl.envs.layers import Env
from mpirl.envs.stepping import FlatEnv, Options, Step
from mpirl.policy.policy import Policy
from mpirl.rollout.episodes import Episode, EpisodeCap
from mpirl.rollout.evaluation import begin_episode

Driver = Callable[[Any], Any]  # from an observation to an action, both as the environment has them


class RawEnv:
    """An adapter that steps an environment in its own observations and actions, of any space."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.obs: Any = None

    def reset(self, seed: int, options: Options = None) -> None:
        """Begin an episode, and put its first observation in `obs`."""
        self.obs, _ = self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        """Take an action, update `obs` and return the transition."""
        before = self.obs
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        return Step(before, action, float(reward), self.obs, terminated, truncated, info)


class DrivenEpisode(Episode):
    """An episode to show or record, which starts like the test episode of its seed and number."""

    def __init__(
        self, env: Env, seed: int, number: int, cap: EpisodeCap, driver: object = None
    ) -> None:
        """Reset the environment to the start of the test episode with this seed and number.

        If `driver` is a policy, it sees the environment exactly as it does in a test.
        """
        policy = driver if isinstance(driver, Policy) else None
        name = f"episode {number}"
        stepped = RawEnv(env) if policy is None else FlatEnv(env, name, policy.layout)
        super().__init__(stepped, *begin_episode(env, policy, seed, number), cap, policy)
        self.drawn_env = env
        self.number = number
        self.rewards: list[float] = []

    def advance(self, driver: Driver, steps: int | None = 1) -> None:
        """Let `driver` act for up to `steps` steps of the episode, or with None until its end."""
        act = driver.act if isinstance(driver, Policy) else driver
        self.rewards += [step.reward for step in islice(self.play(act), steps)]

    def with_noise(self, driver: Driver, std: float, rng: np.random.Generator) -> Driver:
        """Return a driver for this episode that adds Gaussian noise to `driver`'s actions.

        `std` is in units in which each value of a continuous action lies in [-1, 1].
        """
        scale = cast(ActionScale, actions_of(self.drawn_env.action_space))

        def disturbed(action: np.ndarray) -> np.ndarray:
            return (action + std * rng.standard_normal(scale.size, np.float32)).clip(-1, 1)

        if isinstance(driver, Policy):
            return lambda obs: disturbed(driver.act(obs))
        return lambda obs: scale.to_env(disturbed(scale.from_env(driver(obs)[None])[0]))

    def summary(self) -> str:
        """Return one line with the episode's number, return, length and success."""
        parts = [f"episode {self.number}: return {self.total_reward:.6g}", f"{self.length} steps"]
        if self.success is not None:
            parts.append("success" if self.success else "no success")
        if self.was_cut:
            parts.append(self._cap.explain("max_steps"))
        return ", ".join(parts)
