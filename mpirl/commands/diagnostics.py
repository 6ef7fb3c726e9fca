"""The measurements that `mpirl doctor` makes on a job's ranks: of the network and the hardware.

The doctor runs this file as the ranks, since a faulty MPI set-up can kill or hang its process.
"""

import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from mpirl.mpi.faults import run_main
from mpirl.mpi.world import World, get_world

REPORT_PREFIX = "findings: "  # launchers and libraries write to stdout too
_GRADIENT_FLOATS = 250_000
_SLOW_MILLISECONDS = 5.0  # as long as a whole update of the default networks


class Finding(NamedTuple):
    """One line of the report of `mpirl doctor`: a check's result, and a cure if it is bad."""

    topic: str
    text: str
    cure: str = ""
    level: Literal["ok", "note", "FAIL"] = "ok"


def _finding(topic: str, text: str, cure: str, *, needs_cure: bool) -> Finding:
    """Return the result of a check: a note with its `cure` if `needs_cure`, and otherwise "ok"."""
    return Finding(topic, text, cure, "note") if needs_cure else Finding(topic, text)


def network_findings(world: World) -> Iterator[Finding]:
    """Yield where the ranks run, and how long they take to sum a gradient. Collective."""
    hosts = ", ".join(f"{count} on {host}" for host, count in Counter(world.hosts).items())
    yield Finding("ranks", hosts)
    gradient = np.zeros(_GRADIENT_FLOATS, np.float32)
    times = []
    for _ in range(21):
        start = time.perf_counter()
        world.allreduce(gradient)
        times.append(1000 * (time.perf_counter() - start))
    milliseconds = statistics.median(times)
    yield _finding(
        "Allreduce",
        f"{milliseconds:.2f} ms for a gradient of 1 MB",
        "give each rank an idle core, use fewer hosts, or use an MPI built for the site's network",
        needs_cure=milliseconds > _SLOW_MILLISECONDS,
    )


def hardware_findings(world: World) -> Iterator[Finding]:
    """Yield what the ranks have of cores, threads, C kernels, bfloat16 and GPUs. Collective."""
    import torch

    from mpirl.training.hardware import choose_threads, has_bfloat16, shared_isas

    cores = world.allgather(world.cores)
    threads = world.allgather(choose_threads(world))
    crowded = sum(world.allgather(world.oversubscribed))
    yield _finding(
        "cores",
        f"{crowded} ranks share cores" if crowded else f"{_format_range(cores)} per rank",
        "start fewer ranks; --workers keeps the experiment the same",
        needs_cure=crowded > 0,
    )
    yield _finding(
        "threads",
        f"{_format_range(threads)} per rank",
        "unset OMP_NUM_THREADS, which leaves cores idle",
        needs_cure=threads != cores,
    )
    isas = shared_isas(world)
    yield _finding(
        "kernels",
        f"every rank has {', '.join(isas)}" if isas else "missing on some rank, so torch computes",
        "for faster updates, install mpirl again with a C compiler, and use CPUs with AVX2 or NEON",
        needs_cure=not isas,
    )
    lacking = world.allgather(has_bfloat16(torch.device("cpu"))).count(False)
    yield _finding(
        "bfloat16",
        f"no instructions on {lacking} of {world.size} ranks, so --precision=auto takes fp32"
        if lacking
        else "the CPUs have bfloat16 instructions",
        "for faster updates, choose nodes with AVX-512 BF16 (Zen 4, Sapphire Rapids or later)",
        needs_cure=lacking > 0,
    )
    gpus = world.allgather(torch.cuda.device_count())
    yield _finding(
        "CUDA",
        f"torch {torch.__version__} finds {_format_range(gpus)} GPUs",
        "only for --device=cuda: "
        + ("ask for a node with a GPU" if torch.version.cuda else "install a CUDA build of torch"),
        needs_cure=0 in gpus,
    )


def _format_range(counts: list[int]) -> str:
    low = min(counts)
    high = max(counts)
    return str(low) if low == high else f"{low} to {high}"


def _report_as_rank(with_hardware: bool) -> int:
    """Run `mpirl doctor`'s checks as one rank, and print them as JSON on rank 0. Collective."""
    world = get_world()
    found = list(network_findings(world))
    if with_hardware:
        found += hardware_findings(world)
    if world.rank == 0:
        print(f"\n{REPORT_PREFIX}{json.dumps(found)}", flush=True)
    return 0


if __name__ == "__main__":
    run_main(lambda: _report_as_rank("hardware" in sys.argv))
