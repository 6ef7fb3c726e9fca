"""Carries out a hyperparameter sweep: checks its runs, trains them here and compares them."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mpirl.errors import UsageError
from mpirl.files import writing
from mpirl.logger.formats import require_extra
from mpirl.mpi import signals
from mpirl.results.comparison import compare
from mpirl.results.groups import experiment_and_seed, group_runs
from mpirl.results.runs import LoggedRun, find_runs
from mpirl.results.table_formats import as_csv, as_table
from mpirl.results.text import note
from mpirl.sweeps.local import LocalRunner
from mpirl.sweeps.plan import SweepOptions, SweepPlan, read_plan_file, write_plan_file
from mpirl.sweeps.points import SweepPoint, finished_run_folders, grid_points, seed_points
from mpirl.training.folder import SWEEP_PLAN
from mpirl.training.lock import locked

if TYPE_CHECKING:
    from mpirl.sweeps.search import Search

TABLE = "compare.csv"


class Sweep:
    """A hyperparameter sweep with its folder. Creating one checks every run, and starts none."""

    def __init__(self, folder: Path, options: SweepOptions) -> None:
        self.folder = folder
        self.plan = SweepPlan.from_options(options)
        self._options = options
        self._search: Search | None = None
        self._grid = [] if self.plan.search else grid_points(self.plan, folder)
        has_begun = (folder / SWEEP_PLAN).exists()
        if has_begun:
            self._check_against(SweepPlan.from_options(read_plan_file(folder)))
        if self.plan.search:
            require_extra("optuna", "a search")
            if has_begun:
                self._open_search()
        for point in (*self._extremes(), *self.points()):
            point.check()

    def points(self) -> list[SweepPoint]:
        """Return all runs of a grid sweep, or those that a search has drawn so far."""
        return self._grid if self._search is None else self._search.points()

    def store_plan(self) -> None:
        """Write the sweep's options into its folder, so that it can be resumed."""
        write_plan_file(self.folder, self._options)

    def run_here(self, jobs: int | None) -> int:
        """Train the sweep's unfinished runs here, `jobs` at a time, and return how many failed."""
        runner = LocalRunner(self.plan.np, jobs)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with signals.catching(), locked(self.folder):
                self.store_plan()
                if self.plan.search:
                    self._open_search().run(runner)
                else:
                    runner.run(self._grid)
        except OSError as error:
            path = error.filename or self.folder  # a write to a search's journal names no file
            raise UsageError(f"cannot write to {path}: {error.strerror}") from error
        return len(runner.failed)

    def compare(self) -> bool:
        """Print and store a table of the sweep's finished runs; return whether all are finished.

        Unfinished points are only listed, since a score from mid-run is no final one.
        """
        points = self.points()
        finished = [point for point in points if point.is_finished()]
        for point in points:
            if point not in finished:
                print(f"unfinished: {point.name}")
        print(f"{len(finished)} of {len(points)} points are finished")
        self._write_table(finished)
        if self._search is not None:
            print(f"\n{self._search.describe_best()}")
        return finished == points and (self._search is None or self._search.is_finished)

    def _write_table(self, finished: list[SweepPoint]) -> None:
        """Print and store the comparison of the sweep's `finished` runs and its earlier ones."""
        current = find_runs(point.folder for point in finished)
        runs = current + self._earlier_runs(current)
        if not runs:
            return
        key = self.plan.score_key(current or runs)
        for run in runs:
            if not run.has(key):
                note(f"left {run.path} out of the table, since it never logged {key}")
        groups = group_runs([run for run in runs if run.has(key)])
        rows = compare(groups, key, self.plan.threshold, direction=self.plan.score_direction)
        with writing(self.folder / TABLE) as file:
            file.write(as_csv(rows).encode())
        print(f"\n{as_table(rows)}", end="")

    def _earlier_runs(self, current: list[LoggedRun]) -> list[LoggedRun]:
        """Return the finished runs in the sweep's folder that are no longer in its plan."""
        folders = finished_run_folders(self.folder, except_for={run.path for run in current})
        # A grid with one more setting runs an earlier point again in a folder of another name.
        # That is the same seed, which must not count twice.
        distinct = {experiment_and_seed(run): run for run in find_runs(folders)}
        for run in current:
            distinct.pop(experiment_and_seed(run), None)
        return list(distinct.values())

    def _check_against(self, earlier: SweepPlan) -> None:
        """Check a resumed sweep against its earlier plan.

        A change to a search's space is refused, and begun runs that the new plan drops are named.
        """
        old, new = earlier.search, self.plan.search
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        if changed:
            raise UsageError(
                f"a resume cannot change the search over {changed[0]}: choose another --log_path"
            )
        if self.plan.search:
            return
        planned = {point.name for point in self._grid}
        abandoned = [
            point.name
            for point in grid_points(earlier, self.folder)
            if point.name not in planned and point.folder.exists() and not point.is_finished()
        ]
        if abandoned:
            note(
                f"{len(abandoned)} earlier points, such as {min(abandoned)}, stay unfinished: "
                "list their values and seeds too, to continue them"
            )

    def _open_search(self) -> "Search":
        from mpirl.sweeps.search import Search  # needs Optuna, which a grid does not

        self._search = Search(self.plan, self.folder)
        return self._search

    def _extremes(self) -> Iterator[SweepPoint]:
        """Yield sample runs for validating a search, which cover every choice and range end."""
        ends = {
            name: values if isinstance(values, list) else [values.low, values.high]
            for name, values in self.plan.search.items()
        }
        for i in range(max(map(len, ends.values()), default=0)):
            values = {name: choices[i % len(choices)] for name, choices in ends.items()}
            yield seed_points(values, self.plan, self.folder)[0]
