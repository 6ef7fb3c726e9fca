"""Sorting runs into groups that differ only by seed, and labelling each by what sets it apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from mpirl.errors import UsageError
from mpirl.results.runs import LoggedRun
from mpirl.results.text import note, printable, setting_text
from mpirl.settings.replay import OffPolicySettings

# These may change on a resume, but a comparison can well be about them.
_FREE_BUT_COMPARED = ("precision", "kernels", "device", "init_from", "load_path")
# Entries of params.json that do not make a run another experiment.
_NOT_COMPARED = {
    *("seed", "format_version", "totals", "from_num_env", "ranks", "command", "versions"),
    *("measured", "observation_origin"),
    *(
        setting.name
        for setting in fields(OffPolicySettings)
        if setting.metadata["total"]  # the totals stand in for counts per worker
        or (setting.metadata["may_change_on_resume"] and setting.name not in _FREE_BUT_COMPARED)
    ),
}
# Each of these decides the defaults of other settings, which a label need not repeat.
_DECIDE_DEFAULTS = ("env", "alg", "preset", "workers")
# The end of a name such as ppo-0, SAC_1 or seed=2, but not of a number such as 0.001 or 1e-3.
_SEED_SUFFIX = re.compile(r"(^|[_=]|(?<!\de)-|(?<!\d)\.)(seed[-_=]?|s)?\d+$")


@dataclass(frozen=True)
class RunGroup:
    """A group of runs that differ only by seed, with a line in a figure and a row in a table."""

    env: str  # empty if all groups are on one environment
    label: str
    runs: list[LoggedRun]


def group_runs(runs: Sequence[LoggedRun], by: Sequence[str] = ()) -> list[RunGroup]:
    """Group runs by environment, and by the settings in `by` or else by all that differ.

    Other libraries' runs have no settings to read, so they are grouped by their paths.
    """
    own = _label_by_settings([run for run in runs if run.params], by)
    foreign = _label_by_path([run for run in runs if not run.params])
    own_labels = set(own.values())
    for run, label in foreign.items():
        if label in own_labels:
            foreign[run] = f"{label} (other library)"

    envs = env_names(runs)
    has_several_envs = len(set(envs.values())) > 1
    members: defaultdict[tuple[str, str], list[LoggedRun]] = defaultdict(list)
    for run, label in (own | foreign).items():
        env = envs.get(run, "other") if has_several_envs else ""
        members[env, label].append(run)
    groups = [RunGroup(env, label, seeds) for (env, label), seeds in members.items()]
    for group in groups:
        _note_repeated_seed(group)
    return groups


def env_names(runs: Sequence[LoggedRun]) -> dict[LoggedRun, str]:
    """Return the environment of each run for which it is known."""
    # mpirl's name may be module:Name-v0, where another library's log has only Name-v0.
    full_names = {run.env.rpartition(":")[2]: run.env for run in runs if run.params and run.env}
    return {
        run: run.env if run.params else full_names.get(run.env, run.env) for run in runs if run.env
    }


def experiment_and_seed(run: LoggedRun) -> str:
    """Return a key of a run's settings and seed, which is equal for runs that repeat each other."""
    settings = _settings_of(run)
    compared = {name: settings[name] for name in settings.keys() - _NOT_COMPARED}
    return setting_text(compared | {"seed": settings.get("seed")})


def _settings_of(run: LoggedRun) -> dict[str, Any]:
    # What was measured on the task may differ by chance, even between seeds.
    measured = dict.fromkeys(run.params.get("measured", ()), "measured")
    return run.params | run.params.get("totals", {}) | measured


def _label_by_settings(runs: list[LoggedRun], by: Sequence[str]) -> dict[LoggedRun, str]:
    """Label each of mpirl's runs by the settings that set it apart, sorted by their values."""
    settings = {run: _settings_of(run) for run in runs}
    known = list(dict.fromkeys(name for values in settings.values() for name in values))
    for name in by:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UsageError(f"no run has a setting {name} in its params.json{hint}")
    compared = [name for name in known if name not in _NOT_COMPARED]
    names = by or _differing_settings(list(settings.values()), compared)

    def sort_key(run: LoggedRun) -> list[tuple[float, str]]:
        return [_sortable(settings[run].get(name)) for name in ("env", *names)]

    return {run: _label(settings[run], names) for run in sorted(runs, key=sort_key)}


def _differing_settings(settings: list[dict[str, Any]], names: list[str]) -> list[str]:
    """Return the names of the settings that are needed to tell the runs apart, out of `names`."""

    def differs(name: str, given: Sequence[str]) -> bool:
        """Whether setting `name` varies among runs that agree in the settings `given`."""
        seen = defaultdict(set)
        for values in settings:
            if name in values:  # older runs lack newer settings
                context = tuple(setting_text(values.get(other)) for other in given)
                seen[context].add(setting_text(values[name]))
        return any(len(variety) > 1 for variety in seen.values())

    differing = ["alg"] if differs("alg", given=()) else []
    for position, name in enumerate(_DECIDE_DEFAULTS):
        if name not in differing and differs(name, given=_DECIDE_DEFAULTS[:position]):
            differing.append(name)
    others = [name for name in names if name not in _DECIDE_DEFAULTS]
    return differing + [name for name in others if differs(name, given=_DECIDE_DEFAULTS)]


def _label(values: dict[str, Any], names: Sequence[str]) -> str:
    """Return a run's label for a legend or table, such as "sac, hidden=64", from its settings.

    It omits the environment, which has its own panel or column.
    """
    parts = []
    for name in names:
        if name in values and name != "env":
            text = setting_text(values[name])
            parts.append(text if name == "alg" else f"{printable(name)}={text}")
    return ", ".join(parts) or setting_text(values.get("alg"))


def _sortable(value: Any) -> tuple[float, str]:
    """Return a key that sorts numbers by size, after all other values."""
    return (value, "") if isinstance(value, int | float) else (float("-inf"), setting_text(value))


def _label_by_path(runs: Sequence[LoggedRun]) -> dict[LoggedRun, str]:
    """Label other libraries' runs for a legend or table by their paths.

    A label omits the seed and the environment, and begins at the first part that differs.
    """
    paths = {run: _experiment_path(run) for run in runs}
    shared_parts = 0
    for parts in zip(*paths.values(), strict=False):
        if len(set(parts)) > 1:
            break
        shared_parts += 1
    return {
        run: printable("/".join(path[min(shared_parts, len(path) - 1) :]))
        for run, path in paths.items()
    }


def _experiment_path(run: LoggedRun) -> list[str]:
    """Return the parts of the run's path, without the seed and the environment's name."""
    parts = [_SEED_SUFFIX.sub("", part) for part in run.location.parts]
    if run.env:
        env = re.compile(rf"(^|[-_]+){re.escape(run.env)}(?=$|[-_])")
        parts = [env.sub("", part).strip("-_") if env.search(part) else part for part in parts]
    return [part for part in parts if part]


def _note_repeated_seed(group: RunGroup) -> None:
    seeds = Counter(setting_text(run.params["seed"]) for run in group.runs if "seed" in run.params)
    repeated = [seed for seed, count in seeds.items() if count > 1]
    if repeated:
        note(f"{group.label} has seed {repeated[0]} more than once; each run counts as a seed")
