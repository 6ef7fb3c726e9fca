"""The plan of a sweep: which settings are fixed, which vary, and how the runs are scored.

Flags, a TOML file and the folder's sweep.json are all read into options of one shape. Those are
merged, and then checked and turned into a plan.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from annotated_types import Ge, Interval

from mpirl.config.files import read_config
from mpirl.config.options import check_value, literal
from mpirl.errors import UsageError
from mpirl.files import writing
from mpirl.results.keys import Direction, known_direction
from mpirl.results.runs import LoggedRun, shared_scores
from mpirl.training.folder import SWEEP_PLAN

MAX_POINTS = 1000  # Slurm's default limit on an array
SweepOptions = dict[str, Any]  # by flag name; "grid" and "search" hold the values of each setting
_AXES = ("grid", "search")
# Training flags that make no sense in a sweep, each with the reason or what to do instead.
_REFUSED = {
    "seed": "use seeds, as in --seeds=5",
    "save_path": "every point would write the same file",
    "play": "use mpirl play afterwards",
    "resume": "give --resume on the command line",
}


@dataclass(frozen=True)
class SearchRange:
    """The range from which a hyperparameter search draws a setting; whole if both ends are ints."""

    low: int | float
    high: int | float
    log: bool = False


@dataclass(frozen=True)
class SweepPlan:
    """The validated options of a hyperparameter sweep. `np` is the number of MPI ranks per run."""

    settings: SweepOptions  # the training flags that all points share
    grid: dict[str, list[Any]] = field(default_factory=dict)
    search: dict[str, list[Any] | SearchRange] = field(default_factory=dict)
    seeds: list[Annotated[int, Ge(0)]] = field(default_factory=lambda: [0])
    trials: Annotated[int, Interval(ge=1, le=MAX_POINTS)] = 20
    np: Annotated[int, Interval(ge=1, le=4096)] = 1
    key: str | None = None
    threshold: float | None = None
    direction: Direction | None = None

    @classmethod
    def from_options(cls, options: SweepOptions) -> "SweepPlan":
        """Build a sweep's plan from `options`, split into its own and those for training."""
        hints = get_type_hints(cls, include_extras=True)
        own = {name: options[name] for name in hints if name in options and name != "settings"}
        settings = {name: v for name, v in options.items() if name not in (*own, "log_path")}
        for name in own.keys() - {*_AXES, "seeds"}:
            own[name] = check_value(name, own[name], hints[name])
        if "seeds" in own:
            own["seeds"] = _seeds(own["seeds"], hints["seeds"])
        own["grid"] = {name: _choices(name, v) for name, v in own.get("grid", {}).items()}
        own["search"] = {
            name: _range(name, values) if isinstance(values, dict) else _choices(name, values)
            for name, values in own.get("search", {}).items()
        }
        plan = cls(settings, **own)
        if plan.grid and plan.search:
            raise UsageError(
                "a sweep is a grid or a search, not both; --search takes lists of values too"
            )
        if "trials" in own and not plan.search:
            raise UsageError("trials has an effect only with search: add --search, or leave it out")
        for name in (*settings, *plan.grid, *plan.search):
            if name in _REFUSED:
                raise UsageError(f"a sweep cannot set {name}: {_REFUSED[name]}")
            if name in (*hints, "log_path"):
                raise UsageError(
                    f"{name} cannot vary within a sweep; in a TOML file, "
                    "write it above [grid] or [search]"
                )
        count = plan.trials if plan.search else math.prod(map(len, plan.grid.values()))
        points = count * len(plan.seeds)
        if points > MAX_POINTS:
            raise UsageError(
                f"{points:,} points are too many for a sweep; the most is {MAX_POINTS}"
            )
        if plan.search and plan.score_direction is None:
            raise UsageError(
                f"the search must know whether more or less of {plan.key} is better: "
                "add --direction=maximize or --direction=minimize"
            )
        return plan

    @property
    def score_direction(self) -> Direction | None:
        """Whether the sweep's score is to be maximized or minimized, or None if that is unknown."""
        if self.direction:
            return self.direction
        # Without a key, the score is a success rate or a return.
        return known_direction(self.key) if self.key else "maximize"

    def score_key(self, runs: Sequence[LoggedRun]) -> str:
        """Return the metric by which a sweep's runs are compared: the user's or a default."""
        if self.key and not any(run.has(self.key) for run in runs):
            raise UsageError(
                f"no run has logged {self.key}: add --resume, with a --key from "
                + ", ".join(runs[0].keys)
            )
        return self.key or shared_scores(runs)[0]


