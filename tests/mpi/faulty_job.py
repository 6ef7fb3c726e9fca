"""A job like a training run, in which some ranks go wrong: faulty_job.py FOLDER FAULT RANK..."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from mpirl.errors import TrainingError, UsageError
from mpirl.mpi import check_synced
from mpirl.mpi.faults import abort_on_error, run_main, together
from mpirl.mpi.launcher import launcher_rank
from mpirl.mpi.watchdog import Watchdog
from mpirl.mpi.world import get_world

STALL_SECONDS = 1
folder, fault, culprits = Path(sys.argv[1]), sys.argv[2], [int(rank) for rank in sys.argv[3:]]


def faulty_step():
    (folder / "time").touch()
    match fault:
        case "exception":
            raise KeyError("broken")
        case "exit":
            sys.exit(0)
        case "training":
            raise TrainingError("the reward is NaN")
        case "usage" | "usage_before_mpi" | "usage_together":
            raise UsageError("no such\nenvironment")
        case "segfault":
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "freeze":
            time.sleep(600)
        case "freeze_with_gil":
            ctypes.PyDLL(None).sleep(600)


def main():
    is_culprit = launcher_rank() in culprits
    if fault == "usage_before_mpi" and is_culprit:
        faulty_step()
    world = get_world()
    with abort_on_error():
        with together(world):
            if fault == "usage_together" and is_culprit:
                time.sleep(4 if world.rank == 2 else 0)  # longer than failing ranks listen
                faulty_step()
        if fault in ("exception", "freeze"):
            subprocess.Popen(["sleep", "60"], start_new_session=True)
        with Watchdog(world, folder, STALL_SECONDS if fault.startswith(("freeze", "stop")) else 60):
            sys.stdout.write(f"rank {world.rank} started\n")
            world.barrier()
            if is_culprit:
                faulty_step()
            check_synced(is_culprit and fault == "drift", what="weights")
    return 75


if __name__ == "__main__":
    run_main(main)
