"""Off-policy updates with no steps between them: pre-training, and offline training."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Kit, Learner
from mpirl.algorithms.off_policy import OffPolicyStage, TrainerStage
from mpirl.algorithms.stage import UPDATES_PER_CYCLE, parts_of
from mpirl.algorithms.stored_data import StoredData
from mpirl.algorithms.trainer import Trainer
from mpirl.replay.replay import Replay
from mpirl.rollout.streams import Purpose, stream
from mpirl.rollout.worker import Student


class UpdateStage(TrainerStage):
    """Its unit is `stride` updates."""

    stride, anneals = 1, False

    @classmethod
    def before(cls, acting: OffPolicyStage, name: str, updates: int) -> "UpdateStage":
        """Trains the learner of `acting` on what its memories hold from the start."""
        return cls(replace(acting.job, name=name), acting.trainer, updates, parts_of(updates))

    def cycle(self, limit: int) -> None:
        with self.job.timing("learn"):
            self.done += min(limit, -(-UPDATES_PER_CYCLE // self.stride))
            self.learn_until(self.done * self.stride, anneal=self.anneals)


class ReadOnlyReplay(Replay):
    """Its buffer is filled from the dataset at each launch."""

    def saved_names(self) -> tuple[str, ...]:
        return tuple(name for name in super().saved_names() if name != "buffer")


class OfflineStage(UpdateStage):
    """Each worker holds a part of the dataset. An update stands in for a step of one worker."""

    saved = (*UpdateStage.saved, "data")
    workers: list[Student[Replay]]
    anneals = True

    def __init__(self, job: Job, make_learner: Callable[[Any, Kit], Learner], dataset: str) -> None:
        settings, trainer = job.settings, Trainer(job, make_learner)
        super().__init__(job, trainer, settings.num_timesteps, settings.epoch_steps)
        self.stride, self.data = settings.workers, StoredData(job, dataset)
        trainer.sparse &= self.data.sparse
        self.workers = []
        for index in job.hosted:
            buffer = trainer.memories.filled(self.data, self.data.share(index, settings.workers))
            memory: Replay = ReadOnlyReplay(**vars(trainer.memories.around(buffer)))
            self.workers.append(
                Student(index, memory, stream(settings.seed, Purpose.WORKER, index))
            )
        trainer.readers = self.workers

    def cycle(self, limit: int) -> None:
        if self.done == 0:
            buffers = [worker.memory.buffer for worker in self.workers]
            self.trainer.observe_stored([(buffer, range(len(buffer))) for buffer in buffers])
        super().cycle(limit)
