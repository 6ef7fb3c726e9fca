"""What a sweep runs. The folder's sweep.json, a TOML file and the flags all have one shape."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from annotated_types import Ge, Interval

from mpirl.errors import UsageError
from mpirl.files import writing
from mpirl.results.runs import Run, shared_scores
from mpirl.training.config_files import read_config
from mpirl.training.options import check_value, literal

PLAN = "sweep.json"
MAX_POINTS = 1000  # Slurm's default limit on an array
Options = dict[str, Any]
_AXES = ("grid", "search")
_REFUSED = {
    "seed": "use seeds",
    "save_path": "every point would write the same file",
    "play": "use mpirl play afterwards",
    "resume": "give it as a flag",
}


@dataclass(frozen=True)
class Range:
    """Of whole numbers if both ends are written as such."""

    low: int | float
    high: int | float
    log: bool = False


@dataclass(frozen=True)
class Plan:
    settings: Options  # of every point
    grid: dict[str, list[Any]] = field(default_factory=dict)
    search: dict[str, list[Any] | Range] = field(default_factory=dict)
    seeds: list[Annotated[int, Ge(0)]] = field(default_factory=lambda: [0])
    trials: Annotated[int, Interval(ge=1, le=MAX_POINTS)] = 20
    np: Annotated[int, Interval(ge=1, le=4096)] = 1
    key: str | None = None
    threshold: float | None = None

    @classmethod
    def of(cls, options: Options) -> "Plan":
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
            raise UsageError("a sweep is a grid or a search; a search takes lists of values too")
        if "trials" in own and not plan.search:
            raise UsageError("trials has an effect only with search")
        for name in (*settings, *plan.grid, *plan.search):
            if name in _REFUSED:
                raise UsageError(f"a sweep cannot set {name}: {_REFUSED[name]}")
            if name in (*hints, "log_path"):
                raise UsageError(
                    f"{name} cannot vary; in a file, it belongs above the first [table]"
                )
        count = plan.trials if plan.search else math.prod(map(len, plan.grid.values()))
        if (points := count * len(plan.seeds)) > MAX_POINTS:
            raise UsageError(
                f"{points:,} points are too many for a sweep; the most is {MAX_POINTS}"
            )
        return plan

    def key_among(self, runs: Sequence[Run]) -> str:
        """The score by which they are compared."""
        if self.key and not any(self.key in run.keys for run in runs):
            raise UsageError(
                f"no run has logged {self.key}: add --resume, with a --key from "
                + ", ".join(runs[0].keys)
            )
        return self.key or shared_scores(runs)[0]


def merged(earlier: Options, later: Options) -> Options:
    """A setting is fixed, or an axis, as the later source has it."""
    earlier, later = _checked(earlier), _checked(later)
    named = {*later, *later.get("grid", ()), *later.get("search", ())}
    options = {name: value for name, value in earlier.items() if name not in named} | later
    for kind in _AXES:
        kept = {name: values for name, values in earlier.get(kind, {}).items() if name not in named}
        options[kind] = kept | later.get(kind, {})
    return options


def axes_from_flags(texts: list[str], kind: str) -> Options:
    """From NAME=A,B,C, or for a search also NAME=LOW:HIGH and NAME=LOW:HIGH:log."""
    axes: Options = {}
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


def read_stored(folder: Path) -> Options:
    return dict(read_config(folder / PLAN).get("options", {}))


def store(folder: Path, options: Options) -> None:
    kept = {name: value for name, value in options.items() if name != "log_path"}
    with writing(folder / PLAN) as file:
        text = json.dumps({"format_version": 1, "options": kept}, indent=2, default=str)
        file.write(text.encode() + b"\n")


def _checked(options: Mapping[str, Any]) -> Options:
    checked = _underscored(options)
    for kind in checked.keys() & _AXES:
        if not isinstance(checked[kind], dict):
            raise UsageError(f"{kind} must be a table, such as [{kind}] above hidden = [64, 256]")
        checked[kind] = _underscored(checked[kind])
        if both := checked[kind].keys() & checked.keys() - {*_AXES}:
            raise UsageError(f"{min(both)} is both fixed and in the {kind}: give only one")
    return checked


def _underscored(options: Mapping[str, Any]) -> Options:
    return {name.replace("-", "_"): value for name, value in options.items()}


def _seeds(value: Any, hint: Any) -> list[int]:
    seeds = literal(value)
    if isinstance(seeds, list | tuple) and seeds:
        return list(dict.fromkeys(check_value("seeds", seeds, hint)))
    return list(range(check_value("seeds", seeds, Annotated[int, Interval(ge=1, le=MAX_POINTS)])))


def _choices(name: str, values: Any) -> list[Any]:
    """Each once, however it is written: 1e-3 is 0.001."""
    if not isinstance(values, list) or not values or "" in values:
        raise UsageError(f"{name} needs a list of values to vary over, not {values!r}")
    distinct = {}
    for written in values:
        value = written if literal(written) is None else literal(written)  # none is a name too
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        distinct[repr(value)] = value
    return list(distinct.values())


def _range(name: str, table: Options) -> Range:
    ends = table.get("low"), table.get("high")
    if table.keys() - {"low", "high", "log"} or not all(type(end) in (int, float) for end in ends):
        raise UsageError(f"the range of {name} takes two numbers, low and high, and maybe log")
    found = Range(table["low"], table["high"], check_value("log", table.get("log", False), bool))
    if not (0 if found.log else -math.inf) < found.low < found.high < math.inf:
        raise UsageError(f"the range of {name} needs low below high, and above 0 on a log scale")
    return found
