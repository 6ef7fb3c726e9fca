"""The one training loop: cycles, epochs and checkpoints, for every stage of every algorithm."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpirl import logger
from mpirl.engine.job import Job
from mpirl.engine.stage import Stage
from mpirl.mpi import check_synced, signals
from mpirl.policy.policy import Policy
from mpirl.storage.state import State, Stateful
from mpirl.training.checkpoints import Checkpoint, Checkpoints
from mpirl.training.folder import PolicyFiles
from mpirl.training.progress import progress_bar

Row = dict[str, Any]
Callback = Callable[[Row], object]
BY_CALLBACK = "the callback"
TIMED = ("env", "learn", "test", "save", "wait")


class Loop(Stateful):
    saved = ("stage_number", "epoch", "row", "seconds", "policies")

    def __init__(
        self,
        job: Job,
        stages: Sequence[Stage],
        folder: Path,
        callback: Callback | None,
        launched: float,
    ) -> None:
        self.job, self.stages, self.folder, self.callback = job, stages, folder, callback
        self.world, self.settings = job.world, job.settings
        self.checkpoints = Checkpoints(folder, job.world)
        interval = self.settings.policy_save_interval
        self.policies = PolicyFiles(folder, interval, is_writer=job.world.rank == 0)
        self.stage_number = self.epoch = 0
        self.row: Row = {}  # the last one logged
        self.seconds = 0.0  # of training, over all launches
        self._launched = launched
        self._clock = self._saved_at = time.monotonic()
        self._callback_stops = False
        self.after_cycle: Callable[[], None] = lambda: None  # it may differ by rank

    @property
    def stage(self) -> Stage:
        return self.stages[self.stage_number]

    @property
    def policy(self) -> Policy | None:
        return self.stages[-1].policy

    @property
    def updates(self) -> int:
        return sum(stage.updates for stage in self.stages)

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def finished(self) -> bool:
        spent = self.stage is self.stages[-1] and self.stage.done >= self.stage.budget
        logged = self.row.get("total/steps"), self.row.get("total/updates")
        return spent and logged == (self.steps, self.updates)

    def run(self) -> str | None:
        """Train to the end of the budget, or return why the run stopped before. Collective."""
        self._clock = self._saved_at = time.monotonic()
        cut_short = self.stage.done >= self.stage.budget  # by a resume with a smaller budget
        reason = self._run_stage(evaluate_first=self.epoch == 0 or cut_short)
        while reason is None and not self.finished:
            self.stage_number += 1
            self.policies.forget_best()
            reason = self._run_stage(evaluate_first=True)
        self._save()
        self.policies.write_current(self.policy)
        self._write_files()
        return None if self.finished else reason

    def _run_stage(self, *, evaluate_first: bool) -> str | None:
        stage = self.stage
        self._start_workers()
        if evaluate_first:
            self._end_epoch()
        with progress_bar(stage, self.world) as show_progress:
            while stage.done < stage.budget:
                reason, checkpoint_due = self._agree_on_stop()
                if reason is not None:
                    return reason
                if checkpoint_due:
                    self._save()
                epoch_end = (stage.done // stage.epoch_length + 1) * stage.epoch_length
                stage.cycle(min(epoch_end, stage.budget) - stage.done)
                if stage.done >= min(epoch_end, stage.budget):
                    self._end_epoch()
                show_progress(self.row)
                self.after_cycle()
        return None

    def _write_files(self) -> None:
        if self.world.rank == 0:
            self.stage.write_files(self.folder)

    def _start_workers(self) -> None:
        mine = self.stage.start(self.folder)
        restarted = [index for indices in self.world.allgather(mine) for index in indices]
        if restarted and self.world.rank == 0:
            logger.warn(
                f"this resume is not exact: the episodes in progress of workers {restarted} "
                "could not be rebuilt, so they begin new ones"
            )

    def _agree_on_stop(self) -> tuple[str | None, bool]:
        """Clocks and signals differ by rank, so any rank's wish becomes that of all. Collective."""
        settings, now = self.settings, time.monotonic()
        stop = {
            "a signal": signals.received() is not None,
            "max_seconds": now - self._launched >= (settings.max_seconds or np.inf),
            BY_CALLBACK: self._callback_stops,
        }
        checkpoint = now - self._saved_at >= (settings.checkpoint_seconds or np.inf)
        with self.job.stopwatch.timing("wait"):
            wishes = np.array([checkpoint, *stop.values()], dtype=np.int8)
            checkpoint, *stops = self.world.allreduce(wishes, "max")
        return next(
            (why for why, asked in zip(stop, stops, strict=True) if asked), None
        ), checkpoint

    def _end_epoch(self) -> None:
        stage, job = self.stage, self.job
        with job.stopwatch.timing("test"):
            check_synced(stage.state_dict(), self.world, what="networks, targets and statistics")
            scores = stage.evaluate()
        with job.stopwatch.timing("save"):
            self.policies.add(self.policy, self.epoch, scores if stage is self.stages[-1] else {})
            self._write_files()
        self._read_clock()
        new_steps = self.steps - self.row.get("total/steps", 0)
        new_seconds = self.seconds - self.row.get("total/seconds", 0.0)
        own = {f"test/{name}": score for name, score in scores.items()} | stage.statistics()
        logger.logkvs(
            {
                "epoch": self.epoch,
                "total/steps": self.steps,
                "total/updates": self.updates,
                "total/seconds": self.seconds,
                "total/steps_per_second": new_steps / new_seconds,
                **{f"time/{activity}": job.stopwatch.take_seconds(activity) for activity in TIMED},
                **({"stage": self.stage_number + 1} if self.stages[1:] else {}),
                **{stage.job.prefix + key: value for key, value in own.items()},
            }
        )
        logger.logkvs({new: logger.getkvs().get(key) for new, key in stage.log_aliases.items()})
        self.row = self.world.broadcast_object(logger.dumpkvs())
        absent = [key for key in self.settings.info_keywords if f"info/{key}" not in self.row]
        if (
            absent
            and stage is self.stages[-1]
            and 0 < stage.done <= stage.epoch_length
            and self.world.rank == 0
        ):
            logger.warn(f"info_keywords: so far, info has held no number for {', '.join(absent)}")
        self.epoch += 1
        if self.callback is not None:
            self._callback_stops |= bool(self.callback(dict(self.row)))

    def _read_clock(self) -> None:
        """Rank 0's clock counts for all. Collective."""
        before, self._clock = self._clock, time.monotonic()
        self.seconds += self.world.broadcast_object(self._clock - before)

    def _save(self) -> None:
        with self.job.stopwatch.timing("save"):
            self._read_clock()
            learner = {
                "loop": self.state_dict(),
                "stages": [stage.state_dict() for stage in self.stages],
                "stage_names": [stage.job.name for stage in self.stages],
                "logger": logger.get_current().state_dict(),
                "exact_on": self._conditions(),
            }
            workers: dict[int, State] = {index: {} for index in self.job.hosted}
            for number, stage in enumerate(self.stages):
                for worker in stage.workers:
                    workers[worker.index][str(number)] = worker.state_dict()
            self.checkpoints.save(learner, workers)
        self._saved_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load all but the logger's state. No file changes."""
        self.load_state_dict(checkpoint.learner["loop"])
        for number, stage in enumerate(self.stages):
            stage.load_state_dict(checkpoint.learner["stages"][number])
            for worker in stage.workers:
                worker.load_state_dict(checkpoint.workers[worker.index][str(number)])
        then, now = checkpoint.learner["exact_on"], self._conditions()
        if changes := [f"{key} {then[key]} to {now[key]}" for key in then if then[key] != now[key]]:
            self.job.notes.append(
                f"changed: {', '.join(changes)}; rounding will differ from an unbroken run"
            )

    def _conditions(self) -> dict[str, Any]:
        """What the last bits of a result depend on."""
        return {
            "ranks": self.world.size,
            "threads": torch.get_num_threads(),
            "precision": "bfloat16" if self.job.backend.bfloat16 else "float32",
            "kernels": self.job.backend.kernels,
            "device": self.job.device.type,
            "instructions": torch.backends.cpu.get_cpu_capability(),
        }
