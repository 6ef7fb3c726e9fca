"""Writes docs/settings.md from the algorithms' dataclasses."""

import json
from collections.abc import Iterable
from dataclasses import Field, fields
from pathlib import Path
from textwrap import fill
from typing import Any

from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.commands.settings_help import groups_of, help_of, summary_of, title_of
from mpirl.config.aliases import aliases_of
from mpirl.settings import Settings, SettingsGroup, default_of
from mpirl.settings.declaration import introduced_by

PAGE = Path(__file__).parents[1] / "settings.md"
_INTRODUCTION = """\
<!-- Written by `python docs/tools/settings_page.py`. Edit the dataclasses, and run that. -->

# Settings

Each setting is a flag, a keyword of `mpirl.train` and a name in a `--config` file. The groups that
several algorithms share come first. Then each algorithm lists its groups, and what it adds.

- A [preset](training.md#where-settings-come-from) may replace these defaults.
- Where there are two names, the first counts per worker. The second, and the default, count for all
  workers together.
- A resume may change the settings marked †.
- Where a setting applies "only with" something, a flag for it is
  [refused](training.md#flags-without-an-effect) otherwise.
"""
_CHOSEN_DEFAULTS = {"workers": "the ranks", "preset": "by `env`", "env": "by `alg`"}
Group = type[SettingsGroup]


def page() -> str:
    """Return the text of the page."""
    algorithms = {find_algorithm(name)[1]: name for name in ALGORITHMS}
    all_groups = [group for each in (Settings, *algorithms) for group in groups_of(each)]
    shared = [group for group in dict.fromkeys(all_groups) if group not in algorithms]
    return "\n\n".join(
        [
            _INTRODUCTION.rstrip(),
            "## Shared groups",
            *(_group_section(group, algorithms) for group in shared),
            "## Algorithms",
            *(_algorithm_section(algorithm, algorithms) for algorithm in algorithms),
            _alias_section(algorithms),
        ]
    )


def _group_section(group: Group, algorithms: dict[type[Settings], str]) -> str:
    users = [name for each, name in algorithms.items() if _kept_of(group, each)]
    having = "Every algorithm has" if len(users) == len(algorithms) else f"{_listed(users)} have"
    if len(users) == 1:
        having = f"{_listed(users)} has"
    introduced = [setting for setting in fields(group) if setting.name in introduced_by(group)]
    about = _paragraph(f"{summary_of(group)} {having} this group.")
    return "\n\n".join([f"### {title_of(group)}", about, _table(group, introduced)])


def _algorithm_section(algorithm: type[Settings], algorithms: dict[type[Settings], str]) -> str:
    """Describe which groups an algorithm has, its own settings, and what it changes in others."""
    links, own, other_defaults = [], [], []
    for group in groups_of(algorithm):
        kept = _kept_of(group, algorithm)
        if group is algorithm:
            own += kept
            continue
        originals = {setting.name: setting for setting in fields(group)}
        for setting in kept:
            original = originals[setting.name]
            if help_of(algorithm, setting) != help_of(group, original):
                own.append(setting)
            elif _default(setting) != _default(original) or setting.name == "env":
                name = setting.metadata["total"] or setting.name
                other_defaults.append(f"{name}={_default(setting)}")
        if kept and not issubclass(Settings, group):
            title = algorithms.get(group) or title_of(group)  # type: ignore[call-overload]
            link = f"[{title}](#{title.lower().replace(' ', '-')})"
            is_whole = len(kept) == len(introduced_by(group))
            links.append(link if is_whole else f"{link} (only {_listed(s.name for s in kept)})")

    parts = [f"### `{algorithms[algorithm]}`", _paragraph(summary_of(algorithm))]
    parts.append(_paragraph(f"Besides the groups of every algorithm, it has {', '.join(links)}."))
    if own:
        parts.append(_table(algorithm, own))
    if other_defaults:
        parts.append(_paragraph(f"Its own defaults: {_listed(other_defaults)}."))
    return "\n\n".join(parts)


def _kept_of(group: Group, algorithm: type[Settings]) -> list[Field[Any]]:
    """Return those settings of a group that an algorithm offers as flags."""
    if not issubclass(algorithm, group):
        return []
    names = introduced_by(group)
    return [setting for setting in fields(algorithm) if setting.name in names]


def _table(owner: Group, settings: Iterable[Field[Any]]) -> str:
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for setting in settings:
        names = _listed(filter(None, (setting.name, setting.metadata["total"])))
        if setting.metadata["may_change_on_resume"]:
            names += " †"
        default = _CHOSEN_DEFAULTS.get(setting.name, f"`{_default(setting)}`")
        rows.append(f"| {names} | {default} | {_cell(help_of(owner, setting))} |")
    return "\n".join(rows)


def _alias_section(algorithms: Iterable[type[Settings]]) -> str:
    rows = dict.fromkeys(
        f"| `{alias.name}` | {_cell(alias.help)} |\n"
        for algorithm in algorithms
        for alias in aliases_of(algorithm).values()
        if alias.help
    )
    return (
        "## Other spellings\n\nAn algorithm accepts each of these if it has the settings that it "
        f"stands for.\n\n| Name | Meaning |\n|---|---|\n{''.join(rows)}"
    )


def _default(setting: Field[Any]) -> str:
    value = default_of(setting)
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)


def _cell(text: str) -> str:
    return text.replace("<", "&lt;").replace("|", r"\|")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _paragraph(text: str) -> str:
    return fill(text, 110, break_on_hyphens=False, break_long_words=False)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
