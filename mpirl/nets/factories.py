"""Builds custom networks from factory functions: the user's own, and mpirl's normalized MLPs.

A factory is called as `factory(inputs, outputs, **kwargs)`. It returns a module that maps
[B, inputs] to [B, outputs].
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.accel.mlp_pass import side_by_side
from mpirl.errors import UsageError, one_line
from mpirl.nets.dropout import draw_dropout_by_worker
from mpirl.nets.normalized_mlp import NORMALIZED_MLPS, NormalizedMLP
from mpirl.nets.probing import describe_output, probe_inputs, probing
from mpirl.settings.networks import NetworkSource, importable_name


class Ensemble(nn.Module):
    """An ensemble of independent torch modules, which stands in for the built-in `MLP`.

    `source` holds the name and the arguments of their factory, if a policy file may name it.
    """

    def __init__(
        self, members: Sequence[nn.Module], inputs: int, outputs: int, source: dict[str, Any] | None
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.sizes = (inputs, outputs)
        self.source = source

    def forward(self, *inputs: Tensor, members: int | None = None) -> Tensor:
        """Run the ensemble on its `inputs` [B, ...], side by side, giving [members, B, outputs].

        With `members`, only the first so many run.
        """
        x = side_by_side(inputs)
        return torch.stack([member(x) for member in islice(self.members, members)])


CustomNetwork = Ensemble | NormalizedMLP  # what may take the place of the plain `MLP`


@dataclass(frozen=True)
class NetworkFactory:
    """A function that makes networks, with its keyword arguments."""

    name: str
    function: Callable[..., Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_named_in_files: bool = False  # if not, a policy file holds the structure of what it made

    def __post_init__(self) -> None:
        if not callable(self.function) or isinstance(self.function, nn.Module):
            raise UsageError(
                f"the network {self.name} must be a function or a class that makes a module"
            )

    @classmethod
    def named(cls, source: NetworkSource, kwargs: Mapping[str, Any]) -> "NetworkFactory":
        """Return the network factory that a setting or a policy file names, importing it."""
        if callable(source):
            name = importable_name(source)
            return cls.named(name, kwargs) if name else cls.unnamed(source, kwargs)
        if source in NORMALIZED_MLPS:
            return _NormalizedFactory(source, partial(_normalized, NORMALIZED_MLPS[source]), kwargs)
        # The name __main__ means another module in each program.
        is_named_in_files = not source.startswith("__main__:") and _is_json(kwargs)
        return cls(source, _find_function(source), kwargs, is_named_in_files)

    @classmethod
    def unnamed(cls, function: Callable[..., Any], kwargs: Mapping[str, Any]) -> "NetworkFactory":
        """Wrap a function as a network factory that policy files will not refer to by name."""
        inner = getattr(function, "func", function)  # sees through functools.partial
        return cls(getattr(inner, "__name__", type(inner).__name__), function, kwargs)

    def build(self, inputs: int, outputs: int, members: int = 1) -> CustomNetwork:
        """Make an ensemble of networks, which draw their weights from the global generators."""
        networks = [self._make_one(inputs, outputs) for _ in range(members)]
        if len(set(networks)) < members:
            raise UsageError(f"the network {self.name} must make a new module in each call")
        source = {"factory": self.name, "kwargs": dict(self.kwargs)}
        ensemble = Ensemble(networks, inputs, outputs, source if self.is_named_in_files else None)
        draw_dropout_by_worker(ensemble.modules())
        return ensemble

    def _call(self, inputs: int, outputs: int, *further: Any) -> Any:
        try:
            return self.function(inputs, outputs, *further, **self.kwargs)
        except UsageError:
            raise
        except Exception as error:
            keywords = "".join(f", {name}={value!r}" for name, value in self.kwargs.items())
            raise UsageError(
                f"the network {self.name}({inputs}, {outputs}{keywords}) failed: {one_line(error)}"
            ) from error

    def _make_one(self, inputs: int, outputs: int) -> nn.Module:
        network = self._call(inputs, outputs)
        if not isinstance(network, nn.Module):
            raise UsageError(
                f"the network {self.name} returned a {type(network).__name__}, "
                "and not a torch.nn.Module"
            )
        require_outputs(network, inputs, outputs, f"the network {self.name}")
        if not any(weights.requires_grad for weights in network.parameters()):
            raise UsageError(
                f"the network {self.name} has no weights to train: "
                "keep its layers as attributes, or in an nn.ModuleList"
            )
        return network


class _NormalizedFactory(NetworkFactory):
    """The factory of a built-in normalized MLP, whose one module holds the whole ensemble."""

    def build(self, inputs: int, outputs: int, members: int = 1) -> CustomNetwork:
        return self._call(inputs, outputs, members)


def _normalized(
    kind: type[NormalizedMLP],
    inputs: int,
    outputs: int,
    members: int,
    *,
    hidden: Sequence[int],
    dropout: float = 0.0,
) -> NormalizedMLP:
    if not 0 <= dropout < 1:
        raise ValueError("dropout must be at least 0 and below 1")
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    return kind([inputs, *hidden, outputs], members, rng, dropout=dropout)


def require_outputs(
    network: nn.Module, inputs: int, outputs: int, called: str, device: torch.device | str = "cpu"
) -> None:
    """Refuse a network unless it maps [B, inputs] to float32 [B, outputs]. `called` names it."""
    for rows in (3, 1):  # a single row shows a `squeeze` that drops the batch's axis
        try:
            with probing(network):
                output = network(probe_inputs(rows, inputs, device))
        except Exception as error:
            raise UsageError(
                f"{called} failed on inputs of shape {[rows, inputs]}: {one_line(error)}"
            ) from error
        found, expected = describe_output(output), f"float32 {[rows, outputs]}"
        if found != expected:
            raise UsageError(
                f"{called} must map inputs of shape {[rows, inputs]} to {expected}, "
                f"but it gives {found}"
            )


def _find_function(name: str) -> Callable[..., Any]:
    if ":" not in name:
        built_in = ", ".join(["mlp", *NORMALIZED_MLPS])
        raise UsageError(f"unknown network {name}; use {built_in} or module:factory")
    try:
        return resolve_name(name)
    except Exception as error:
        raise UsageError(f"cannot load the network {name}: {one_line(error)}") from error


def _is_json(value: Any) -> bool:
    """Tell whether a value comes back unchanged from JSON, as it must from params.json."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False
