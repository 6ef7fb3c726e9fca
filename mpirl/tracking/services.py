"""The calls by which a run and its rows are recorded in Weights & Biases and in MLflow."""

import json
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from mpirl.files import replacing
from mpirl.tracking.children import TrackedRun

Row = dict[str, float]
_PROJECT = "mpirl"  # unless the tracker's own variable names another


class Tracker(ABC):
    """One run in an experiment tracker, which stays the same run over all launches."""

    def __init__(self, run: TrackedRun) -> None:
        self.run = run

    @abstractmethod
    def open(self) -> int:
        """Create or reopen the tracker's run, and return the number of rows that it has."""

    @abstractmethod
    def send(self, row: Row, index: int) -> None:
        """Record the row of the log that has this index."""

    @abstractmethod
    def close(self, *, is_finished: bool) -> None:
        """Deliver what is pending, and mark the run as complete or as stopped early."""

    def stored_id(self, file_name: str, make: Callable[[], str]) -> str:
        """Return the id that the run folder keeps in this file, which the first call makes."""
        path = self.run.own_folder / file_name
        if not path.exists():
            new = make()
            with replacing(path) as file:
                file.write(new.encode())
        return path.read_text().strip()


class WeightsAndBiases(Tracker):
    """A run in Weights & Biases, whose own step counts the rows."""

    def open(self) -> int:
        import wandb

        run = self.run
        # An offline run cannot be continued, so each launch writes it whole, in place of the last.
        for old in run.own_folder.glob("wandb/offline-run-*"):
            (run.own_folder / "superseded").mkdir(exist_ok=True)
            old.rename(run.own_folder / "superseded" / f"{old.name}-{uuid.uuid4().hex[:4]}")
        self._run = wandb.init(
            id=self.stored_id("wandb.id", lambda: uuid.uuid4().hex[:16]),
            resume="allow",
            reinit="finish_previous",
            dir=run.own_folder,
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.name),
            config=run.settings,
            allow_val_change=True,
        )
        self._run.define_metric("*", step_metric=run.step_key)
        return int(self._run.step)

    def send(self, row: Row, index: int) -> None:
        self._run.log(row, step=index, commit=True)

    def close(self, *, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


class MLflow(Tracker):
    """A run in MLflow, with a tag that counts its rows."""

    _ROWS = "mpirl.rows"
    _LONGEST_KEY, _LONGEST_VALUE = 240, 5000  # within MLflow's limits

    def open(self) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = client = MlflowClient()
        self._id = self.stored_id("mlflow.id", self._create_run)
        known = client.get_run(self._id)
        self._began = known.info.start_time
        texts = {name: self._text(value) for name, value in self.run.settings.items()}
        old = known.data.params
        # A parameter cannot change, so the new value that a resume gives it becomes a tag.
        changed = (name for name in old if texts.get(name, old[name]) != old[name])
        tags = [RunTag(name, texts[name]) for name in changed]
        new = [Param(name, text) for name, text in texts.items() if name not in old]
        client.log_batch(self._id, params=new, tags=tags)
        client.update_run(self._id, status="RUNNING")
        return int(known.data.tags.get(self._ROWS, 0))

    def send(self, row: Row, index: int) -> None:
        from mlflow.entities import Metric

        # The time follows from the row, so MLflow takes a row that is sent again for the same.
        time = self._began + round(1000 * row.get("total/seconds", 0))
        step = int(row.get(self.run.step_key, 0))
        metrics = [Metric(self._key(key), value, time, step) for key, value in row.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, self._ROWS, index + 1, synchronous=True)

    def close(self, *, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")

    def _create_run(self) -> str:
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        return str(client.create_run(experiment, run_name=self.run.name).info.run_id)

    def _text(self, value: Any) -> str:
        return (value if isinstance(value, str) else json.dumps(value))[: self._LONGEST_VALUE]

    def _key(self, key: str) -> str:
        """Return a log key as MLflow allows it: a relative path of few kinds of character."""
        parts = re.sub(r"[^\w./: -]", "_", key)[: self._LONGEST_KEY].split("/")
        return "/".join(part.strip(".") or "_" for part in parts)
