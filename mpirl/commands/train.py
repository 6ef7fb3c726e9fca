"""`mpirl train`, which is also `python -m mpirl.run`: train a policy with the given flags."""

import time
from typing import Any

from mpirl.commands.local_imports import allow_local_imports
from mpirl.errors import STOPPED_EARLY, UsageError


def main(arguments: list[str]) -> int:
    """Run `mpirl train` with these command-line arguments, and return the exit status."""
    began = time.monotonic()
    flags = parse_flags(arguments)
    allow_local_imports()
    if flags.pop("help", False):
        from mpirl.commands.settings_help import describe_settings

        print(describe_settings(flags.get("alg")))
        return 0
    from mpirl.training.session import train_from_options  # imports torch, which help need not

    return 0 if train_from_options(flags, None, began).finished else STOPPED_EARLY


def parse_flags(arguments: list[str]) -> dict[str, Any]:
    """Parse `--name=value`, `--name value`, and `--name` for true. Of repeats, the last counts.

    Names are checked later: they depend on the algorithm, which a config file may choose.
    """
    flags: dict[str, Any] = {}
    awaiting_value = None
    for argument in ("--help" if word == "-h" else word for word in arguments):
        if argument.startswith("--"):
            spelled, equals, value = argument[2:].partition("=")
            name = spelled.replace("-", "_")
            flags[name] = value if equals else True
            awaiting_value = None if equals else name
        elif awaiting_value is not None:
            flags[awaiting_value] = argument
            awaiting_value = None
        else:
            raise UsageError(f"unexpected argument {argument}; write settings as --name=value")
    return flags
