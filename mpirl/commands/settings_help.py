"""Describes an algorithm's settings in titled groups, for `--help` and for docs/settings.md."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.config.aliases import aliases_of
from mpirl.settings import Settings, SettingsGroup
from mpirl.settings.conditions import conditions_of
from mpirl.settings.declaration import introduced_by
from mpirl.settings.replay import OffPolicySettings

_WIDTH = 100
_USAGE = """\
usage: [mpirun -np N] python -m mpirl.run [--alg=NAME] [--env=ID] [--SETTING=VALUE ...]

{algorithms}

Flags override a --config file, which overrides the environment's preset and the [defaults].
Where two flags are listed, the first counts per worker (one copy of the environment), and the
second and the default count for all workers together. 1e6 is a valid count.
"""
_COMMON_FLAGS = (
    *("alg", "env", "env_kwargs", "num_timesteps", "seed", "workers"),
    *("log_path", "resume", "preset", "config", "hidden", "gamma"),
)


def describe_settings(alg: Any) -> str:
    """Return the text of `--help`: the common flags, then each group, and then the aliases."""
    algorithm: type[Settings]
    is_named = isinstance(alg, str)
    if is_named:
        _, algorithm = find_algorithm(alg)
        subject = f"Settings of {alg}. {summary_of(algorithm)}"
    else:
        algorithm = OffPolicySettings
        subject = (
            "These are the settings that sac, td3 and the like share. "
            "--alg=NAME --help lists all settings of one algorithm, with their defaults."
        )
    remaining = {setting.name: setting for setting in fields(algorithm)}

    def take(names: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield the help entry of each named setting that no earlier section has shown."""
        for name in names:
            if name in remaining:
                yield _entry(algorithm, remaining.pop(name), with_default=is_named)

    sections = [_section("Common flags", take(_COMMON_FLAGS))]
    sections += [
        _section(title_of(group), take(introduced_by(group))) for group in groups_of(algorithm)
    ]
    aliases = [alias for alias in aliases_of(algorithm).values() if alias.help]
    sections.append(
        _section("Short forms and baselines' names", ((f"--{a.name}", a.help) for a in aliases))
    )
    algorithms = f"With no flags, her learns FetchReach-v4. Algorithms: {', '.join(ALGORITHMS)}."
    usage = _USAGE.format(algorithms=textwrap.fill(algorithms, _WIDTH))
    return "\n\n".join([f"{usage}\n{textwrap.fill(subject, _WIDTH)}", *filter(None, sections)])


def groups_of(algorithm: type[Settings]) -> list[type[SettingsGroup]]:
    """Return the classes that declare an algorithm's settings, beginning with its own class."""
    groups = [base for base in algorithm.__mro__ if issubclass(base, SettingsGroup)]
    of_every_run = [group for group in groups if issubclass(Settings, group)]
    particular = [group for group in groups if group not in of_every_run]
    return [group for group in (*particular, *reversed(of_every_run)) if introduced_by(group)]


def title_of(group: type[SettingsGroup]) -> str:
    """Return the heading under which `--help` lists a group of settings, from its class name.

    It is "Moving object" for `MovingObjectSettings`, and "SAC" for `SAC`.
    """
    if not group.__name__.endswith("Settings"):
        return group.__name__
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", group.__name__.removesuffix("Settings"))
    return words.capitalize() or group.__name__


def summary_of(group: type[SettingsGroup]) -> str:
    """Return the first paragraph of a class's docstring, on one line."""
    docstring = group.__doc__ or ""
    if docstring.startswith(f"{group.__name__}("):  # `dataclass` fills a gap with the signature
        return ""
    return " ".join(docstring.split("\n\n")[0].split())


def help_of(algorithm: type[SettingsGroup], setting: Field[Any]) -> str:
    """Return a setting's help text, with its choices and what it needs to have an effect."""
    text = setting.metadata.get("help", "")
    hint = get_type_hints(algorithm)[setting.name]
    if get_origin(hint) is Literal:
        text += f" One of {', '.join(map(str, get_args(hint)))}."
    if conditions := [condition.text for condition in conditions_of(algorithm, setting)]:
        *first, last = conditions
        text += f" Only with {', '.join(first)} and {last}." if first else f" Only with {last}."
    return text


def _entry(
    algorithm: type[Settings], setting: Field[Any], *, with_default: bool
) -> tuple[str, str]:
    """Return a setting's flags and its help text, for one entry of `--help`.

    A count has two flags: the one per worker, and then the one for all workers together.
    """
    text = help_of(algorithm, setting)
    has_plain_default = setting.default not in (MISSING, None, ())
    if with_default and has_plain_default and setting.name not in ("alg", "workers"):
        text += f" [{setting.default}]"
    total = setting.metadata.get("total")
    return f"--{setting.name}, --{total}" if total else f"--{setting.name}", text


def _section(title: str, entries: Iterable[tuple[str, str]]) -> str:
    """Format a section of `--help`: a heading, then flags and texts in two columns; "" if empty."""
    indent = " " * 26
    lines = []
    for flags, text in entries:
        left = f"  {flags}  "
        if len(left) > len(indent):
            lines.append(left.rstrip())
            left = ""
        first = left.ljust(len(indent))
        wrapped = textwrap.wrap(text, _WIDTH, initial_indent=first, subsequent_indent=indent)
        lines += wrapped or [first.rstrip()]
    return "\n".join([f"{title}:", *lines]) if lines else ""
