"""Writes docs/settings.md from the algorithms' dataclasses."""

import json
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.commands.train import help_of
from mpirl.settings import OffPolicySettings, Settings
from mpirl.training.spellings import spellings_of

PAGE = Path(__file__).parents[1] / "settings.md"
_INTRODUCTION = """\
<!-- Written by `python docs/tools/settings_page.py`. Edit the dataclasses, and run that. -->

# Settings

Each is a flag, a keyword of `mpirl.train` and a name in a `--config` file. A
[preset](training.md#where-settings-come-from) may replace these defaults. Where there are two
names, the first counts per worker, and the second and the default count for the whole job. A resume
may change the settings marked †.
"""
_CHOSEN_DEFAULTS = {"workers": "the ranks", "preset": "by `env`", "env": "by `alg`"}


def page() -> str:
    sections = [
        _section("Every run", Settings, object),
        _section("Off-policy algorithms", OffPolicySettings, Settings),
        *(_section(f"`{name}`", find_algorithm(name)[1], OffPolicySettings) for name in ALGORITHMS),
        _other_spellings(),
    ]
    return "\n".join([_INTRODUCTION, *sections])


def _section(title: str, settings: Any, base: Any) -> str:
    """What `settings` adds to `base`, and the defaults that it changes."""
    inherited = {} if base is object else {s.name: _default(s) for s in fields(base)}
    changed = [
        f"`{s.metadata['total'] or s.name}={_default(s)}`"
        for s in fields(settings)
        if inherited.get(s.name, _default(s)) != _default(s)
    ]
    lines = [f"## {title}", ""]
    if title.startswith("`"):
        lines += [settings.__doc__, ""]
    lines += ["| Setting | Default | Meaning |", "|---|---|---|", *_rows(settings, inherited)]
    if changed:
        lines += ["", f"Its other defaults: {', '.join(changed)}."]
    return "\n".join(lines) + "\n"


def _rows(settings: Any, skipped: dict[str, str]) -> Iterator[str]:
    for setting in (s for s in fields(settings) if s.name not in skipped):
        about = setting.metadata
        names = ", ".join(f"`{name}`" for name in (setting.name, about["total"]) if name)
        default = _CHOSEN_DEFAULTS.get(setting.name, f"`{_default(setting)}`")
        text = help_of(settings, setting).replace("<", "&lt;")
        if about["only_with"]:
            text += f" Only with {about['only_with'].text}."
        yield f"| {names}{' †' * about['free']} | {default} | {text} |"


def _default(setting: Field[Any]) -> str:
    value = setting.default if setting.default_factory is MISSING else setting.default_factory()
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)


def _other_spellings() -> str:
    rows = (
        f"| `{spelling.name}` | {spelling.help} |\n"
        for spelling in spellings_of(OffPolicySettings).values()
        if spelling.help
    )
    return f"## Other spellings\n\n| Name | Meaning |\n|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
