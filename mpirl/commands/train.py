"""Train a policy. The same as `python -m mpirl.run`."""

import os
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from mpirl.errors import STOPPED_EARLY, UsageError

_USAGE = """\
usage: [mpirun -np N] python -m mpirl.run [--alg=NAME] [--env=ID] [--SETTING=VALUE ...]

With no flags, her learns FetchReach-v4. Algorithms:
{algorithms}.
Flags override a --config file, which overrides the environment's preset and the defaults.
Where two flags are listed, the first counts per worker, and the second and the default
count for the whole job. 1e6 is a valid count.
"""


def main(arguments: list[str]) -> int:
    began = time.monotonic()
    flags = parse_flags(arguments)
    sys.path.insert(0, os.getcwd())  # for module:name, as `python -m` does
    if flags.pop("help", False):
        print(describe_settings(flags.get("alg")))
        return 0
    from mpirl.training.session import train_from_options  # imports torch, which help need not

    return 0 if train_from_options(flags, None, began).finished else STOPPED_EARLY


def parse_flags(arguments: list[str]) -> dict[str, Any]:
    """`--name=value`, `--name value`, and `--name` for true. Of a repeated flag, the last counts.

    Which names exist is known only once the algorithm is, and a file may choose that.
    """
    flags: dict[str, Any] = {}
    awaiting_value = None
    for argument in ("--help" if word == "-h" else word for word in arguments):
        if argument.startswith("--"):
            spelled, equals, value = argument[2:].partition("=")
            name = spelled.replace("-", "_")
            flags[name], awaiting_value = (value, None) if equals else (True, name)
        elif awaiting_value is not None:
            flags[awaiting_value], awaiting_value = argument, None
        else:
            raise UsageError(f"unexpected argument {argument}; write settings as --name=value")
    return flags


def describe_settings(alg: Any) -> str:
    from mpirl.algorithms import ALGORITHMS, find_algorithm
    from mpirl.settings.replay import OffPolicySettings

    usage = _USAGE.format(algorithms=", ".join(ALGORITHMS))
    if isinstance(alg, str):
        _, algorithm = find_algorithm(alg)
        title = f"Settings of {alg}. {algorithm.__doc__}"
    else:
        algorithm = OffPolicySettings
        title = (
            "Settings of sac, td3 and the like. --alg=NAME --help gives any one's, with defaults."
        )
    entries = (
        textwrap.fill(f"{flag:<27} {text}", 100, initial_indent="  ", subsequent_indent=" " * 30)
        for flag, text in _entries(algorithm, with_defaults=isinstance(alg, str))
    )
    return "\n".join([usage, title, *entries])


def help_of(algorithm: Any, setting: Field[Any]) -> str:
    """A setting's help text, with its choices and the conditions under which it has an effect."""
    from mpirl.settings.conditions import conditions_of

    hint, text = get_type_hints(algorithm)[setting.name], setting.metadata.get("help", "")
    if get_origin(hint) is Literal:
        text += f" One of {', '.join(get_args(hint))}."
    if conditions := [condition.text for condition in conditions_of(algorithm, setting)]:
        *first, last = conditions
        text += f" Only with {', '.join(first)} and {last}." if first else f" Only with {last}."
    return text


def _entries(algorithm: Any, *, with_defaults: bool) -> Iterator[tuple[str, str]]:
    from mpirl.config.spellings import spellings_of

    for setting in fields(algorithm):
        text = help_of(algorithm, setting)
        plain_default = setting.default not in (MISSING, None, ())
        if with_defaults and plain_default and setting.name not in ("alg", "workers"):
            text += f" [{setting.default}]"
        yield f"--{setting.name}", text
        if total := setting.metadata.get("total"):
            yield f"  --{total}", ""
    for spelling in spellings_of(algorithm).values():
        if spelling.help:
            yield f"--{spelling.name}", spelling.help
