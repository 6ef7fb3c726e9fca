"""mpirl as an entrant. The task holds its settings, and a turn is an epoch."""

import time
from collections.abc import Callable
from typing import Any

import psutil
from turns import BLOCK, FOLDER, TASK, Turns

import mpirl
from mpirl.accel import BUILT, native
from mpirl.mpi.world import World


class Entry:
    def __init__(self) -> None:
        self.turns: Turns | None = None
        self.start_seconds = self.updates = 0.0
        self.counts = dict.fromkeys(("kernels", "collectives", "bytes"), 0.0)  # of this turn
        World.allreduce = self.counted(World.allreduce)
        if BUILT:
            native.forward, native.backward = map(self.timed, (native.forward, native.backward))

    def timed(self, kernel: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            began = time.perf_counter()
            kernel(*arguments)
            self.counts["kernels"] += time.perf_counter() - began

        return call

    def counted(self, allreduce: Callable[..., Any]) -> Callable[..., Any]:
        def call(world: World, array: Any, *operation: str) -> Any:
            self.counts["collectives"] += 1
            self.counts["bytes"] += array.nbytes
            return allreduce(world, array, *operation)

        return call

    def end_epoch(self, row: dict[str, float]) -> bool:
        if row["epoch"] == 0:
            self.start_seconds = time.time() - psutil.Process().create_time()
            return False
        if self.turns is None:
            self.turns = Turns()
        else:
            times = {name: row[f"time/{name}"] for name in ("env", "learn", "wait")}
            updates = row["total/updates"] - self.updates
            self.turns.report(start=self.start_seconds, updates=updates, **self.counts, **times)
        self.counts, self.updates = dict.fromkeys(self.counts, 0.0), row["total/updates"]
        return not self.turns.wait()


if __name__ == "__main__":
    pace = {"total_epoch_steps": BLOCK, "n_test_rollouts": 0}
    if not TASK.pop("on_policy", TASK["alg"] == "ppo"):
        pace["total_start_steps"] = BLOCK
    pace |= {"checkpoint_seconds": 0, "stall_seconds": 0, "log_path": f"{FOLDER}/run"}
    mpirl.train(callback=Entry().end_epoch, **pace, **{"preset": "plain", **TASK})
