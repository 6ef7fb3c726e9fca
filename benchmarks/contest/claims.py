"""Reads the list of learning claims, benchmarks/claims.toml, and makes the runs that one needs."""

import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from contest.curves import LogRow, Stop
from contest.outside_tasks import install_tasks
from contest.runs import Run

LIST = Path(__file__).parent.with_name("claims.toml")
FOLDER = Path("runs/claims")


@dataclass(frozen=True)
class Claim:
    """Some algorithms on one task, each with the same seeds. claims.toml explains the fields."""

    table: str
    settings: dict[str, Any]
    entries: list[str]
    measure: str = "success_rate"
    target: float | None = None
    stop: dict[str, float] = field(default_factory=dict)
    seeds: int = 3
    task: str | None = None
    also: list[str] = field(default_factory=list)
    is_drawn: bool = False

    @property
    def title(self) -> str:
        name = self.settings.get("env_kwargs", {}).get("name", self.settings.get("env"))
        return self.task or name.rpartition(":")[2].removeprefix("mpirl/")

    def runs(self, entry: str | None = None) -> list[Run]:
        """Return the run of each seed for an entry, by default the first."""
        return [self.run(entry or self.entries[0], seed) for seed in range(self.seeds)]

    def run(self, entry: str, seed: int) -> Run:
        alg, *flags = entry.split()
        own = dict(flag.removeprefix("--").split("=", 1) for flag in flags)
        settings = {"alg": alg} | self.settings | own | {"seed": seed}
        return Run(settings, self.measure, Stop(**self.stop), tuple(self.also))


_TABLES = tomllib.loads(LIST.read_text("utf-8"))
DATASETS: dict[str, list[str]] = _TABLES.pop("datasets")
CLAIMS = {
    name: Claim(table, **fields)
    for table, claims in _TABLES.items()
    for name, fields in claims.items()
}


def make(run: Run, folder: Path, *, again: bool = False) -> None:
    """Train and store a run, unless it has a result. With `again`, start it anew in any case."""
    if again:
        shutil.rmtree(folder / run.name, ignore_errors=True)
    if again or run.result() is None:
        run.store(folder, _train(run, folder))


def _train(run: Run, folder: Path) -> list[LogRow]:
    if "outside_tasks" in run.settings.get("env", ""):
        install_tasks()
    paths = {
        key: _prepared(value[1:], run.settings["seed"], folder)
        for key, value in run.settings.items()
        if str(value).startswith("@")
    }
    return run.train(folder, paths)


def _prepared(name: str, seed: int, folder: Path) -> Path:
    """Return the path of a dataset or of a claim's first run, and make it if it is missing."""
    folder = folder.absolute()
    if name in CLAIMS:
        run = CLAIMS[name].run(CLAIMS[name].entries[0], seed)
        _train(run, folder)
        return folder / run.name
    if not (path := folder / f"{name}.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        words = (_prepared(w[1:], 0, folder) if w.startswith("@") else w for w in DATASETS[name])
        subprocess.run([sys.executable, "-m", "mpirl", "collect", path, *words], check=True)
    return path
