"""Writes docs/settings.md from the algorithms' dataclasses."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from textwrap import fill
from typing import Any

from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.commands.train import help_of
from mpirl.config.spellings import spellings_of
from mpirl.settings import default_of

PAGE = Path(__file__).parents[1] / "settings.md"
_INTRODUCTION = """\
<!-- Written by `python docs/tools/settings_page.py`. Edit the dataclasses, and run that. -->

# Settings

Each is a flag, a keyword of `mpirl.train` and a name in a `--config` file. A
[preset](training.md#where-settings-come-from) may replace these defaults. Where there are two
names, the first counts per worker, and the second and the default count for the whole job. A resume
may change the settings marked †. Where a setting applies "only with" something, a flag for it is
[refused](training.md#flags-without-an-effect) otherwise.
"""
_TITLES = {
    "Settings": "Every run",
    "InputSettings": "Inputs",
    "NetworkSettings": "Networks",
    "ReplaySettings": "Replay",
    "OffPolicySettings": "Actors and critics",
    "CloningSettings": "Cloning",
    "MovingObjectSettings": "The object that moves itself",
    "TeamSettings": "Teams",
    "TaskSettings": "Task families",
    "ObjectSettings": "The object model",
    "SupervisedSettings": "Fitting a dataset",
    "OnPolicySettings": "Rollouts",
    "CuriositySettings": "Curiosity",
}
_CHOSEN_DEFAULTS = {"workers": "the ranks", "preset": "by `env`", "env": "by `alg`"}


def page() -> str:
    algorithms = {find_algorithm(name)[1]: name for name in ALGORITHMS}
    bases = (base for each in algorithms for base in reversed(each.__mro__) if is_dataclass(base))
    sections = [_section(settings, algorithms) for settings in dict.fromkeys(bases)]
    return "\n".join([_INTRODUCTION, *sections, _other_spellings(algorithms)])


def _section(settings: Any, algorithms: dict[Any, str]) -> str:
    """What `settings` adds to its bases, and the defaults that it changes."""
    bases = [base for base in reversed(settings.__bases__) if is_dataclass(base)]
    told = {(s.name, help_of(base, s)) for base in bases for s in fields(base)}
    inherited = {s.name: _default(s) for base in bases for s in fields(base)}
    changed = [
        f"`{s.metadata['total'] or s.name}={_default(s)}`"
        for s in fields(settings)
        if s.name in settings.__annotations__ and inherited.get(s.name, _default(s)) != _default(s)
    ]
    users = [f"`{name}`" for each, name in algorithms.items() if issubclass(each, settings)]
    title = f"`{algorithms[settings]}`" if settings in algorithms else _TITLES[settings.__name__]
    about = settings.__doc__ + (f" For {', '.join(users)}." if inherited and users[1:] else "")
    lines = [f"## {title}", "", fill(about, 110)]
    if rows := [*_rows(settings, told)]:
        lines += ["", "| Setting | Default | Meaning |", "|---|---|---|", *rows]
    if changed:
        lines += ["", fill(f"Its other defaults: {', '.join(changed)}.", 110)]
    if lacking := [f"`{name}`" for name in inherited if name not in _names(settings)]:
        lines += ["", fill(f"It has no {', '.join(lacking)}.", 110)]
    return "\n".join(lines) + "\n"


def _names(settings: Any) -> set[str]:
    return {setting.name for setting in fields(settings)}


def _rows(settings: Any, told: set[tuple[str, str]]) -> Iterator[str]:
    """Those of new settings, and of inherited ones whose meaning or conditions differ here."""
    for setting in (s for s in fields(settings) if (s.name, help_of(settings, s)) not in told):
        about = setting.metadata
        names = ", ".join(f"`{name}`" for name in (setting.name, about["total"]) if name)
        default = _CHOSEN_DEFAULTS.get(setting.name, f"`{_default(setting)}`")
        text = help_of(settings, setting).replace("<", "&lt;")
        yield f"| {names}{' †' * about['may_change_on_resume']} | {default} | {text} |"


def _default(setting: Field[Any]) -> str:
    value = default_of(setting)
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)


def _other_spellings(algorithms: Iterable[Any]) -> str:
    rows = dict.fromkeys(
        f"| `{spelling.name}` | {spelling.help} |\n"
        for algorithm in algorithms
        for spelling in spellings_of(algorithm).values()
        if spelling.help
    )
    return f"## Other spellings\n\n| Name | Meaning |\n|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
