"""Estimates the memory that a batch takes in an update, so that too large a one is refused."""

from collections.abc import Iterator

from torch import nn

from mpirl.engine.job import Job
from mpirl.memory import reserve
from mpirl.nets.conv import ImageEncoder
from mpirl.nets.mlp import MLP
from mpirl.nets.normalized_mlp import NormalizedMLP
from mpirl.storage.state import Stateful

_FLOAT_BYTES = 4
# A transition is sampled, stacked with other workers', normalized and joined to its action.
_TRANSITION_COPIES = 4
_SCALARS_PER_ROW = 32  # indices, rewards, targets, errors and the like
_SCALARS_PER_STEP = 8  # the same, for each step of an n-step return


def reserve_batches(job: Job, rows: int, networks: object, flags: str, *, steps: int = 1) -> None:
    """Refuse a batch of `rows` transitions per worker unless memory has room for it.

    The estimate includes the batch's pass through `networks`: a torch module, or a learner or a
    list that holds some. Each row reads `steps` consecutive transitions from a buffer. `flags` is
    what a refusal tells the user to lower.
    """
    transition = 2 * job.env.layout.size + job.env.actions.size
    data = transition * (_TRANSITION_COPIES + steps) + _SCALARS_PER_ROW + _SCALARS_PER_STEP * steps
    activations = sum(map(_activations_per_row, set(_modules_in(networks))))
    size = rows * (data + activations) * _FLOAT_BYTES
    reserve(size, "the batches", f"lower {flags}", workers=job.settings.workers, on_device=True)


def _modules_in(part: object) -> Iterator[nn.Module]:
    """Yield every torch module within `part`, also those that are inside other modules."""
    if isinstance(part, nn.Module):
        yield from part.modules()
    elif isinstance(part, Stateful):
        yield from _modules_in([getattr(part, name) for name in part.saved_names()])
    elif isinstance(part, dict):
        yield from _modules_in(list(part.values()))
    elif isinstance(part, list | tuple):
        for each in part:
            yield from _modules_in(each)


def _activations_per_row(module: nn.Module) -> int:
    """Return how many activations a module keeps for the backward pass, per sample."""
    if isinstance(module, MLP | NormalizedMLP | ImageEncoder):
        return module.activations_per_row
    return module.out_features if isinstance(module, nn.Linear) else 0
