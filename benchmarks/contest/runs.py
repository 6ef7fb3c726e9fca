"""Trains and scores the runs behind the learning claims, and keeps their results in one file."""

import contextlib
import fcntl
import io
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contest.curves import WHOLE_CPU, LogRow, Point, Stop, curve_of, train_timed
from contest.referee import cpu_name

RESULTS = Path(__file__).parent.with_name("results")
RUNS = RESULTS / "runs.jsonl"  # a line for each run
EPISODES, UNTRAINED_EPISODES = 100, 20  # fresh ones, for the final and for the first policy
Result = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One training on one core: its settings with the algorithm and the seed, and how it is scored.

    `measure` is `success_rate` or `return` in fresh episodes, `adaptation` for the score of
    `contest.adaptation`, or else the name of a figure that the run's last test logs. For a figure
    of an earlier stage, it is the whole key, such as `object/test/success_rate`.
    """

    settings: dict[str, Any]
    measure: str
    stop: Stop
    also: tuple[str, ...] = ()  # keys of the log whose last values the result keeps

    @property
    def name(self) -> str:
        words = " ".join(f"{key} {value}" for key, value in self.settings.items())
        return re.sub(r"[^\w.]+", "-", words).strip("-")[-240:]

    @property
    def key(self) -> str:
        """The column of the log that holds the run's learning curve."""
        if self.measure == "adaptation":
            return "test/return"
        return self.measure if "/" in self.measure else f"test/{self.measure}"

    def result(self) -> Result | None:
        """Return the stored result, if the run has been made."""
        return stored(self.settings)

    def curve(self) -> list[Point]:
        """Return the stored learning curve, which is empty unless the run has been made."""
        return [Point(*point) for point in (self.result() or {}).get("curve", [])]

    def train(self, folder: Path, paths: dict[str, Path]) -> list[LogRow]:
        """Train, or go on training, in a subfolder. `paths` replaces some settings' values."""
        settings = self.settings | paths | {"policy_save_interval": 10**6}
        if self.measure not in _SCORERS:  # no policy is scored
            del settings["policy_save_interval"]
        return train_timed(folder / self.name, self.stop, self.key, **settings)

    def store(self, folder: Path, rows: list[LogRow]) -> None:
        """Score the trained run, and put its result in place of any earlier one."""
        curve = curve_of(rows, self.key)
        scores = {"untrained": curve[0].score, "score": curve[-1].score}
        if scorer := _SCORERS.get(self.measure):
            first, last = (folder / self.name / f"policy_{each}.pt" for each in (0, "latest"))
            scores = {"untrained": scorer(first, UNTRAINED_EPISODES, self.measure)["score"]}
            scores |= scorer(last, EPISODES, self.measure)
        scores |= {key: rows[-1][key] for key in self.also if key in rows[-1]}
        cost = {"steps": curve[-1].steps, "cpu_minutes": round(rows[-1][WHOLE_CPU] / 60, 2)}
        rounded = {name: float(f"{value:.4g}") for name, value in scores.items()}
        store(self.settings, **cost, **rounded, curve=curve)


def _evaluated(policy: Path, episodes: int, measure: str) -> dict[str, float]:
    from mpirl.commands.eval import main

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([str(policy), f"--episodes={episodes}", "--json"])
    return {"score": json.loads(printed.getvalue())[measure]}


def _adapted(policy: Path, trials: int, _: str) -> dict[str, float]:
    from contest.adaptation import scores

    return scores(policy, trials)


_SCORERS = {"success_rate": _evaluated, "return": _evaluated, "adaptation": _adapted}


def stored(settings: dict[str, Any]) -> Result | None:
    """Return the stored result of the run with these settings, if there is one."""
    results = map(json.loads, RUNS.read_text().splitlines())
    return next((result for result in results if result["settings"] == settings), None)


def store(settings: dict[str, Any], **figures: object) -> None:
    """Keep a run's figures with the machine and the commit, in place of any earlier ones."""
    git = ["git", "-C", RESULTS.parent, "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(git, capture_output=True, text=True, check=False).stdout.strip()
    result = {"settings": settings, "commit": commit, "machine": cpu_name(), **figures}
    with RUNS.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # each core may be making a run
        others = [line for line in file if json.loads(line)["settings"] != settings]
        file.seek(0)
        file.writelines([*others, json.dumps(result) + "\n"])
        file.truncate()
