"""The argument parser and the value types for every command whose flags are a fixed set."""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from mpirl.errors import UsageError

N = TypeVar("N", int, float)


class Parser(argparse.ArgumentParser):
    """An argparse parser whose errors are one-line `UsageError`s.

    It accepts no abbreviated flags, since a flag that is added later could make them ambiguous.
    """

    def __init__(self, command: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(
            prog=f"mpirl {command}",
            usage=usage,
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        """Raise argparse's complaint, in place of printing the usage and exiting."""
        raise UsageError(f"{message}; see {self.prog} --help")


def number(kind: type[N], least: float = -math.inf, most: float = math.inf) -> Callable[[str], N]:
    """Return an argparse type for a finite number within bounds. 1e3 is a valid whole number."""

    def parse(text: str) -> N:
        with suppress(ValueError):
            if math.isfinite(value := float(text)) and least <= value == kind(value) <= most:
                return kind(value)
        bounds = f" from {least:,.10g} to {most:,.10g}" if math.isfinite(most) else ""
        expected = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text} is no {expected}{bounds}")

    return parse


def names(text: str) -> list[str]:
    """Parse a flag's value as names that are separated by commas."""
    return [name.strip() for name in text.split(",") if name.strip()]


def user_path(text: str) -> Path:
    """Parse a flag's value as an absolute path, since a simulator may change directory."""
    # The shell leaves the ~ of --flag=~/name alone.
    return Path(os.path.expanduser(text)).absolute()
