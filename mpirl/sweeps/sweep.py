"""A sweep in its folder: checking its points, running them here, and comparing the results."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mpirl.errors import UsageError
from mpirl.files import writing
from mpirl.logger.formats import require_extra
from mpirl.mpi import signals
from mpirl.results.comparison import as_csv, as_table, compare
from mpirl.results.groups import group_runs
from mpirl.results.runs import find_runs
from mpirl.results.text import note
from mpirl.sweeps.local import Cores
from mpirl.sweeps.plan import PLAN, Options, Plan, read_stored, store
from mpirl.sweeps.points import Point, grid_points, points_of
from mpirl.training.lock import locked

if TYPE_CHECKING:
    from mpirl.sweeps.search import Search

TABLE = "compare.csv"


class Sweep:
    """Making one checks every point, and starts none."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.plan, self._options = folder, Plan.of(options), options
        self._search: Search | None = None
        self._grid = [] if self.plan.search else grid_points(self.plan, folder)
        if has_begun := (folder / PLAN).exists():
            self._check_against(Plan.of(read_stored(folder)))
        if self.plan.search:
            require_extra("optuna", "a search")
            if has_begun:
                self._open_search()
        for point in (*self._extremes(), *self.points()):
            point.check()

    def points(self) -> list[Point]:
        """Of a search, those that it has drawn so far."""
        return self._grid if self._search is None else self._search.points()

    def store_plan(self) -> None:
        store(self.folder, self._options)

    def run_here(self, jobs: int | None) -> int:
        """Returns the number of points that failed."""
        cores = Cores(self.plan.np, jobs)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with signals.catching(), locked(self.folder):
                self.store_plan()
                if self.plan.search:
                    self._open_search().run(cores)
                else:
                    cores.run(self._grid)
        except OSError as error:
            raise UsageError(f"cannot write to {error.filename}: {error.strerror}") from error
        return len(cores.failed)

    def compare(self) -> bool:
        """Only finished points, since a score from mid-run is no final one. True if all are."""
        points, plan = self.points(), self.plan
        finished = [point for point in points if point.is_finished()]
        for point in points:
            if point not in finished:
                print(f"unfinished: {point.name}")
        print(f"{len(finished)} of {len(points)} points are finished")
        if finished:
            runs = find_runs(point.folder for point in finished)
            rows = compare(group_runs(runs), plan.key_among(runs), plan.threshold, 1)
            with writing(self.folder / TABLE) as file:
                file.write(as_csv(rows).encode())
            print(f"\n{as_table(rows)}", end="")
        if self._search is not None:
            print(f"\n{self._search.best()}")
        return finished == points and (self._search is None or self._search.is_finished)

    def _check_against(self, earlier: Plan) -> None:
        old, new = earlier.search, self.plan.search
        if changed := [name for name in old | new if old.get(name) != new.get(name)]:
            raise UsageError(
                f"a resume cannot change the search over {changed[0]}: choose another --log_path"
            )
        begun = {p.name for p in grid_points(earlier, self.folder) if p.folder.exists()}
        if dropped := begun - {point.name for point in self._grid}:
            note(
                f"{len(dropped)} earlier points, such as {min(dropped)}, stay on disk but leave "
                "the sweep: list their values and seeds too, to keep them"
            )

    def _open_search(self) -> "Search":
        from mpirl.sweeps.search import Search

        self._search = Search(self.plan, self.folder)
        return self._search

    def _extremes(self) -> Iterator[Point]:
        """Points that between them have every choice of a search, and both ends of its ranges."""
        ends = {
            name: values if isinstance(values, list) else [values.low, values.high]
            for name, values in self.plan.search.items()
        }
        for i in range(max(map(len, ends.values()), default=0)):
            values = {name: choices[i % len(choices)] for name, choices in ends.items()}
            yield points_of(values, self.plan, self.folder)[0]
