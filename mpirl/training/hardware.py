"""Chooses torch's threads, device, precision and kernels to suit the ranks' hardware."""

import os

import torch

from mpirl import accel
from mpirl.accel.backend import ComputeBackend
from mpirl.accel.private_torch import private_part
from mpirl.errors import UsageError
from mpirl.mpi.faults import shared
from mpirl.mpi.world import World


def choose_threads(world: World) -> int:
    """Return the number of torch threads: the rank's cores, or OMP_NUM_THREADS if that is less."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return min(world.cores, int(requested) or world.cores) if requested.isdecimal() else world.cores


def choose_device(name: str, world: World) -> torch.device:
    """Return the device that this rank computes on. A node's ranks take its GPUs in turn.

    On a GPU it also makes convolutions repeatable and float32, which by default they are not.
    """
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError(f"device=cuda, but torch {torch.__version__} finds no GPU on this host")
    device = torch.device("cuda", world.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    return device


def gpu_memory(device: torch.device, world: World) -> int | None:
    """Return this rank's share of its GPU's memory in bytes, or None if it computes on the CPU."""
    if device.type != "cuda":
        return None
    ranks_on_this_gpu = len(range(device.index, world.local_size, torch.cuda.device_count()))
    return torch.cuda.get_device_properties(device).total_memory // ranks_on_this_gpu


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the device has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_supported = private_part("torch.cpu:_is_avx512_bf16_supported")
    return is_supported is not None and is_supported()


def shared_isas(world: World) -> tuple[str, ...]:
    """Return the instruction sets of the C kernels that every rank can run. Collective."""
    by_rank = world.allgather(accel.usable_isas())
    return tuple(isa for isa in by_rank[0] if all(isa in own for own in by_rank))


def choose_backend(
    wanted: str, precision: str, device: torch.device, world: World
) -> ComputeBackend:
    """Return the fastest compute backend that every rank can run. Collective.

    `wanted` and `precision` are the settings `kernels` and `precision`, which narrow the choice.
    """
    isas = shared_isas(world) if device.type == "cpu" else ()
    all_have_bfloat16 = all(world.allgather(has_bfloat16(device)))
    bfloat16 = precision == "bf16" or (precision == "auto" and all_have_bfloat16)
    candidates = [
        ComputeBackend(name, bf16) for name in ("avx512", "avx2", "neon") for bf16 in (True, False)
    ]
    candidates = [candidate for candidate in candidates if candidate.isa in isas]
    for candidate in [*candidates, ComputeBackend("torch", bfloat16)]:
        if wanted in ("auto", candidate.kernels) and precision in ("auto", candidate.precision):
            return candidate
    raise shared(
        UsageError(
            f"kernels={wanted} with precision={precision} cannot run on every rank; they share "
            f"{', '.join([*isas, 'torch'])} (see mpirl doctor)"
        )
    )
