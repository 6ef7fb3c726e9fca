"""Trains algorithms on the same task and seeds, and gives the steps that each needs for a score.

python benchmarks/races.py runs/point --algs her ddpg_bd --seeds 5 -- --env=mpirl/PointPush-v0

An entry may add flags of its own: --algs trpo "trpo --curiosity=icm". Runs that the folder holds
are resumed or kept, and `mpirl plot FOLDER` draws their curves. Steps count in the last stage.
"""

import argparse
import csv
import math
import re
import subprocess
import sys
from pathlib import Path
from statistics import median


def steps_to(folder: Path, key: str, threshold: float) -> tuple[float, float]:
    """The steps at the first test that reaches the threshold, or infinity; and the last score."""
    with (folder / "progress.csv").open() as file:
        tests = [(float(r["total/steps"]), float(r[key])) for r in csv.DictReader(file) if r[key]]
    reached = (steps - tests[0][0] for steps, score in tests if score >= threshold)
    return next(reached, math.inf), tests[-1][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--algs", nargs="+", required=True)
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0")
    parser.add_argument("--key", default="test/success_rate")
    parser.add_argument("--threshold", type=float, default=0.9)
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_args(sys.argv[1:own]), sys.argv[own + 1 :]
    print(f"| Algorithm | Median steps to {options.threshold:g} | By seed | Last scores |")
    for entry in options.algs:
        results = []
        for seed in range(options.seeds):
            folder = options.folder / f"{re.sub('[ =-]+', '-', entry)}-{seed}"
            command = [sys.executable, "-m", "mpirl.run", *f"--alg={entry}".split(), *flags]
            command += [f"--seed={seed}", f"--log_path={folder}", "--resume", "--save_plot=false"]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            results.append(steps_to(folder, options.key, options.threshold))
        steps, scores = zip(*results, strict=True)
        each, last = "; ".join(f"{s:,.0f}" for s in steps), "; ".join(f"{s:.3g}" for s in scores)
        print(f"| `{entry}` | {median(steps):,.0f} | {each} | {last} |", flush=True)


if __name__ == "__main__":
    main()
