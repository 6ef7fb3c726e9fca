"""Finds the mask by which an environment forbids discrete actions, and adds it to observations.

Environments give a mask in one of three ways. Inside mpirl, it is always the entry `action_mask` of
a Dict observation, so it is stored, replayed and exported like any other observed value.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.envs.actions import ActionChoice
from mpirl.envs.images import stacked_frames
from mpirl.envs.layers import Env, layers_of, optional
from mpirl.envs.spaces import MASK_KEY
from mpirl.errors import UsageError

BY_METHOD = "action_masks()"
_LIKE_A_MASK = re.compile(r"(get_)?((valid_)?action_masks?|(legal|valid|avail(able)?)_actions)")
ReadMask = Callable[[Any, Mapping[str, Any]], Any]  # from an observation and an `info`


def flat_mask(mask: Any, actions: ActionChoice) -> np.ndarray:
    """Return a mask or a batch of them as 0s and 1s, [..., actions.size].

    For an action of several parts, the parts' masks may be joined, in a tuple, along an axis of
    their own, or in a dict by agent.
    """
    if isinstance(mask, Mapping):
        mask = tuple(mask[agent] for agent in actions.agents)
    if isinstance(mask, tuple | list) and mask and all(np.ndim(part) for part in mask):
        is_by_part = [np.shape(part)[-1] for part in mask] == list(actions.counts)
        mask = np.concatenate(mask, axis=-1) if is_by_part and actions.shape else mask
    values = np.asarray(mask)
    if (
        values.dtype == object and values.ndim == 1
    ):  # as gymnasium batches lists, with None for none
        rows = [
            np.zeros(actions.size) if row is None else flat_mask(row, actions) for row in values
        ]
        values = np.stack(rows)
    if actions.shape and values.shape[-2:] == (len(actions.counts), actions.counts[0]):
        values = values.reshape(*values.shape[:-2], -1)
    if values.shape[-1:] != (actions.size,) or not ((values == 0) | (values == 1)).all():
        raise UsageError(
            f"an action mask must hold {actions.size} values, 1 for each allowed choice and else "
            f"0, but it is {np.array2string(values, threshold=20)}; "
            "if it is meant otherwise, give --action_masks=false"
        )
    return values.astype(np.int8)


def with_mask(observation: Any, mask: np.ndarray) -> dict[str, Any]:
    """Return an observation as a dict that holds its action mask too."""
    parts = observation if isinstance(observation, Mapping) else {"observation": observation}
    return {**parts, MASK_KEY: mask}


def overlooked_mask(env: Env, first_info: Mapping[str, Any]) -> str | None:
    """Name what looks like an action mask, but is in none of the three places, if anything does."""
    for layer in layers_of(env):
        if MASK_KEY in getattr(getattr(layer, "observation_space", None), "spaces", ()):
            return f"observation[{MASK_KEY!r}], which a wrapper hides,"
    places = {
        "observation[{!r}]": getattr(env.observation_space, "spaces", ()),
        "info[{!r}]": first_info,
        "{}": [name for layer in layers_of(env) for name in dir(layer) if name[0] != "_"],
    }
    found = (
        place.format(name)
        for place, names in places.items()
        for name in names
        if isinstance(name, str) and _LIKE_A_MASK.fullmatch(name)
    )
    return next(found, None)


@dataclass(frozen=True)
class ActionMasks:
    """The way to read an environment's action masks."""

    actions: ActionChoice
    source: str  # for the banner
    read: ReadMask

    @classmethod
    def find(
        cls, env: Env, actions: ActionChoice, first_info: Callable[[], Mapping[str, Any]]
    ) -> "ActionMasks | None":
        """Return how `env` gives masks, or None if it does not. `first_info` resets it."""
        space = env.observation_space
        if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
            source, axes = f"observation[{MASK_KEY!r}]", len(space[MASK_KEY].shape or ())
            if stacked_frames(env) > 1:  # the newest frame's mask is the one that holds
                return cls(actions, source, lambda seen, _: np.take(seen[MASK_KEY], -1, -axes))
            return cls(actions, source, lambda seen, _: seen[MASK_KEY])
        if callable(method := optional(env, "action_masks")):
            return cls(actions, BY_METHOD, lambda *_: method())
        if MASK_KEY in first_info():
            return cls(actions, f"info[{MASK_KEY!r}]", lambda _, info: info.get(MASK_KEY))
        return None

    def space(self, observation_space: spaces.Space[Any]) -> spaces.Dict:
        """Return the space of the observations once they hold their masks."""
        is_dict = isinstance(observation_space, spaces.Dict)
        parts: Any = observation_space.spaces if is_dict else {"observation": observation_space}  # type: ignore[attr-defined]
        return spaces.Dict({**parts, MASK_KEY: spaces.MultiBinary(self.actions.size)})

    def added_to(self, observation: Any, info: Mapping[str, Any], *, is_last: bool) -> Any:
        """Return an observation with its mask. An episode's last may lack one, or allow nothing."""
        return with_mask(observation, self.checked(self.read(observation, info), np.array(is_last)))

    def checked(self, given: Any, is_last: np.ndarray) -> np.ndarray:
        """Return a mask, or one for each entry of `is_last`, flat and with some action allowed.

        Where a last step's mask is missing or allows nothing, all actions count as allowed.
        """
        nothing = np.zeros((*is_last.shape, self.actions.size), np.int8)
        mask = nothing if given is None else flat_mask(given, self.actions)
        is_empty = ~self.actions.leaves_a_choice(mask)
        if (is_empty & ~is_last).any():
            fault = "is missing" if given is None else "allows no action"
            raise UsageError(f"{self.source} {fault} in a step that does not end the episode")
        return mask | is_empty[..., None]
