"""What `mpirl doctor` measures on a world of ranks.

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

MARK = "findings: "  # launchers and libraries write to stdout too
_GRADIENT_FLOATS = 250_000
_SLOW_MILLISECONDS = 5.0  # as long as a whole update of the default networks


class Finding(NamedTuple):
    topic: str
    text: str
    cure: str = ""
    level: Literal["ok", "note", "FAIL"] = "ok"


def advice(topic: str, text: str, cure: str, *, needed: bool) -> Finding:
    return Finding(topic, text, cure, "note") if needed else Finding(topic, text)


def network_findings(world: World) -> Iterator[Finding]:
    """Collective."""
    hosts = ", ".join(f"{count} on {host}" for host, count in Counter(world.hosts).items())
    yield Finding("ranks", hosts)
    gradient, times = np.zeros(_GRADIENT_FLOATS, np.float32), []
    for _ in range(21):
        start = time.perf_counter()
        world.allreduce(gradient)
        times.append(1000 * (time.perf_counter() - start))
    milliseconds = statistics.median(times)
    yield advice(
        "Allreduce",
        f"{milliseconds:.2f} ms for a gradient of 1 MB",
        "give each rank an idle core, use fewer hosts, or use an MPI built for the site's network",
        needed=milliseconds > _SLOW_MILLISECONDS,
    )


def hardware_findings(world: World) -> Iterator[Finding]:
    """Collective."""
    import torch

    from mpirl.training.hardware import choose_threads, has_bfloat16, shared_paths

    cores, threads = world.allgather(world.cores), world.allgather(choose_threads(world))
    crowded = sum(world.allgather(world.oversubscribed))
    yield advice(
        "cores",
        f"{crowded} ranks share cores" if crowded else f"{_span(cores)} per rank",
        "start fewer ranks; --workers keeps the experiment the same",
        needed=crowded > 0,
    )
    yield advice(
        "threads",
        f"{_span(threads)} per rank",
        "unset OMP_NUM_THREADS, which leaves cores idle",
        needed=threads != cores,
    )
    paths = shared_paths(world)
    yield advice(
        "kernels",
        f"every rank has {', '.join(paths)}" if paths else "not on every rank, so torch computes",
        "for faster updates, install mpirl again with a C compiler, and use x86-64 CPUs with AVX2",
        needed=not paths,
    )
    lacking = world.allgather(has_bfloat16(torch.device("cpu"))).count(False)
    yield advice(
        "bfloat16",
        f"no instructions on {lacking} of {world.size} ranks, so --precision=auto takes fp32"
        if lacking
        else "the CPUs have instructions for it",
        "for faster updates, choose nodes with AVX-512 BF16 (Zen 4, Sapphire Rapids or later)",
        needed=lacking > 0,
    )
    gpus = world.allgather(torch.cuda.device_count())
    yield advice(
        "CUDA",
        f"torch {torch.__version__} finds {_span(gpus)} GPUs",
        "only for --device=cuda: "
        + ("ask for a node with a GPU" if torch.version.cuda else "install a CUDA build of torch"),
        needed=0 in gpus,
    )


def _span(counts: list[int]) -> str:
    low, high = min(counts), max(counts)
    return str(low) if low == high else f"{low} to {high}"


def _report_as_rank(with_hardware: bool) -> int:
    world = get_world()
    found = [*network_findings(world), *(hardware_findings(world) if with_hardware else ())]
    if world.rank == 0:
        print(f"\n{MARK}{json.dumps(found)}", flush=True)
    return 0


if __name__ == "__main__":
    run_main(lambda: _report_as_rank("hardware" in sys.argv))
