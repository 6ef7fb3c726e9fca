"""Computes the table of `mpirl compare`: final scores over seeds, and the time to a threshold."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from mpirl.errors import UsageError
from mpirl.logger.values import LogValue
from mpirl.results.curves import Curve
from mpirl.results.estimates import confidence_interval, interquartile_mean
from mpirl.results.groups import RunGroup
from mpirl.results.keys import EPISODES, SECONDS, STEPS, Direction, is_success_rate, known_direction
from mpirl.results.runs import LoggedRun, progress_key
from mpirl.results.text import note

SummaryRow = dict[str, LogValue | None]  # one line of the table, by the names of the CSV's columns
SUCCESS_THRESHOLD = 0.9
_RESAMPLES = 10_000
# Seeds count as equally long from this fraction on, since logs end with an episode or a rollout.
_SAME_LENGTH = 0.95
_UNITS = {STEPS: "step", EPISODES: "episode"}


@dataclass(frozen=True)
class _SeedScores:
    """One run's learning curve against its steps and, where needed and logged, against time."""

    run: LoggedRun
    by_progress: Curve
    by_seconds: Curve | None
    logged_at: np.ndarray  # the progress at each row of the log, with a score or without

    @property
    def end(self) -> float:
        return float(self.logged_at[-1])

    def stopped_before(self, end: float) -> bool:
        """Whether this run is clearly shorter than another, whose log ends at `end`."""
        is_short = self.end < _SAME_LENGTH * end
        if self.run.params:
            budget = self.run.params.get("totals", {}).get("total_timesteps", 0)
            return is_short or self.end < budget <= end
        # Other libraries log no last row, so a finished run may end up to one row short.
        return is_short and self.end + np.diff(self.logged_at).max(initial=0) <= end


def final_score(runs: Sequence[LoggedRun], key: str) -> float:
    """Return the interquartile mean of the runs' last values of `key`."""
    axis = progress_key(runs)
    seeds = [_read_seed(run, key, axis, smooth=1, with_seconds=False) for run in runs]
    return float(interquartile_mean(np.array([seed.by_progress.y[-1] for seed in seeds])))


def compare(
    groups: Sequence[RunGroup],
    key: str,
    threshold: float | None,
    smooth: int = 1,
    direction: Direction | None = None,
) -> list[SummaryRow]:
    """Return the comparison table: for each group of seeds, its final score and time to threshold.

    Seeds that stopped early get rows of their own. `direction` says from which side the threshold
    is reached. By default that is from below, unless less of `key` is known to be better.
    """
    if is_success_rate(key):
        threshold = SUCCESS_THRESHOLD if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise UsageError(f"{key} lies between 0 and 1: for that threshold, give another --key")
    direction = direction or known_direction(key) or "maximize"
    rows = []
    for group in groups:
        axis = progress_key(group.runs)
        if axis != STEPS:
            note(f"{group.label} logged no count of steps, so the table leaves its steps blank")
        timed = threshold is not None and all(run.has(SECONDS) for run in group.runs)
        all_seeds = [_read_seed(run, key, axis, smooth, with_seconds=timed) for run in group.runs]
        for label, seeds in _split_by_length(group.label, all_seeds, axis):
            row: SummaryRow = {"env": group.env, "group": label}
            row |= _final_columns(seeds, key)
            if threshold is not None:
                row |= _threshold_columns(seeds, threshold, direction)
            if axis != STEPS:
                row |= dict.fromkeys(row.keys() & {"steps", "steps_to_threshold"})
            rows.append(row)
    return rows


def _read_seed(
    run: LoggedRun, key: str, axis: str, smooth: int, *, with_seconds: bool
) -> _SeedScores:
    curves = run.curves([key, axis], [axis, SECONDS] if with_seconds else [axis], smooth)
    if not len(curves[key, axis].y):
        raise UsageError(f"{run.path} has no finite value of {key}")
    return _SeedScores(run, curves[key, axis], curves.get((key, SECONDS)), curves[axis, axis].x)


def _split_by_length(
    label: str, seeds: list[_SeedScores], axis: str
) -> Iterator[tuple[str, list[_SeedScores]]]:
    """Split an experiment's runs by how long they trained, and yield each set with its label.

    The longest come first. A score from the middle of training is no final score, so the sets are
    never pooled.
    """
    longest = max(seed.end for seed in seeds)
    unit = _UNITS.get(axis, axis)
    while seeds:
        end = max(seed.end for seed in seeds)
        equally_long = [seed for seed in seeds if not seed.stopped_before(end)]
        seeds = [seed for seed in seeds if seed.stopped_before(end)]
        if end == longest:
            yield label, equally_long
            continue
        for seed in equally_long:
            note(
                f"{seed.run.path} ends at {unit} {seed.end:,.0f} and another seed at "
                f"{longest:,.0f}, so they are in different rows"
            )
        yield f"{label} (only to {unit} {end:,.0f})", equally_long


def _final_columns(seeds: list[_SeedScores], key: str) -> SummaryRow:
    finals = np.array([seed.by_progress.y[-1] for seed in seeds])
    low = high = None
    if len(seeds) > 1:
        low, high = map(float, confidence_interval(finals, key, _RESAMPLES))
    return {
        "seeds": len(seeds),
        "steps": round(min(seed.by_progress.x[-1] for seed in seeds)),
        "key": key,
        "final": float(interquartile_mean(finals)),
        "low": low,
        "high": high,
    }


def _threshold_columns(
    seeds: list[_SeedScores], threshold: float, direction: Direction
) -> SummaryRow:
    def first_crossing(curve: Curve | None) -> float:
        return math.inf if curve is None else curve.first_crossing(threshold, direction)

    steps = [first_crossing(seed.by_progress) for seed in seeds]
    seconds = [first_crossing(seed.by_seconds) for seed in seeds]
    return {
        "threshold": threshold,
        "reached": sum(map(math.isfinite, steps)),
        "steps_to_threshold": _median_if_reached(steps),
        "seconds_to_threshold": _median_if_reached(seconds),
        "direction": direction,
    }


def _median_if_reached(times: list[float]) -> float | None:
    """Return the seeds' median time to a score, or None if the median seed never reached it.

    Such seeds count as the slowest, so that failing does not flatter a group.
    """
    middle = median(times)
    return middle if math.isfinite(middle) else None
