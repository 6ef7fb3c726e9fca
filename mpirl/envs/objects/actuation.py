"""The shared parts of manipulation environments whose object can move by actions of its own: the
layout of those actions, and a wrapper in which the object is the only agent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]


def box_of(observation: Observation) -> spaces.Dict:
    """Return an unbounded Dict space with the keys and shapes of the given observation."""
    return spaces.Dict(
        {k: spaces.Box(-np.inf, np.inf, v.shape, np.float64) for k, v in observation.items()}
    )


def require_within(name: str, value: Any, low: float, high: float) -> None:
    """Raise a ValueError unless an argument is a number from `low` to `high`. If the bounds are
    integers, it must be one too.
    """
    whole = isinstance(low, int)
    if not (isinstance(value, int if whole else int | float) and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        raise ValueError(f"{name} must be {kind} from {low} to {high}, not {value!r}")


class Actuation:
    """The layout of an action in an environment whose manipulated objects can be self-moving.

    An action holds the robot's values and then, if `actuated`, those of each object. An object's
    values overwrite the components `obj_action_type` of its default control, `at_rest`.
    """

    def __init__(
        self,
        at_rest: Sequence[float],
        robot_actions: int,
        objects: int,
        *,
        actuated: bool = False,
        obj_action_type: Sequence[int] | None = None,
        observe_obj_grp: bool = False,
    ) -> None:
        known = list(range(len(at_rest)))
        chosen = known if obj_action_type is None else obj_action_type
        valid = isinstance(chosen, list | tuple | range) and all(type(i) is int for i in chosen)
        if not (valid and chosen and len(set(chosen) & set(known)) == len(chosen)):
            raise ValueError(
                f"obj_action_type must list different components out of {known}, not {chosen!r}"
            )
        self.components, self.robot_actions = list(chosen), robot_actions
        self.available, self.observed = actuated, observe_obj_grp
        self.active = False  # in this episode
        self._at_rest = np.tile(np.array(at_rest, dtype=float), (objects, 1))
        size = robot_actions + actuated * objects * len(chosen)
        self.action_space = spaces.Box(-1.0, 1.0, (size,), np.float32)

    def begin_episode(self, options: Mapping[str, Any] | None) -> None:
        """Decide from the options of `reset` whether the manipulated objects move by actions of
        their own in this episode.
        """
        self.active = bool((options or {}).get("actuated", self.available))
        if self.active and not self.available:
            raise ValueError("an actuated episode needs an environment made with actuated=True")

    def controls(self, action: np.ndarray) -> np.ndarray:
        """Extract from an action the controls of the self-moving objects, shape [objects,
        components]. Components that the action does not set keep their defaults.
        """
        controls = self._at_rest.copy()
        controls[:, self.components] = action[self.robot_actions :].reshape(len(controls), -1)
        return controls

    def places_of(self, components: Sequence[int]) -> list[int]:
        """Return the indices that set the given control components, within the part of an action
        that drives the self-moving objects.
        """
        in_order = self.components * len(self._at_rest)
        return [place for place, component in enumerate(in_order) if component in components]

    def marked(self, observation: np.ndarray) -> np.ndarray:
        """Append to an observation a flag for whether the manipulated objects are self-moving in
        this episode, if the environment is set to show that.
        """
        return np.append(observation, float(self.active)) if self.observed else observation


class ObjectAlone(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that makes the manipulated object the only agent of a robot environment. The object
    moves by its own actions, while the robot repeats the constant `robot_action`.
    """

    def __init__(self, env: Any, robot_action: float, steps: int) -> None:
        super().__init__(gymnasium.wrappers.TimeLimit(env, steps))
        self._views = env.object_views
        self._robot_action = np.full(env.actuation.robot_actions, robot_action, dtype=np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (len(env.actuation.components),), np.float32)
        self.observation_space = box_of(self.reset(seed=0)[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Begin an episode, and return the observation of the manipulated object, not the
        robot's.
        """
        observation, info = self.env.reset(seed=seed)
        return self._views(observation)[0], info

    def step(self, action: np.ndarray) -> Any:
        """Step the environment with an action for the self-moving object, and a constant one for
        the robot.
        """
        observation, *rest = self.env.step(np.concatenate([self._robot_action, action]))
        return self._views(observation)[0], *rest