def merge_options(earlier: SweepOptions, later: SweepOptions) -> SweepOptions:
    """Merge two sets of a sweep's options, of which the `later` override the `earlier`.

    A setting that `later` names is fixed or varied as `later` has it.
    """
    earlier = _normalized_options(earlier)
    later = _normalized_options(later)
    if "key" in earlier and later.get("key", earlier["key"]) != earlier["key"]:
        earlier.pop("direction", None)  # it was meant for the earlier key
    named = {*later, *later.get("grid", ()), *later.get("search", ())}
    options = {name: value for name, value in earlier.items() if name not in named} | later
    for kind in _AXES:
        kept = {name: values for name, values in earlier.get(kind, {}).items() if name not in named}
        options[kind] = kept | later.get(kind, {})
    return options


def axes_from_flags(texts: list[str], kind: str) -> SweepOptions:
    """Parse the values of --grid or --search, as `kind` says, into each setting's values.

    A text is NAME=A,B,C. For a search, it may also be NAME=LOW:HIGH or NAME=LOW:HIGH:log.
    """
    axes: SweepOptions = {}
    for text in texts:
        name, equals, values = text.partition("=")
        if not equals or name in axes:
            raise UsageError(f"--{kind} takes each setting once, as in --{kind} hidden=64,256")
        ends = [literal(end) for end in values.removesuffix(":log").split(":")]
        if kind == "search" and len(ends) == 2 and all(isinstance(e, int | float) for e in ends):
            axes[name] = {"low": ends[0], "high": ends[1], "log": values.endswith(":log")}
        elif values.startswith(("{", "[")):  # their own commas separate nothing
            axes[name] = literal(f"[{values}]")
        else:
            axes[name] = [value.strip() for value in values.split(",")]
    return axes


def read_plan_file(folder: Path) -> SweepOptions:
    """Return the options that the sweep in `folder` was last started with."""
    options = dict(read_config(folder / SWEEP_PLAN).get("options", {}))
    if options.get("search") and options.get("key") and not known_direction(str(options["key"])):
        # A plan stored by a release without --direction has maximized such a key.
        options.setdefault("direction", "maximize")
    return options


def write_plan_file(folder: Path, options: SweepOptions) -> None:
    """Store `options` in the sweep's folder, without its path, so that the folder may move."""
    kept = {name: value for name, value in options.items() if name != "log_path"}
    with writing(folder / SWEEP_PLAN) as file:
        text = json.dumps({"format_version": 1, "options": kept}, indent=2, default=str)
        file.write(text.encode() + b"\n")


def _normalized_options(options: Mapping[str, Any]) -> SweepOptions:
    """Return `options` with underscores in all names. Refuse a setting that is fixed and varied."""
    checked = _underscored(options)
    for kind in checked.keys() & _AXES:
        if not isinstance(checked[kind], dict):
            raise UsageError(f"{kind} must be a table, such as [{kind}] above hidden = [64, 256]")
        checked[kind] = _underscored(checked[kind])
        if both := checked[kind].keys() & checked.keys() - {*_AXES}:
            raise UsageError(f"{min(both)} is both fixed and in the {kind}: give only one")
    return checked


def _underscored(options: Mapping[str, Any]) -> SweepOptions:
    return {name.replace("-", "_"): value for name, value in options.items()}


def _seeds(value: Any, hint: Any) -> list[int]:
    """Parse a sweep's seeds, which are given as a list or as a count that starts from seed 0."""
    seeds = literal(value)
    if isinstance(seeds, list | tuple) and seeds:
        return list(dict.fromkeys(check_value("seeds", seeds, hint)))
    return list(range(check_value("seeds", seeds, Annotated[int, Interval(ge=1, le=MAX_POINTS)])))


def _choices(name: str, values: Any) -> list[Any]:
    """Return the distinct values that a sweep tries for setting `name`: 1e-3 and 0.001 are one."""
    if not isinstance(values, list) or not values or "" in values:
        raise UsageError(f"{name} needs a list of values to vary over, not {values!r}")
    distinct = {}
    for written in values:
        value = literal(written)
        if value is None:  # "none" stays text, since it may be a name, as of a preset
            value = written
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        distinct[repr(value)] = value
    return list(distinct.values())


def _range(name: str, table: SweepOptions) -> SearchRange:
    """Validate the low, high and log of the range in which a search draws setting `name`."""
    ends = table.get("low"), table.get("high")
    if table.keys() - {"low", "high", "log"} or not all(type(end) in (int, float) for end in ends):
        raise UsageError(
            f"the range of {name} takes the numbers low and high, and optionally log = true"
        )
    found = SearchRange(
        table["low"], table["high"], check_value("log", table.get("log", False), bool)
    )
    lower_limit = 0 if found.log else -math.inf
    if not lower_limit < found.low < found.high < math.inf:
        raise UsageError(f"the range of {name} needs low below high, and above 0 on a log scale")
    return found
