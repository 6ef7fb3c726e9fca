"""How long `mpirl plot` and `mpirl compare` take over many long logs, start-up included.

    python benchmarks/plotting.py [--runs 100] [--rows 10000] [--seeds 10] [--folder DIR]

The logs are made up, with the columns of a `her` run and every value in full precision.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

OTHER_KEYS = (
    *("action/mean", "action/std", "loss/actor", "loss/critic", "stats_g/mean", "stats_g/std"),
    *("stats_o/mean", "stats_o/std", "test/length", "test/mean_Q", "time/env", "time/learn"),
    *("time/save", "time/test", "time/wait", "total/steps_per_second", "total/updates"),
    *("train/episode", "train/length", "train/return", "train/success_rate"),
)
HEADER = ("epoch", "total/steps", "total/seconds", "test/success_rate", "test/return", *OTHER_KEYS)


def write_runs(root: Path, runs: int, rows: int, seeds: int) -> None:
    rng = np.random.default_rng(0)
    others = [",".join(map(repr, row)) for row in rng.random((rows, len(OTHER_KEYS))).tolist()]
    for number in range(runs):
        group, seed = divmod(number, seeds)
        folder = root / f"{group}-{seed}"
        folder.mkdir()
        params = {"format_version": 1, "alg": "her", "env": "made up", "seed": seed}
        (folder / "params.json").write_text(json.dumps(params | {"hidden": 32 * (group + 1)}))
        pace = rows / (group + 2) * rng.uniform(0.6, 1.4)
        success = (np.tanh(np.arange(rows) / pace) + rng.normal(0, 0.05, rows)).tolist()
        seconds = rng.uniform(1, 2, rows).cumsum().tolist()
        lines = (
            f"{i},{1000 * i},{seconds[i]},{success[i]},{50 * success[i] - 50},{others[i]}\n"
            for i in range(rows)
        )
        (folder / "progress.csv").write_text(",".join(HEADER) + "\n" + "".join(lines))


def measure(*arguments: object) -> str:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    began, used = time.perf_counter(), cpu_seconds()
    command = [sys.executable, "-m", "mpirl", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return f"{time.perf_counter() - began:.1f} s, {cpu_seconds() - used:.1f} CPU seconds"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, default=10, help="runs in each group")
    parser.add_argument("--folder", type=Path, help="where to keep the figure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_runs(root, options.runs, options.rows, options.seeds)
        size = sum(path.stat().st_size for path in root.glob("*/progress.csv"))
        print(f"{options.runs} runs of {options.rows:,} rows, {size / 1e6:.0f} MB")
        figure = (options.folder or root) / "curves.png"
        print("plot   ", measure("plot", root, f"--output={figure}"))
        print("compare", measure("compare", root))
