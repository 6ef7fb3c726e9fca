"""Encoders, which turn normalized observations into the features that actors and critics get.

An actor and its critics share one. It sits within their networks, so an algorithm passes them
observations whether there is an encoder or not.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mpirl.envs.images import ImageAxes
from mpirl.envs.spaces import ObservationLayout, nested
from mpirl.errors import UsageError, one_line
from mpirl.nets.conv import ImageEncoder
from mpirl.nets.dropout import draw_dropout_by_worker
from mpirl.nets.factories import NetworkFactory
from mpirl.nets.mlp import MLP
from mpirl.nets.probing import describe_output, probe_inputs, probing

# The results of the encoders in the block of `remembering_features`, each with its input.
_remembered: ContextVar[dict[Any, tuple[Tensor, Tensor]] | None] = ContextVar("known", default=None)


@contextmanager
def remembering_features() -> Iterator[None]:
    """Within the block, let an encoder compute its features once for all networks that share it."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


class Encoder(nn.Module, ABC):
    """The base of modules that map normalized observations [B, inputs] to features [B, size]."""

    size: int
    learns_from_critics = False  # if so, an actor's loss does not train it

    @abstractmethod
    def describe(self) -> dict[str, Any] | None:
        """Return the encoder's `kind` and arguments for a policy file, or None if it has none."""

    @abstractmethod
    def encode(self, obs: Tensor) -> Tensor:
        """Compute the features of a batch of observations."""

    def forward(self, obs: Tensor) -> Tensor:
        known = _remembered.get()
        if known is None:
            return self.encode(obs)
        versions = tuple(tensor._version for tensor in (obs, *self.parameters()))
        key = self, id(obs), versions, self.training
        if key not in known or (torch.is_grad_enabled() and not known[key][1].requires_grad):
            known[key] = obs, self.encode(obs)  # `obs` is kept, so that its id is not reused
        return known[key][1]


class EncodedNetwork(nn.Module):
    """A network behind an encoder, which gets the first of its inputs, the observation."""

    def __init__(self, network: nn.Module, encoder: Encoder, *, is_actor: bool) -> None:
        super().__init__()
        self.network, self.encoder, self.is_actor = network, encoder, is_actor

    def forward(self, obs: Tensor, *others: Tensor, members: int | None = None) -> Tensor:
        features = self.encoder(obs)[:, : self.encoder.size]
        if self.is_actor and self.encoder.learns_from_critics:
            features = features.detach()
        return self.network(features, *others, members=members)


class ConvEncoder(Encoder):
    """An encoder with convolutions for each image. An observation's other values pass through.

    Each of `images` gives an image's `start` and `axes`, and whether it `is_raw`, from 0 to 255.
    With `squeezed`, each image is reduced to so many bounded features (Yarats et al. 2022), so that
    a critic does not overlook the action beside them.
    """

    def __init__(
        self,
        inputs: int,
        images: Sequence[Mapping[str, Any]],
        squeezed: int = 0,
        rng: np.random.Generator | None = None,
    ) -> None:
        super().__init__()
        self._arguments = {"inputs": inputs, "images": [*map(dict, images)], "squeezed": squeezed}
        convolutions = [ImageEncoder(ImageAxes(*image["axes"]), rng) for image in images]
        self.convolutions = nn.ModuleList(convolutions)
        self.squeezes = nn.ModuleList(
            MLP([each.size, squeezed], rng=rng) for each in convolutions if squeezed
        )
        self._are_raw = [image["is_raw"] for image in images]
        # An observation splits into other values, an image, other values, and so on.
        ends = [0]
        for image in images:
            ends += [image["start"], image["start"] + int(np.prod(image["axes"]))]
        self._widths = np.diff([*ends, inputs]).tolist()
        self.size = sum(self._widths[::2]) + sum(squeezed or each.size for each in convolutions)

    def describe(self) -> dict[str, Any]:
        return {"kind": "conv", **self._arguments}

    def encode(self, obs: Tensor) -> Tensor:
        parts = obs.split(self._widths, dim=1)
        features = []
        for number, pixels in enumerate(parts[1::2]):
            found = self.convolutions[number](
                pixels / 255 - 0.5 if self._are_raw[number] else pixels
            )
            if self.squeezes:
                found = self.squeezes[number](found).squeeze(0)
                found = nn.functional.layer_norm(found, found.shape[1:]).tanh()
            features.append(found)
        features += [values for values in parts[::2] if values.shape[1]]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


class UsersEncoder(Encoder):
    """An encoder from the user's `factory(observation_space)`, which gets nested observations.

    `observations` describes the arrays of a normalized observation, as a layout does.
    """

    def __init__(self, factory: NetworkFactory, observations: list[dict[str, Any]]) -> None:
        super().__init__()
        leaves = ObservationLayout.from_description(observations).leaves
        self._paths = [leaf.path for leaf in leaves]
        self._shapes = [(leaf.size,) if leaf.classes else leaf.kept_shape for leaf in leaves]
        self._widths = [leaf.size for leaf in leaves]
        source = {"factory": factory.name, "kwargs": dict(factory.kwargs)}
        description = {"kind": "users", "source": source, "observations": observations}
        self._description = description if factory.is_named_in_files else None
        boxes = [spaces.Box(-np.inf, np.inf, shape, np.float32) for shape in self._shapes]
        try:
            self.module = factory.function(_as_space(nested(self._paths, boxes)), **factory.kwargs)
            if not isinstance(self.module, nn.Module):
                raise TypeError(f"it returned a {type(self.module).__name__}, and no torch module")
            draw_dropout_by_worker(self.module.modules())
            self.size = self._count_features()
        except Exception as error:
            raise UsageError(f"the encoder {factory.name} failed: {one_line(error)}") from error

    def describe(self) -> dict[str, Any] | None:
        return self._description

    def encode(self, obs: Tensor) -> Tensor:
        parts = zip(obs.split(self._widths, dim=1), self._shapes, strict=True)
        arrays = [part.reshape(obs.shape[0], *shape) for part, shape in parts]
        return self.module(nested(self._paths, arrays))

    def _count_features(self) -> int:
        for rows in (3, 1):  # a single row shows a `squeeze` that drops the batch's axis
            with probing(self):
                found = self.encode(probe_inputs(rows, sum(self._widths)))
            if not describe_output(found).startswith(f"float32 [{rows}, ") or found.ndim != 2:
                raise ValueError(
                    f"it gives {describe_output(found)}, not float32 [{rows}, features]"
                )
        return found.shape[1]


def _as_space(boxes: Any) -> spaces.Space[Any]:
    if isinstance(boxes, dict):
        return spaces.Dict({key: _as_space(part) for key, part in boxes.items()})
    return boxes
