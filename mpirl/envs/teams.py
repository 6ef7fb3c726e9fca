"""Adapts a cooperative team of PettingZoo's parallel API to one gymnasium environment.

Only the user's code imports `pettingzoo`.
"""

import sys
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mpirl.envs.actions import Actions, actions_of
from mpirl.envs.spaces import MASK_KEY, ObservationLayout
from mpirl.envs.success import reported_success
from mpirl.errors import UsageError


def is_env(env: object) -> bool:
    """Tell whether an object is an environment of either of PettingZoo's two APIs."""
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)


class Team(gymnasium.Env[Any, Any]):
    """An environment in which all agents of a `ParallelEnv` act at once, for their mean reward.

    An observation is a dict by agent. An action has a row for each agent, in the order of
    `team_agents`. An agent that is out of the episode observes zeros, and its action is dropped.
    """

    def __init__(self, parallel_env: Any) -> None:
        if not isinstance(parallel_env, sys.modules["pettingzoo"].ParallelEnv):
            raise UsageError(
                "mpirl takes PettingZoo's parallel API, and not agents that take turns: "
                "use the task's parallel_env"
            )
        self.parallel_env = parallel_env
        self.team_agents = sorted(parallel_env.possible_agents)  # as a flat observation has them
        self.metadata = dict(parallel_env.metadata)
        self.render_mode = getattr(parallel_env, "render_mode", None)
        observed = {agent: parallel_env.observation_space(agent) for agent in self.team_agents}
        self.observation_space = spaces.Dict(observed)
        self.action_space = _joint([*map(parallel_env.action_space, self.team_agents)])
        self._absent = _zeros_of(ObservationLayout.of(self.observation_space))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Begin an episode, and return each agent's observation and the team's `info`."""
        observations, infos = self.parallel_env.reset(seed=seed, options=options)
        return self._observed(observations), self._info(observations, infos)

    def step(self, action: Any) -> Any:
        """Let each agent take its row of `action`. The episode ends when no agent is left."""
        env = self.parallel_env
        rows = zip(self.team_agents, action, strict=True)
        observations, rewards, _, truncations, infos = env.step(
            {agent: own for agent, own in rows if agent in env.agents}
        )
        is_over = not env.agents
        truncated = is_over and any(truncations.values())
        reward = sum(map(float, rewards.values())) / len(self.team_agents)
        info = self._info(observations, infos)
        return self._observed(observations), reward, is_over and not truncated, truncated, info

    def render(self) -> Any:
        """Render the team's environment."""
        return self.parallel_env.render()

    def close(self) -> None:
        """Close the team's environment."""
        self.parallel_env.close()

    def robot_views(self) -> list[list[int]]:
        """Return, for each agent, the indices of its own part of a flat observation."""
        layout = ObservationLayout.of(self.observation_space)
        views: dict[Any, list[int]] = {agent: [] for agent in self.team_agents}
        for leaf, columns in zip(layout.leaves, layout.slices, strict=True):
            views[leaf.path[0]] += range(columns.start, columns.stop)
        return list(views.values())

    def _observed(self, observations: Mapping[Any, Any]) -> dict[Any, Any]:
        return {agent: observations.get(agent, zeros) for agent, zeros in self._absent.items()}

    def _info(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the agents' mean success, and their joined action masks, if they have either."""
        info: dict[str, Any] = {}
        reported = [reported_success(infos.get(agent, {})) for agent in self.team_agents]
        if successes := [each for each in reported if each is not None]:
            info["is_success"] = fmean(successes)
        if masks := _masks_in(infos) | _masks_in(observations):
            anything = np.ones_like(next(iter(masks.values())))
            acting = {agent: masks[agent] for agent in self.parallel_env.agents if agent in masks}
            info[MASK_KEY] = np.concatenate([acting.get(a, anything) for a in self.team_agents])
        return info


def with_all_agents(
    observations: Mapping[Any, Any], masks: Any, layout: ObservationLayout, actions: Actions
) -> tuple[dict[Any, Any], Any]:
    """Complete a team's observations and action masks for the agents that are out, as `Team` does.

    Where `masks` is None, they are taken from the agents' observations if those hold them.
    """
    seen = dict(observations)
    if not seen.keys() & set(actions.agents):
        raise UsageError(f"a team's observation is a dict with some of the keys {actions.agents}")
    if absent := [agent for agent in actions.agents if agent not in seen]:
        zeros = _zeros_of(layout)
        seen |= {agent: zeros[agent] for agent in absent}
    if masks is None and layout.mask is not None and MASK_KEY not in observations:
        masks = _masks_in(observations) or None
    if isinstance(masks, Mapping) and masks:
        anything = np.ones_like(next(iter(masks.values())))
        masks = {a: masks[a] if np.any(masks.get(a, 0)) else anything for a in actions.agents}
    return seen, masks


def _masks_in(by_agent: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the action masks in the agents' observations or infos, for those that hold one."""
    holding = {a: own for a, own in by_agent.items() if isinstance(own, Mapping)}
    return {agent: own[MASK_KEY] for agent, own in holding.items() if MASK_KEY in own}


def _joint(of_agents: list[spaces.Space[Any]]) -> spaces.Space[Any]:
    """Return the space whose actions have a row for each agent."""
    first = of_agents[0]
    if any(space != first for space in of_agents):
        listed = " and ".join(dict.fromkeys(map(str, of_agents)))
        raise UsageError(f"all agents of a team need the same action space, but there are {listed}")
    actions_of(first)  # refuses what one agent could not have either
    if isinstance(first, spaces.MultiDiscrete):
        counts, starts = ([each] * len(of_agents) for each in (first.nvec, first.start))
        return spaces.MultiDiscrete(np.array(counts), start=np.array(starts))
    if isinstance(first, spaces.MultiBinary):
        return spaces.MultiBinary([len(of_agents), *first.shape])
    return gymnasium.vector.utils.batch_space(first, len(of_agents))


def _zeros_of(layout: ObservationLayout) -> Any:
    """Return an observation of zeros, or of a discrete space's first value."""
    layout = layout.with_origin(None)
    return layout.nest([array[0] for array in layout.split(np.zeros((1, layout.size)))])
