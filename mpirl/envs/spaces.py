"""Flattens nested observations into the float32 vectors that mpirl works with, and back."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.errors import UsageError

GOAL_KEYS = ("achieved_goal", "desired_goal")
MASK_KEY = "action_mask"
MAX_OBSERVATION_SIZE = 1_000_000
RARE_FIELDS = "origin", "is_mask", "newest_frame"  # of a `Leaf`; files hold them only if set
_ARRAY_SPACES = (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)


@dataclass(frozen=True)
class Leaf:
    """Describes one array (a leaf) of a nested observation, found by the keys in `path`.

    A discrete leaf is encoded one-hot: for each of its integers, `classes` holds the number of
    possible values, and `first_class` the lowest. An `origin` is subtracted from the values before
    they are rounded to float32. With `newest_frame`, the array is a stack of frames, of which only
    the last is kept.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()
    first_class: tuple[int, ...] = ()
    origin: tuple[float, ...] = field(default=(), compare=False)
    is_mask: bool = False  # whether it says which actions are allowed
    newest_frame: bool = False

    @property
    def kept_shape(self) -> tuple[int, ...]:
        """The shape of the values that the flat vector holds."""
        return self.shape[self.newest_frame :]

    @property
    def size(self) -> int:
        """The number of values that this part of an observation takes in the flat vector."""
        return sum(self.classes) or math.prod(self.kept_shape)

    @property
    def name(self) -> str:
        """The name of this part of an observation in messages, as `observation['velocity']`."""
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def encode(self, observation: Any, dtype: type = np.float32) -> np.ndarray:
        """Extract this part from a nested observation or a batch, shape [..., size]."""
        value: np.ndarray = np.asarray(
            reduce(getitem, self.path, observation), dtype=float if self.origin else dtype
        )
        if value.ndim == 0 and self.shape == (1,):
            value = value[None]
        batch_shape = value.shape[: value.ndim - len(self.shape)]
        if value.shape != batch_shape + self.shape:
            raise ValueError(f"shape {value.shape} in place of {self.shape}")
        value = value.reshape(*batch_shape, -1)
        if self.newest_frame:
            value = value[..., -self.size :]
        if self.origin:
            return (value - self.origin).astype(dtype)
        if not self.classes:
            return value
        index = value - self.first_class
        if not ((index >= 0) & (index < self.classes)).all():
            raise ValueError(f"{value.ravel()} lies outside the discrete space")
        one_hots = [index[..., i, None] == np.arange(n) for i, n in enumerate(self.classes)]
        return np.concatenate(one_hots, axis=-1, dtype=dtype)

    def unflatten(self, values: np.ndarray) -> np.ndarray:
        """Give a batch of numbers [B, n] this array's shape. A newest frame fills its stack."""
        whole = np.tile(values, self.shape[0]) if self.newest_frame else values
        return whole.reshape(len(values), *self.shape)


def nested(paths: Sequence[tuple[str | int, ...]], arrays: Sequence[Any]) -> Any:
    """Arrange arrays in the nesting that their `paths` give, with dicts for tuples."""
    root: dict[Any, Any] = {}
    for path, array in zip(paths, arrays, strict=True):
        *parents, last = ("", *path)
        reduce(lambda node, key: node.setdefault(key, {}), parents, root)[last] = array
    return root[""]


def _leaves(space: spaces.Space[Any], path: tuple[str | int, ...] = ()) -> list[Leaf]:
    if isinstance(space, spaces.Dict):
        return [leaf for key in sorted(space.spaces) for leaf in _leaves(space[key], (*path, key))]
    if isinstance(space, spaces.Tuple):
        return [leaf for i, part in enumerate(space.spaces) for leaf in _leaves(part, (*path, i))]
    if not isinstance(space, _ARRAY_SPACES):
        part = Leaf(path, (), "").name
        cure = f"; gymnasium's FilterObservation can leave out {part}" if path else ""
        raise UsageError(
            f"observations in a {type(space).__name__} space are not supported: "
            f"use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them{cure}"
        )
    shape = tuple(map(int, space.shape or ()))
    dtype = str(space.dtype)
    # Goals stay numbers, since they go back to `compute_reward`.
    is_goal = len(path) == 1 and path[0] in GOAL_KEYS
    if is_goal or isinstance(space, spaces.Box | spaces.MultiBinary):
        return [Leaf(path, shape, dtype)]
    classes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    counts, starts = (tuple(np.ravel(each).tolist()) for each in (classes, space.start))
    return [Leaf(path, shape, dtype, counts, starts)]


