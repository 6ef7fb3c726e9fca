"""Writing a file so that a crash leaves either the old one or the new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mpirl.errors import UsageError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` if the block ends without an exception."""
    # Not `tempfile`, whose files only their owner can read.
    temporary = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """`replacing`, for a file that the user named: its folder is made, and a fault is one line."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():  # which `replacing` would find out only when the work is done
            raise UsageError(f"cannot write to {path}: it is a folder")
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror or error}") from error
