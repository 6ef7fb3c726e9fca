"""The flag parser of the commands whose flags are fixed."""

import argparse
from typing import NoReturn

from mpirl.errors import UsageError


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, since a later flag could break them, and complains in one line."""

    def __init__(self, command: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(
            prog=f"mpirl {command}",
            usage=usage,
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")
