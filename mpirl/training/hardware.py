"""Fits torch to the ranks' cores, devices and instructions."""

import os

import torch

from mpirl.errors import UsageError
from mpirl.mpi.world import World


def choose_threads(world: World) -> int:
    """The rank's share of the cores, or fewer if OMP_NUM_THREADS says so."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(world.cores, int(asked) or world.cores) if asked.isdecimal() else world.cores


def choose_device(name: str, world: World) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError(f"device=cuda, but torch {torch.__version__} finds no GPU on this host")
    device = torch.device("cuda", world.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether there are instructions for it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def choose_hidden_dtype(precision: str, device: torch.device, world: World) -> torch.dtype:
    """Collective."""
    everywhere = all(world.allgather(has_bfloat16(device)))
    use_bfloat16 = precision == "bf16" or (precision == "auto" and everywhere)
    return torch.bfloat16 if use_bfloat16 else torch.float32
