"""Runs a network on made-up inputs, to check it, and leaves the network as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def probe_inputs(rows: int, size: int, device: torch.device | str = "cpu") -> Tensor:
    """Return fixed, irregular test inputs [rows, size] within [-2, 2], for checking a network.

    Policy files rely on their values.
    """
    positions = torch.arange(1, rows * size + 1, dtype=torch.float64)
    return (2 * positions.square().sin()).float().view(rows, size).to(device)


@contextmanager
def probing(network: nn.Module, *, training: bool = False) -> Iterator[None]:
    """Let the block try out `network` without gradients, and then restore its modes and buffers."""
    modes = {module: module.training for module in network.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    with torch.no_grad():
        try:
            for module in modes:
                module.training = training
            yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training
            for module, name, buffer, values in buffers:
                setattr(module, name, buffer.copy_(values))


def describe_output(output: object) -> str:
    """Say in a few words what a network returned, for an error line."""
    if not isinstance(output, Tensor):
        return f"a {type(output).__name__}"
    dtype = str(output.dtype).removeprefix("torch.")
    return f"{dtype} {list(output.shape)}"
