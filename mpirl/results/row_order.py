"""Putting the rows of a log in the order in which they happened.

A counter such as the steps can fall from one row to the next for two reasons. Either a second job
added its rows and counted from the start again, or somebody sorted the rows in a spreadsheet. The
first rows must be joined as they stand, and the second sorted back.
"""

from pathlib import Path

import numpy as np

from mpirl.errors import UsageError
from mpirl.results.text import note

# In shuffled rows, a counter rises for two rows on average before it falls.
_LEAST_ROWS_PER_JOB = 2.5


def chronological_order(
    path: Path, counter: np.ndarray, row_numbers: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Work out the true order of a log's rows, which may be sorted or come from several jobs.

    Return the rows' indices in order of time, and the positions in that order at which a job
    counted from the start again. `counter` holds a finite count of steps or seconds for each row.
    `row_numbers` is the log's own count of its rows, such as the epoch, if it has one; it may hold
    NaN.
    """
    in_file_order = np.arange(len(counter))
    restarts = _falls(counter, row_numbers)
    if not len(restarts):
        return in_file_order, restarts

    starts_over = _every_job_starts_low(counter, restarts)
    has_long_jobs = len(counter) / (len(restarts) + 1) >= _LEAST_ROWS_PER_JOB
    if row_numbers is None:
        by_counter = np.argsort(counter, kind="stable")
        repeats = bool(np.any(np.diff(counter[by_counter]) == 0))
        is_one_job = not (has_long_jobs and (starts_over or repeats))
    else:
        by_counter = np.lexsort((row_numbers, counter))
        numbers = row_numbers[by_counter]
        is_one_job = bool(np.all(np.diff(numbers[np.isfinite(numbers)]) > 0))
    if is_one_job:
        if row_numbers is None:  # then it is a judgement, of which the user should know
            note(f"{path}: the rows were out of order, and are read as those of one job")
        return by_counter, restarts[:0]
    if not (starts_over or has_long_jobs):
        raise UsageError(
            f"{path} holds the rows of several jobs, and they are out of order: "
            "use the file as it was written, before it was sorted"
        )
    note(f"{path}: joined the rows of {len(restarts) + 1} jobs, each of which counted anew")
    return in_file_order, restarts


def continued(counter: np.ndarray, restarts: np.ndarray) -> np.ndarray:
    """Make a log's step or time counter cumulative across the restarts of its job. NaN stays NaN.

    The counter started again at the positions `restarts`, and wherever else it falls.
    """
    known_rows = np.flatnonzero(np.isfinite(counter))
    values = counter[known_rows]
    job_starts = np.union1d(np.searchsorted(known_rows, restarts), _falls(values, None))
    jobs = [job for job in np.split(values, job_starts) if len(job)]
    if len(jobs) < 2:
        return counter
    rises = np.concatenate([np.diff(job) for job in jobs])
    joined = [jobs[0]]
    for job in jobs[1:]:
        origin = 0.0
        if len(job) > 1 and job[0] > values[0] + 2 * rises.max():
            # The job went on from a checkpoint's count: add only the part that is its own.
            origin = job[0] - np.median(rises)
        joined.append(job - origin + joined[-1][-1])
    result = counter.copy()
    result[known_rows] = np.concatenate(joined)
    return result


def _falls(counter: np.ndarray, row_numbers: np.ndarray | None) -> np.ndarray:
    """Return the positions of the log's rows at which its step or time counter goes backwards."""
    falls = np.diff(counter) < 0
    if row_numbers is not None and len(counter):
        # After a job of a single row, the next job's first row repeats the lowest count.
        falls |= (counter[1:] == counter.min()) & (np.diff(row_numbers) <= 0)
    return np.flatnonzero(falls) + 1


def _every_job_starts_low(counter: np.ndarray, restarts: np.ndarray) -> bool:
    """Tell whether a log's counter falls back to near its lowest value at every restart."""
    lowest = counter.min()
    first_counts = counter[np.append(0, restarts)]
    return bool(np.all(first_counts - lowest <= (counter.max() - lowest) / 3))
