"""What a checkpoint of a full buffer costs, beside a plain write and fsync of as many bytes.

    python benchmarks/checkpoints.py [--rows 1e6 1e7] [--folder DIR]

`her` trains on FetchPush-v4 with its default networks, and saves after every 200 steps. Its buffer
is filled with random numbers beforehand, so every step overwrites a row.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from contest.full_buffer import FullFromTheStart

import mpirl
from mpirl.settings import Settings

EPOCHS = 5


def plain_write_seconds(path: Path, size: int) -> float:
    data, began = np.ones(size, np.uint8), time.perf_counter()
    with path.open("wb") as file:
        file.write(data)
        os.fsync(file.fileno())
    return time.perf_counter() - began


def measure(rows: int, parent: str | None) -> str:
    os.environ["OPENAI_LOG_FORMAT"] = ""
    saves, resident = [], []

    def record(row: dict[str, float]) -> None:
        saves.append(row["time/save"])
        resident.append(psutil.Process().memory_info().rss / 1e6)

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        pace = {"num_timesteps": 200 * EPOCHS, "epoch_steps": 200, "cycle_steps": 200}
        pace |= {"start_steps": 0, "n_test_rollouts": 0, "checkpoint_seconds": 1e-9}
        mpirl.train(
            FullFromTheStart,
            "FetchPush-v4",
            buffer_size=rows,
            log_path=folder,
            callback=record,
            **pace,
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        size = sum(
            path.stat().st_size for path in max(Path(folder).glob("checkpoints/*")).iterdir()
        )
        plain = median(plain_write_seconds(Path(folder) / "plain", size) for _ in range(3))
    save = median(saves[1:])
    return (
        f"{rows:>10,} rows, {size / 1e6:.0f} MB: a save takes {save:.2f} s, "
        f"{save / plain:.1f} times a plain write, and "
        f"{save / (save + Settings.checkpoint_seconds):.2%} of a run at the default interval; "
        f"memory by epoch {' '.join(f'{mb:.0f}' for mb in resident[1:])} MB, peak {peak:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e6, 1e7])
    parser.add_argument(
        "--folder", help="on the file system to measure; by default a temporary one"
    )
    options = parser.parse_args()
    for count in options.rows:
        # In a process of its own, for its own peak memory.
        print(*mpirl.launch(lambda count=count: measure(int(count), options.folder), 1), flush=True)
