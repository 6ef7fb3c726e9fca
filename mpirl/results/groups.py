"""Sorts runs into groups that differ only by seed, and names each by what sets it apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from itertools import takewhile
from typing import Any

from mpirl.errors import UsageError
from mpirl.results.runs import Run
from mpirl.results.text import note, printable, shown
from mpirl.settings.replay import OffPolicySettings

# These may change on a resume, but a comparison can well be about them.
_FREE_BUT_COMPARED = ("precision", "kernels", "device", "init_from", "load_path")
_NOT_COMPARED = {
    *("seed", "format_version", "totals", "from_num_env", "ranks", "command", "versions"),
    *(
        setting.name
        for setting in fields(OffPolicySettings)
        if setting.metadata["total"]  # the totals stand in for counts per worker
        or (setting.metadata["free"] and setting.name not in _FREE_BUT_COMPARED)
    ),
}
# Each brings defaults with it, which a label need not repeat.
_LEADING = ("env", "alg", "preset", "workers")
# Not the end of a number such as 0.001 or 1e-3.
_SEED_SUFFIX = re.compile(r"(^|[_=]|(?<!\de)-|(?<!\d)\.)(seed[-_=]?|s)?\d+$")


@dataclass(frozen=True)
class Group:
    env: str  # empty unless the runs are on several environments
    label: str
    runs: list[Run]


def group_runs(runs: Sequence[Run], by: Sequence[str] = ()) -> list[Group]:
    """By the settings `by`, or by all that differ. Others' runs go by their folders' names."""
    ours = [run for run in runs if run.params]
    settings = [run.params | run.params.get("totals", {}) for run in ours]
    known = list({name: None for values in settings for name in values})
    for name in by:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UsageError(f"no run has a setting {name} in its params.json{hint}")
    names = by or _differing(settings, [name for name in known if name not in _NOT_COMPARED])
    several_envs = len({shown(values.get("env")) for values in settings}) > 1

    members: defaultdict[tuple[str, str], list[Run]] = defaultdict(list)
    in_order = sorted(
        zip(ours, settings, strict=True),
        key=lambda pair: [_sortable(pair[1].get(name)) for name in ("env", *names)],
    )
    for run, values in in_order:
        members[shown(values.get("env")) if several_envs else "", _label(values, names)].append(run)
    others = [run for run in runs if not run.params]
    for run, family in zip(others, _families(others), strict=True):
        members["other" if several_envs else "", family].append(run)
    groups = [Group(env, label, runs) for (env, label), runs in members.items()]
    for group in groups:
        seeds = Counter(shown(run.params["seed"]) for run in group.runs if "seed" in run.params)
        if repeated := [seed for seed, count in seeds.items() if count > 1]:
            note(f"{group.label} has seed {repeated[0]} more than once; each run counts as a seed")
    return groups


def _differing(settings: list[dict[str, Any]], names: list[str]) -> list[str]:
    def differs(name: str, given: Sequence[str]) -> bool:
        """Whether it varies among runs that agree in `given`. Older runs lack newer settings."""
        seen = defaultdict(set)
        for values in settings:
            if name in values:
                seen[tuple(shown(values.get(other)) for other in given)].add(shown(values[name]))
        return any(len(variety) > 1 for variety in seen.values())

    leading = [name for i, name in enumerate(_LEADING) if differs(name, _LEADING[:i])]
    if len({shown(values.get("alg")) for values in settings}) > 1:
        leading = list(dict.fromkeys(["alg", *leading]))
    return leading + [name for name in names if name not in _LEADING and differs(name, _LEADING)]


def _label(values: dict[str, Any], names: Sequence[str]) -> str:
    parts = [
        shown(values[name]) if name == "alg" else f"{printable(name)}={shown(values[name])}"
        for name in names
        if name in values and name != "env"
    ]
    return ", ".join(parts) or shown(values.get("alg"))


def _sortable(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("-inf"), shown(value))


def _families(runs: Sequence[Run]) -> list[str]:
    """Their paths without seeds, as in ppo-0 or SAC_1, from the first folder that differs."""
    paths = [[*filter(None, (_SEED_SUFFIX.sub("", p) for p in run.place.parts))] for run in runs]
    shared = len([*takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))])
    return [printable("/".join(path[min(shared, len(path) - 1) :])) for path in paths]
