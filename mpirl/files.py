"""Writes files atomically, and guards against overwriting one that must be kept."""

import errno
import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeGuard

from mpirl.errors import UsageError, WriteError

# Decides whether the file that is already at a path may be replaced.
Replaceable = Callable[[Path], bool]
SIGNATURE = "mpirl"  # pictures and ONNX files name it as their maker, in their first bytes
_SIGNED_WITHIN_BYTES = 128
LOCK_FILE = "mpirl.lock"  # every run folder has one
STOP_FILE = "mpirl.stop"  # in a run folder, it asks the run to save and stop
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def always(path: Path) -> bool:
    """Permit overwriting any file: the rule for mpirl's own, and for an output the user named."""
    return True


def never(path: Path) -> bool:
    """Forbid overwriting any file: the rule where one may hold work that cannot be repeated."""
    return False


def if_made_by_mpirl(path: Path) -> bool:
    """Permit overwriting a file only if it carries mpirl's signature or lies in a run folder.

    This is the rule for a name that mpirl chose, which a file of the user's may have too.
    """
    if not path.is_file():
        return False
    if all(path.with_name(name).exists() for name in (LOCK_FILE, "params.json")):
        return True
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(_SIGNED_WITHIN_BYTES)


def is_full_disk(error: BaseException | None) -> TypeGuard[OSError]:
    """Tell whether an error comes from a full disk, a used-up quota or a limit on file sizes."""
    return isinstance(error, OSError) and error.errno in _NO_ROOM


@contextmanager
def reporting_full_disk(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn a lack of room while the block writes to `path` into a `WriteError` that names it."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        # torch answers a failed write with an assertion of its own, whose context is the fault.
        for fault in (error, error.__context__):
            if is_full_disk(fault):
                raise WriteError(fault.errno, fault.strerror, os.fspath(path)) from error
        raise


@contextmanager
def replacing(
    path: str | os.PathLike[str], may_replace: Replaceable = always
) -> Iterator[BinaryIO]:
    """Write a file atomically: yield a temporary one, which replaces `path` if the block succeeds.

    If by then a file is there that may not be replaced, both are kept, and a `UsageError` says
    which name the new one got.
    """
    path = Path(path).absolute()  # the block may run an environment that changes the directory
    # Not `tempfile`, whose files only their owner can read.
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with reporting_full_disk(path):
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            target = path if may_replace is always else _place_for(path, may_replace)
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    if target != path:
        raise UsageError(f"another file took the name {path} meanwhile, so this one is {target}")


@contextmanager
def writing(path: Path, may_replace: Replaceable = always) -> Iterator[BinaryIO]:
    """Open a command's output file for an atomic write, after making its folder.

    A fault of the file system becomes a `UsageError` of one line.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():  # which `replacing` would find out only when the work is done
            raise UsageError(f"cannot write to {path}: it is a folder")
        with replacing(path, may_replace) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror or error}") from error


def require_writable(path: Path, may_replace: Replaceable = always) -> None:
    """Check early that an output file can and may be written at `path`, without writing it."""
    if path.is_dir():
        raise UsageError(f"cannot write to {path}: it is a folder")
    if os.path.lexists(path) and not may_replace(path):
        raise UsageError(
            f"{path} exists, and is not overwritten: choose another name for the output"
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write to {path}: {folder} is not a folder that can be written")


def _place_for(path: Path, may_replace: Replaceable) -> Path:
    """Return `path` if it is free or may be replaced, and else the next free name beside it."""
    if _reserve(path) or may_replace(path):
        return path
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(filter(_reserve, others))


def _reserve(path: Path) -> bool:
    """Create an empty file unless the name is taken. Of several processes, only one succeeds."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