@dataclass(frozen=True)
class ObservationLayout:
    """Converts between an environment's nested observations and flat float32 vectors.

    Goals come last in the vector: the achieved goal, then the desired one.
    """

    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "ObservationLayout":
        """Work out how the observations of a gymnasium space are flattened, or refuse the space."""
        order = {(key,): position for position, key in enumerate(GOAL_KEYS, start=1)}
        leaves = sorted(_leaves(space), key=lambda leaf: order.get(leaf.path, 0))  # type: ignore[arg-type]
        layout = cls(tuple(leaves))
        if not 0 < layout.size <= MAX_OBSERVATION_SIZE:
            raise UsageError(
                f"an observation has {layout.size:,} values; "
                f"1 to {MAX_OBSERVATION_SIZE:,} are supported"
            )
        return layout

    @classmethod
    def flat(cls, size: int, goal_size: int = 0) -> "ObservationLayout":
        """Return an observation layout of `size` values and then two goals of `goal_size` each."""
        goals = [Leaf((key,), (goal_size,), "float32") for key in GOAL_KEYS if goal_size]
        return cls((Leaf(("observation",), (size,), "float32"), *goals))

    @classmethod
    def from_description(cls, description: list[dict[str, Any]]) -> "ObservationLayout":
        """Rebuild an observation layout from what `describe` returned, also after JSON."""

        def restored(value: Any) -> Any:
            return tuple(value) if isinstance(value, list) else value

        return cls(
            tuple(Leaf(**{key: restored(leaf[key]) for key in leaf}) for leaf in description)
        )

    def describe(self) -> list[dict[str, Any]]:
        """Return the observations' layout as plain data, for a policy file or a dataset."""
        return [
            {key: value for key, value in asdict(leaf).items() if value or key not in RARE_FIELDS}
            for leaf in self.leaves
        ]

    def with_mask(self) -> "ObservationLayout":
        """Return this layout, with its entry `action_mask` as the mask, just before any goals."""
        own = [leaf for leaf in self.leaves if not self._is_goal(leaf)]
        (mask,) = (replace(leaf, is_mask=True) for leaf in own if leaf.path == (MASK_KEY,))
        others = [leaf for leaf in own if leaf.path != mask.path]
        return ObservationLayout((*others, mask, *self.leaves[len(own) :]))

    def for_hindsight(self, *, goals_are_stacked: bool) -> "ObservationLayout":
        """Return this layout with goals as `compute_reward` takes them, also if they are nested.

        Of goals that are stacks of frames, it keeps the newest.
        """
        own = [leaf for leaf in self.leaves if not set(leaf.path[:1]) & set(GOAL_KEYS)]
        goals = [
            replace(leaf, classes=(), first_class=(), newest_frame=goals_are_stacked)
            for key in GOAL_KEYS
            for leaf in self.leaves
            if leaf.path[:1] == (key,)
        ]
        layout = ObservationLayout((*own, *goals))
        return layout if layout.goal_size else self

    def _is_goal(self, leaf: Leaf) -> bool:
        return bool(self.goal_size) and leaf.path[0] in GOAL_KEYS

    def with_origin(self, origin: Sequence[float] | np.ndarray | None) -> "ObservationLayout":
        """Return this layout, with flat observations that count from `origin`, or else from 0."""
        flat = np.zeros(self.size) if origin is None else np.array(origin, dtype=float)
        if len(flat) != self.size:
            raise UsageError(
                f"observation_origin has {len(flat)} values, and an observation {self.size}"
            )
        if (flat[self.achieved] != flat[self.desired]).any():
            raise UsageError("observation_origin must be equal for the achieved and desired goal")
        parts = [flat[columns] for columns in self.slices]
        leaves = [
            replace(leaf, origin=tuple(part.tolist()) if part.any() and not leaf.classes else ())
            for leaf, part in zip(self.leaves, parts, strict=True)
        ]
        return ObservationLayout(tuple(leaves))

    @cached_property
    def origin(self) -> np.ndarray:
        """The observation, flat and in float64, that is encoded as zeros."""
        return np.concatenate([leaf.origin or np.zeros(leaf.size) for leaf in self.leaves])

    @cached_property
    def size(self) -> int:
        """The number of values in a flat observation, with its goals."""
        return sum(leaf.size for leaf in self.leaves)

    @cached_property
    def slices(self) -> list[slice]:
        """The slice of a flat observation that holds each of its arrays."""
        ends = list(accumulate(leaf.size for leaf in self.leaves))
        return [slice(end - leaf.size, end) for leaf, end in zip(self.leaves, ends, strict=True)]

    @cached_property
    def mask(self) -> slice | None:
        """The slice of a flat observation that says which actions are allowed, if there is one."""
        pairs = zip(self.leaves, self.slices, strict=True)
        return next((columns for leaf, columns in pairs if leaf.is_mask), None)

    @cached_property
    def goal_leaves(self) -> tuple[Leaf, ...]:
        """The arrays of the desired goal; none without achieved and desired goals of one shape."""
        desired = tuple(leaf for leaf in self.leaves if leaf.path[:1] == GOAL_KEYS[1:])
        expected = [
            ((key, *leaf.path[1:]), leaf.shape, ()) for key in GOAL_KEYS for leaf in desired
        ]
        last = [(leaf.path, leaf.shape, leaf.classes) for leaf in self.leaves[-len(expected) :]]
        return desired if last == expected else ()

    @cached_property
    def goal_size(self) -> int:
        """The number of values in one goal, which is 0 if there are no goals."""
        return sum(leaf.size for leaf in self.goal_leaves)

    @property
    def own_size(self) -> int:
        """The number of values in a flat observation before its goals."""
        return self.size - 2 * self.goal_size

    @property
    def achieved(self) -> slice:
        """The slice of a flat observation that holds the achieved goal."""
        return slice(self.own_size, self.size - self.goal_size)

    @property
    def desired(self) -> slice:
        """The slice of a flat observation that holds the desired goal."""
        return slice(self.size - self.goal_size, self.size)

    @cached_property
    def _vector_shapes(self) -> tuple[tuple[int, ...], ...] | None:
        """The shapes of an observation's parts, if all are vectors that are copied as they are."""
        are_vectors = all(
            len(leaf.shape) == 1 and not (leaf.classes or leaf.origin or leaf.newest_frame)
            for leaf in self.leaves
        )
        return tuple(leaf.shape for leaf in self.leaves) if are_vectors else None

    def encode(self, observation: Any, dtype: type = np.float32) -> np.ndarray:
        """Flatten an observation or a batch into a new array, shape [..., size]."""
        if self._vector_shapes is not None:
            # This shortcut serves most steps. The general way below names what does not fit.
            try:
                vectors = [reduce(getitem, leaf.path, observation) for leaf in self.leaves]
                shapes = [vector.shape for vector in vectors if type(vector) is np.ndarray]
                if tuple(shapes) == self._vector_shapes:
                    return np.concatenate(vectors, dtype=dtype)
            except (LookupError, TypeError, ValueError):
                pass
        parts = []
        for leaf in self.leaves:
            try:
                parts.append(leaf.encode(observation, dtype))
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"{leaf.name} does not fit its space: {error}") from error
        if len({part.shape[:-1] for part in parts}) > 1:
            parts = self._with_equal_batch_axes(parts)
        return np.concatenate(parts, axis=-1)

    def _with_equal_batch_axes(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """Reshape the flattened parts of an observation so that all have the same batch axes.

        They differ where a single number came as an array, and so looks like a batch.
        """
        batch_shape = min((part.shape[:-1] for part in parts), key=len)
        for leaf, part in zip(self.leaves, parts, strict=True):
            if part.shape[:-1] not in (batch_shape, (*batch_shape, 1)):
                given = part.shape[:-1] + leaf.shape
                raise UsageError(
                    f"{leaf.name} does not fit its space: "
                    f"shape {given} in place of {batch_shape + leaf.shape}"
                )
        return [part.reshape(*batch_shape, -1) for part in parts]

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """Split flat observations [B, size] into their arrays, with one-hots as integers."""
        arrays = []
        for leaf, columns in zip(self.leaves, self.slices, strict=True):
            part = flat[:, columns]
            if leaf.classes:
                one_hots = np.split(part, np.cumsum(leaf.classes)[:-1], axis=1)
                part = np.stack([hot.argmax(axis=1) for hot in one_hots], axis=1) + leaf.first_class
            elif leaf.origin:
                part = part + np.array(leaf.origin)
            arrays.append(leaf.unflatten(part))
        return arrays

    def nest(self, arrays: list[np.ndarray]) -> Any:
        """Arrange an observation's arrays in the environment's nesting, with dicts for tuples."""
        return nested([leaf.path for leaf in self.leaves], arrays)

    def decode(self, flat: np.ndarray) -> Any:
        """Turn a flat batch [B, size] back into nested observations."""
        return self.nest(self.split(flat))
