"""Flags such as `--env=module:factory` may name a module in the working directory."""

import os
import sys


def allow_local_imports() -> None:
    """Put the working directory first on the import path, as `python -m` does."""
    sys.path.insert(0, os.getcwd())
