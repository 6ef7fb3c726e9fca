"""Trains algorithms on the same task and seeds, and gives the steps that each needs for a score.

python benchmarks/races.py runs/point --algs her ddpg_bd --seeds 5 -- --env=mpirl/PointPush-v0

An entry may add flags of its own: --algs trpo "trpo --curiosity=icm". Runs that the folder holds
are resumed or kept, and `mpirl plot FOLDER` draws their curves. Steps count in the last stage.
"""

import argparse
import contextlib
import csv
import io
import math
import re
import sys
from pathlib import Path
from statistics import median

import mpirl


def steps_to(folder: Path, key: str, threshold: float) -> tuple[float, float]:
    """The steps at the first test that reaches the threshold, or infinity; and the last score."""
    with (folder / "progress.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get(key)]
    tests = [(float(row["total/steps"]), float(row[key])) for row in rows]
    reached = (steps - tests[0][0] for steps, score in tests if score >= threshold)
    return next(reached, math.inf), tests[-1][1] if tests else math.nan


def race(folder: Path, flags: list[str], options: argparse.Namespace) -> tuple[float, float]:
    def has_arrived(row: dict[str, float]) -> bool:
        return options.stop and row.get(options.key, -math.inf) >= options.threshold

    settings = dict(flag.removeprefix("--").split("=", 1) for flag in flags)
    begun = options.stop and (folder / "progress.csv").exists()
    if not begun or steps_to(folder, options.key, options.threshold)[0] == math.inf:
        with contextlib.redirect_stdout(io.StringIO()):
            mpirl.train(
                **settings, log_path=folder, resume=True, save_plot=False, callback=has_arrived
            )
    return steps_to(folder, options.key, options.threshold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--algs", nargs="+", required=True)
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0")
    parser.add_argument("--key", default="test/success_rate")
    parser.add_argument("--threshold", type=float, default=0.9)
    parser.add_argument("--stop", action="store_true", help="end each run at the threshold")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_args(sys.argv[1:own]), sys.argv[own + 1 :]
    print(f"| Algorithm | Median steps to {options.threshold:g} | By seed | Last scores |")
    for entry in options.algs:
        name, own_flags = re.sub("[ =-]+", "-", entry), [*flags, *f"--alg={entry}".split()]
        results = [
            race(options.folder / f"{name}-{seed}", [*own_flags, f"--seed={seed}"], options)
            for seed in range(options.seeds)
        ]
        steps, scores = zip(*results, strict=True)
        each, last = "; ".join(f"{s:,.0f}" for s in steps), "; ".join(f"{s:.3g}" for s in scores)
        print(f"| `{entry}` | {median(steps):,.0f} | {each} | {last} |", flush=True)


if __name__ == "__main__":
    main()
