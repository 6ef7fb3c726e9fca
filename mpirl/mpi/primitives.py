"""The MPI helpers known from OpenAI baselines: means, moments, and keeping ranks in sync.

Each is collective, and ``comm=None`` stands for all the job's ranks.
"""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpirl.errors import UsageError
from mpirl.mpi.faults import blame, shared
from mpirl.mpi.world import World, as_world

if TYPE_CHECKING:
    from mpi4py import MPI

Comm: TypeAlias = "MPI.Intracomm | World | None"


class OutOfSyncError(AssertionError):
    """Raised when ranks hold different values where they should hold the same."""


def mpi_weighted_mean(
    comm: Comm, local_name2valcount: Mapping[str, tuple[Any, float]]
) -> dict[str, Any]:
    """Merge each rank's ``{key: (value, count)}`` into count-weighted means, on rank 0.

    Other ranks get ``{}``. Keys may differ by rank, and one whose counts are all zero is left out.
    A value on which the ranks agree is kept as it is, so an int stays an int.
    """
    world = as_world(comm)
    mine = {
        key: (_number_or_text(value), float(n))
        for key, (value, n) in local_name2valcount.items()
        if n
    }
    gathered = world.allgather(mine)
    if world.rank != 0:
        return {}
    pairs = defaultdict(list)
    for entries in gathered:
        for key, (value, count) in entries.items():
            if isinstance(value, Real):
                pairs[key].append((value, count))
            else:
                warnings.warn(f"dropped {key}={value}: only numbers have a mean", stacklevel=2)
    return {key: _weighted_mean(key_pairs) for key, key_pairs in pairs.items()}


def mpi_moments(
    x: ArrayLike, axis: int = 0, comm: Comm = None, keepdims: bool = False
) -> tuple[NDArray[np.float64], NDArray[np.float64], int]:
    """Return the mean, population std and count along ``axis`` of all ranks' data, on each rank."""
    world = as_world(comm)
    data = np.asarray(x, np.float64)
    sums = data.sum(axis, keepdims=True)
    totals = world.allreduce(np.append(sums, data.shape[axis]))
    count = int(totals[-1])
    mean = totals[:-1].reshape(sums.shape) / count
    # A second pass, because E[x²] - E[x]² cancels when the mean dwarfs the spread.
    squares = world.allreduce(np.square(data - mean).sum(axis).flatten())
    std = np.sqrt(squares.reshape(sums.shape) / count)
    return (mean, std, count) if keepdims else (mean.squeeze(axis), std.squeeze(axis), count)


def sync_from_root(variables: Any, comm: Comm = None) -> None:
    """Overwrite ``variables`` with rank 0's, in place.

    Takes a tensor, an array, anything with ``state_dict`` and ``load_state_dict`` (a module, an
    optimizer), or any collection of these.
    """
    world = as_world(comm)
    if hasattr(variables, "state_dict"):
        # As an object, since an optimizer that has not stepped has no tensors to receive into.
        state = world.broadcast_object(_on_cpu(variables.state_dict()) if world.rank == 0 else None)
        if world.rank != 0:
            variables.load_state_dict(state)
    elif hasattr(variables, "detach"):
        # Cloned, or pickle would send the whole storage of which this tensor is a view.
        tensor = world.broadcast_object(variables.detach().cpu().clone())
        variables.detach().copy_(tensor)
    elif isinstance(variables, np.ndarray):
        variables[...] = world.broadcast_object(variables)
    elif isinstance(variables, Iterable) and not isinstance(variables, str):
        members = variables.values() if isinstance(variables, Mapping) else variables
        for variable in members:
            sync_from_root(variable, world)
    else:
        raise TypeError(f"cannot overwrite a value of type {type(variables).__name__} in place")


def check_synced(localval: Any, comm: Comm = None, *, what: str = "values") -> None:
    """Raise an AssertionError on every rank unless all hold exactly the same ``localval``.

    Takes numbers, text, arrays, tensors, and nested collections of these. Only a digest travels.
    """
    world = as_world(comm)
    if world.size == 1:
        return
    _, outliers = _find_outliers(world.allgather(_digest(localval)))
    if outliers:
        if world.size == 2:
            message = f"{what} differ between rank 0 and rank 1"
        else:
            noun = "ranks" if len(outliers) > 1 else "rank"
            ranks = f"{noun} {', '.join(map(str, outliers))}"
            message = f"{what} on {ranks} differ from those on the other ranks"
        raise blame(OutOfSyncError(message), outliers[0], world.hosts[outliers[0]])


def require_same(named: dict[str, Any], world: World) -> None:
    """Raise a UsageError on every rank unless all hold the same values under the same names."""
    gathered = world.allgather({name: (_digest(v), repr(v)) for name, v in named.items()})
    for name in dict.fromkeys(name for entries in gathered for name in entries):
        digests, texts = zip(*(each.get(name, (b"", "missing")) for each in gathered), strict=True)
        usual, outliers = _find_outliers(list(digests))
        if outliers:
            rank = outliers[0]
            raise shared(
                UsageError(
                    f"rank {rank} on {world.hosts[rank]}: {name} is {texts[rank]}, "
                    f"but on rank {usual} it is {texts[usual]}"
                )
            )


def _on_cpu(state: Any) -> Any:
    """Return a state dict with its tensors on the CPU, or they would unpickle onto our GPU."""
    if hasattr(state, "detach"):
        return state.detach().cpu()
    if isinstance(state, dict):
        moved = copy.copy(state)  # keeps the versions that torch attaches to a module's state
        for key, value in state.items():
            moved[key] = _on_cpu(value)
        return moved
    return type(state)(map(_on_cpu, state)) if type(state) in (list, tuple) else state


def _number_or_text(value: Any) -> Any:
    """Return the value as a Python number if it holds exactly one, else as text, which pickles."""
    if hasattr(value, "item") and np.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    return value if isinstance(value, Real) else repr(value)


def _weighted_mean(pairs: list[tuple[Any, float]]) -> Any:
    if all(value == pairs[0][0] for value, _ in pairs):
        return pairs[0][0]
    return sum(value * count for value, count in pairs) / sum(count for _, count in pairs)


def _find_outliers(digests: list[bytes]) -> tuple[int, list[int]]:
    """Compare the ranks' hashes: return a rank of the majority, and all ranks that differ.

    In a tie, the digest of the lowest rank counts as the commonest.
    """
    usual, _ = Counter(digests).most_common(1)[0]
    return digests.index(usual), [rank for rank, digest in enumerate(digests) if digest != usual]


def _digest(value: Any) -> bytes:
    """Return a hash of a value's content that is the same in every process."""
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # numpy has no bfloat16
        value = value.numpy()
    digest = hashlib.sha256()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(value.tobytes())
    elif isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        digest.update(b"".join(sorted(map(_digest, items))))
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        digest.update(b"".join(map(_digest, value)))
    elif repr(value) == object.__repr__(value):  # the default repr holds an address
        digest.update(_digest((type(value).__name__, getattr(value, "__dict__", {}))))
    elif hasattr(value, "__qualname__"):  # so does a function's
        digest.update(value.__qualname__.encode())
    else:
        digest.update(repr(value.item() if isinstance(value, np.generic) else value).encode())
    return digest.digest()
