"""Presets: tuned settings for an environment or a kind of task, kept in TOML files here.

A file names the `algorithms` that it serves. Each of its tables is a preset, which is chosen by its
name or by an environment id in its `envs`. A preset states totals for the whole job, so that more
ranks finish sooner. Besides settings, a table may hold:

- `like`: another preset to start from.
- `needs`: a setting without which the preset is refused, in the algorithms that have it.
- `on.ENV`: exceptions for one environment.
- `for.ALG`: exceptions for one algorithm, or for several if ALG ends in `*`.
- `growth.N`: factors on the preset's numbers for a run of N workers. See `growth.py`.
"""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from mpirl.config.files import read_config
from mpirl.config.presets.growth import Growth
from mpirl.errors import UsageError

PRESET_FILES = sorted(Path(__file__).parent.glob("*.toml"))
# The presets that a task gets by its kind.
BY_KIND = "goals", "object_goals", "images", "masks", "team"
GOALS, OBJECT_GOALS, IMAGES, MASKS, TEAM = BY_KIND


class Preset(NamedTuple):
    """A preset: its name, its settings for one algorithm and environment, and how they grow."""

    name: str
    options: dict[str, Any]
    growth: Growth
    needs: str | None = None


def presets_of(alg: str) -> dict[str, Any]:
    """Return the table of each of an algorithm's presets, by its name."""
    presets: dict[str, Any] = {}
    for file in PRESET_FILES:
        tables = read_config(file)
        if alg in tables.pop("algorithms"):
            presets |= tables
    return presets


def find_preset(alg: str, env: str, name: str | None) -> Preset:
    """Return `alg`'s preset `name`, or by default the one for `env`."""
    presets = presets_of(alg)
    env = env.rpartition(":")[2]
    if name is None:
        name = next((key for key in presets if env in presets[key].get("envs", ())), "none")
    if name.lower() == "none":
        return Preset("none", {}, {})
    if name not in presets:
        raise UsageError(f"{alg} has no preset {name}; it has {', '.join([*presets, 'none'])}")
    options = presets[name]
    while "like" in options:
        base = presets[options.pop("like")]
        options = base | options | {"for": base.get("for", {}) | options.get("for", {})}
    options.pop("envs", None)
    exceptions = options.pop("on", {}).get(env, {})
    for pattern, values in options.pop("for", {}).items():
        if fnmatch(alg, pattern):
            exceptions |= values
    options |= exceptions
    growth, needs = options.pop("growth", {}), options.pop("needs", None)
    return Preset(name, options, growth, needs)
