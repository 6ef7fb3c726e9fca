"""Fits torch to the ranks' cores, devices and instructions."""

import os

import torch

from mpirl import accel
from mpirl.accel.backend import ComputeBackend
from mpirl.errors import UsageError
from mpirl.mpi.faults import shared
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


def gpu_memory(device: torch.device, world: World) -> int | None:
    """Return this rank's share of its GPU's memory in bytes, or None if it computes on the CPU."""
    if device.type != "cuda":
        return None
    ranks_on_this_gpu = len(range(device.index, world.local_size, torch.cuda.device_count()))
    return torch.cuda.get_device_properties(device).total_memory // ranks_on_this_gpu


def has_bfloat16(device: torch.device) -> bool:
    """Whether there are instructions for it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def shared_isas(world: World) -> tuple[str, ...]:
    """The kernels' instruction sets that every rank has. Collective."""
    return min(world.allgather(accel.usable_isas()), key=len)  # each list extends the shorter


def choose_backend(
    wanted: str, precision: str, device: torch.device, world: World
) -> ComputeBackend:
    """The fastest that every rank has, within the settings kernels and precision. Collective."""
    paths = shared_isas(world) if device.type == "cpu" else ()
    everywhere = all(world.allgather(has_bfloat16(device)))
    bfloat16 = precision == "bf16" or (precision == "auto" and everywhere)
    offers = [ComputeBackend(name, bf16) for name in ("avx512", "avx2") for bf16 in (True, False)]
    offers = [offer for offer in offers if offer.isa in paths]
    for offer in [*offers, ComputeBackend("torch", bfloat16)]:
        if wanted in ("auto", offer.kernels) and precision in ("auto", offer.precision):
            return offer
    raise shared(
        UsageError(
            f"kernels={wanted} with precision={precision} cannot run on every rank; they share "
            f"{', '.join([*paths, 'torch'])} (see mpirl doctor)"
        )
    )
