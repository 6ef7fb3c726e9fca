"""Makes modules in the working directory importable, for flags such as `--env=module:factory`."""

import os
import sys


def allow_local_imports() -> None:
    """Put the working directory first on the import path, as `python -m` does."""
    sys.path.insert(0, os.getcwd())
