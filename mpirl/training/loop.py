"""The training loop that all algorithms share, with its tests, logging and checkpoints."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpirl import logger
from mpirl.engine.job import Job
from mpirl.engine.lr_schedule import LearningRateSchedule
from mpirl.engine.stage import Stage
from mpirl.mpi import check_synced, signals
from mpirl.policy.policy import Policy
from mpirl.rollout.episodes import Scores
from mpirl.storage.state import State, Stateful
from mpirl.training.checkpoints import Checkpoint, Checkpoints
from mpirl.training.diagnosis import LearningRecord
from mpirl.training.folder import PolicyFiles
from mpirl.training.progress import progress_bar

EpochRow = dict[str, Any]
Callback = Callable[[EpochRow], object]
BY_CALLBACK = "the callback"  # one of the reasons for which a run stops early
TIMED = ("env", "learn", "test", "save", "wait")  # the activities that are logged under time/


class Loop(Stateful):
    """The training loop, which runs an algorithm's stages in order, one cycle at a time.

    At the end of each epoch it tests the policy, saves it and logs a row, which `callback` gets.
    Between cycles it saves checkpoints, and stops if any rank asks for that. `after_cycle` may
    differ by rank, so it must call no collective. `launched` is when this launch began, by
    `time.monotonic`; `max_seconds` counts from there.
    """

    saved = ("stage_number", "epoch", "row", "seconds", "policies", "record")

    def __init__(
        self,
        job: Job,
        stages: Sequence[Stage],
        folder: Path,
        callback: Callback | None,
        launched: float,
        after_cycle: Callable[["Loop"], None] | None = None,
    ) -> None:
        self.job = job
        self.stages = stages
        self.folder = folder
        self.callback = callback
        self.world = job.world
        self.settings = job.settings
        self.checkpoints = Checkpoints(folder, job.world)
        interval = self.settings.policy_save_interval
        self.policies = PolicyFiles(folder, interval, is_writer=job.world.rank == 0)
        self.record = LearningRecord()
        self.stage_number = 0
        self.epoch = 0
        self.row: EpochRow = {}  # the last one logged
        self.seconds = 0.0  # of training, over all launches
        self._launched = launched
        self._clock = self._saved_at = time.monotonic()
        self._callback_stops = False
        self._after_cycle = after_cycle
        self._schedules = [LearningRateSchedule(stage) for stage in stages]

    @property
    def stage(self) -> Stage:
        """The current stage of training; an algorithm has one stage, or several in sequence."""
        return self.stages[self.stage_number]

    @property
    def policy(self) -> Policy | None:
        """The policy that the run's last training stage learns; None if it trains only a model."""
        return self.stages[-1].policy

    @property
    def updates(self) -> int:
        """The number of learning updates so far, summed over all stages of training."""
        return sum(stage.updates for stage in self.stages)

    @property
    def steps(self) -> int:
        """The number of environment steps so far, summed over the stages and the workers."""
        return sum(stage.steps for stage in self.stages)

    @property
    def finished(self) -> bool:
        """Whether training is complete: its budget is spent, and the log has its final row."""
        is_spent = self.stage is self.stages[-1] and self.stage.done >= self.stage.budget
        logged = (self.row.get("total/steps"), self.row.get("total/updates"))
        return is_spent and logged == (self.steps, self.updates)

    def run(self) -> str | None:
        """Train until the budget of steps is spent, or return why it stopped early. Collective."""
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
        """Run the current training stage to its end, or return why it stopped early. Collective."""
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
                whole_epochs = stage.done // stage.epoch_length
                epoch_end = min((whole_epochs + 1) * stage.epoch_length, stage.budget)
                self._run_cycle(epoch_end - stage.done)
                if stage.done >= epoch_end:
                    self._end_epoch()
                show_progress(self.row)
                if self._after_cycle is not None:
                    self._after_cycle(self)
        return None

    def _run_cycle(self, limit: int) -> None:
        """Run one training cycle, such as collecting steps and then updating. Collective."""
        stage = self.stage
        updates_before = stage.updates
        with self._schedules[self.stage_number].applied():
            stage.cycle(limit)
        # Checked whenever the updates have doubled, so that a refusal costs little training.
        if stage.updates.bit_length() > updates_before.bit_length():
            stage.check_state()

    def _write_files(self) -> None:
        if self.world.rank == 0:
            self.stage.write_files(self.folder)

    def _start_workers(self) -> None:
        """Begin the workers' episodes, or rebuild those of a checkpoint. Collective."""
        restarted_here = self.stage.start(self.folder)
        restarted = [index for indices in self.world.allgather(restarted_here) for index in indices]
        if restarted and self.world.rank == 0:
            logger.warn(
                f"this resume is not exact: the episodes in progress of workers {restarted} "
                "could not be rebuilt, so they begin new ones"
            )

    def _agree_on_stop(self) -> tuple[str | None, bool]:
        """Agree among the ranks on whether to stop training or to save a checkpoint. Collective.

        Return the reason to stop now, if any, and whether a checkpoint is due. Clocks and signals
        differ by rank, so what one rank asks for, all do.
        """
        settings = self.settings
        now = time.monotonic()
        stop_requests = {
            "a signal": signals.received() is not None,
            "max_seconds": now - self._launched >= (settings.max_seconds or np.inf),
            BY_CALLBACK: self._callback_stops,
        }
        checkpoint_due = now - self._saved_at >= (settings.checkpoint_seconds or np.inf)
        with self.job.stopwatch.timing("wait"):
            requests = np.array([checkpoint_due, *stop_requests.values()], dtype=np.int8)
            checkpoint_due, *stops = self.world.allreduce(requests, "max")
        for reason, is_requested in zip(stop_requests, stops, strict=True):
            if is_requested:
                return reason, checkpoint_due
        return None, checkpoint_due

    def _end_epoch(self) -> None:
        """End an epoch: test and save the policy, log a row and call the callback. Collective."""
        stage = self.stage
        job = self.job
        with job.stopwatch.timing("test"):
            stage.check_state()
            check_synced(stage.state_dict(), self.world, what="networks, targets and statistics")
            scores = stage.evaluate()
        with job.stopwatch.timing("save"):
            # An earlier stage tests a policy of its own, so its scores do not rank the run's.
            self.policies.add(self.policy, self.epoch, scores if stage is self.stages[-1] else {})
            self._write_files()
        self._read_clock()
        self._log_with_callback(self._gather_row(scores))
        if stage.policy is not None and stage.policy is self.policy:
            trained = (each for each in self.stages if each.policy is self.policy)
            self.record.add(stage, self.row, is_untrained=not any(each.done for each in trained))
        self._warn_of_absent_info_keywords()
        self.epoch += 1

    def _log_with_callback(self, row: EpochRow) -> None:
        """Pass an epoch's log row to the user's callback, then write the row. Collective.

        Values that the callback logs are added to the row.
        """
        log = logger.get_current()
        self.row = row
        try:
            if self.callback is not None and self.callback(dict(row)):
                self._callback_stops = True
            # The loop reads its own keys again, so the callback cannot replace those.
            added = self.world.broadcast_object(log.take_row())
            self.row = row | {key: value for key, value in added.items() if key not in row}
        finally:  # a callback may end the run by raising
            log.write_row(self.row if self.world.rank == 0 else {})

    def _gather_row(self, scores: Scores) -> EpochRow:
        """Return the epoch's row of the log, averaged over the ranks. Collective."""
        stage = self.stage
        new_steps = self.steps - self.row.get("total/steps", 0)
        new_seconds = self.seconds - self.row.get("total/seconds", 0.0)
        of_stage = {f"test/{name}": score for name, score in scores.items()} | stage.statistics()
        logger.logkvs(
            {
                "epoch": self.epoch,
                "total/steps": self.steps,
                "total/updates": self.updates,
                "total/seconds": self.seconds,
                "total/steps_per_second": new_steps / new_seconds,
            }
        )
        for activity in TIMED:
            logger.logkv(f"time/{activity}", self.job.stopwatch.take_seconds(activity))
        if len(self.stages) > 1:
            logger.logkv("stage", self.stage_number + 1)
        logger.logkvs({stage.job.prefix + key: value for key, value in of_stage.items()})
        logger.logkvs({alias: logger.getkvs().get(key) for alias, key in stage.log_aliases.items()})
        return self.world.broadcast_object(logger.get_current().take_row())

    def _warn_of_absent_info_keywords(self) -> None:
        """Warn of `info` keys that the user asked to log, but that the first epoch never saw."""
        stage = self.stage
        is_first_epoch = stage is self.stages[-1] and 0 < stage.done <= stage.epoch_length
        absent = [key for key in self.settings.info_keywords if f"info/{key}" not in self.row]
        if absent and is_first_epoch and self.world.rank == 0:
            logger.warn(f"info_keywords: so far, info has held no number for {', '.join(absent)}")

    def _read_clock(self) -> None:
        """Update the total training time, `seconds`, by rank 0's clock. Collective."""
        before = self._clock
        self._clock = time.monotonic()
        self.seconds += self.world.broadcast_object(self._clock - before)

    def _save(self) -> None:
        """Write a checkpoint. Collective."""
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
            # Rank 0's goes where every rank can read it, for a resume on other ranks.
            file_of_rank = workers[self.job.hosted[0]] if self.world.rank else learner
            file_of_rank["rank_state"] = [stage.rank_state() for stage in self.stages]
            self.checkpoints.save(learner, workers)
        self._saved_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint into the loop, the stages and their workers, but not the logger."""
        self.load_state_dict(checkpoint.learner["loop"])
        old = checkpoint.learner["exact_on"]
        has_own = self.world.rank > 0 and old["ranks"] == self.world.size
        file_of_rank = checkpoint.workers[self.job.hosted[0]] if has_own else checkpoint.learner
        for number, stage in enumerate(self.stages):
            if "rank_state" in file_of_rank:  # format 1 has none
                stage.load_rank_state(file_of_rank["rank_state"][number])
            stage.load_state_dict(checkpoint.learner["stages"][number])
            for worker in stage.workers:
                worker.load_state_dict(checkpoint.workers[worker.index][str(number)])
        new = self._conditions()
        changes = [f"{key} {old[key]} to {new[key]}" for key in old if old[key] != new[key]]
        if changes:
            self.job.notes.append(
                f"changed: {', '.join(changes)}; rounding will differ from an unbroken run"
            )

    def _conditions(self) -> dict[str, Any]:
        """Describe the hardware and its use, on which the rounding of a result depends."""
        return {
            "ranks": self.world.size,
            "threads": torch.get_num_threads(),
            "precision": "bfloat16" if self.job.backend.bfloat16 else "float32",
            "kernels": self.job.backend.kernels,
            "device": self.job.device.type,
            "instructions": torch.backends.cpu.get_cpu_capability(),
        }
