"""The process's current logger, and the functions that act on it."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ParamSpec, TypeVar

from mpirl.logger.formats import formats_for
from mpirl.logger.recorder import DEBUG, ERROR, INFO, WARN, Logger
from mpirl.logger.values import Value
from mpirl.mpi.world import as_world, launcher_rank

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_configured: Logger | None = None


def default_directory() -> str:
    """OPENAI_LOGDIR, or else a new name in the temporary folder. Nothing is created."""
    name = datetime.now().strftime("openai-%Y-%m-%d-%H-%M-%S-%f")
    return os.path.expanduser(
        os.environ.get("OPENAI_LOGDIR") or os.path.join(tempfile.gettempdir(), name)
    )


def _new_logger(
    directory: str | os.PathLike[str] | None = None,
    format_strs: Iterable[str] | None = None,
    comm: Any = None,
    suffix: str = "",
) -> Logger:
    world = None if comm is None else as_world(comm)
    rank = launcher_rank() if world is None else world.rank
    formats = formats_for(rank, format_strs)
    name_is_made_up = directory is None and not os.environ.get("OPENAI_LOGDIR")
    if directory is None:
        directory = default_directory()
        if world is not None:
            directory = world.broadcast_object(directory)
    logger = Logger(os.path.expanduser(directory), formats, world, rank, suffix)
    if name_is_made_up:
        logger.log("Logging to", logger.dir)
    return logger


_default_logger = functools.cache(_new_logger)


def get_current() -> Logger:
    """The configured logger, or else the default one, which is set up at its first use."""
    return _configured or _default_logger()


def configure(
    dir: str | os.PathLike[str] | None = None,
    format_strs: Iterable[str] | None = None,
    comm: Any = None,
    log_suffix: str = "",
) -> None:
    """Log to `dir` from now on. With a `comm`, call this on all of its ranks."""
    global _configured
    _configured = _new_logger(dir, format_strs, comm, log_suffix)


@contextmanager
def scoped_configure(
    dir: str | os.PathLike[str] | None = None,
    format_strs: Iterable[str] | None = None,
    comm: Any = None,
) -> Iterator[None]:
    """Like `configure`, until the block ends."""
    global _configured
    outer = _configured
    configure(dir, format_strs, comm)
    try:
        yield
    finally:
        _configured = outer


def reset() -> None:
    """Go back to the default logger."""
    global _configured
    _configured = None


def logkv(key: str, val: Any) -> None:
    """Set a value of the next row. The last call wins."""
    get_current().logkv(key, val)


def logkvs(d: Mapping[str, Any]) -> None:
    """Call `logkv` for each item."""
    for key, val in d.items():
        logkv(key, val)


def logkv_mean(key: str, val: Any, count: float = 1) -> None:
    """Add `val`, itself a mean of `count` samples, to the mean that the next row shows."""
    get_current().logkv_mean(key, val, count)


def dumpkvs() -> dict[str, Value]:
    """Write the row, clear it and return it. With a comm: collective, and `{}` off rank 0."""
    return get_current().dumpkvs()


record_tabular = logkv
dump_tabular = dumpkvs


def getkvs() -> dict[str, Value]:
    """This rank's values since the last dump."""
    return get_current().values


def get_dir() -> str:
    """The folder that the files go to."""
    return get_current().dir


def set_comm(comm: Any) -> None:
    """Average later rows over `comm`, or with None stop averaging."""
    get_current().world = None if comm is None else as_world(comm)


def set_level(level: int) -> None:
    """Drop text below `level`. Rows are written at any level."""
    get_current().level = level


def log(*args: object, level: int = INFO) -> None:
    """Write the arguments as one line, with spaces between them."""
    get_current().log(*args, level=level)


def debug(*args: object) -> None:
    log(*args, level=DEBUG)


def info(*args: object) -> None:
    log(*args, level=INFO)


def warn(*args: object) -> None:
    log(*args, level=WARN)


def error(*args: object) -> None:
    log(*args, level=ERROR)


@contextmanager
def profile_kv(name: str) -> Iterator[None]:
    """Add the block's seconds to the key `wait_<name>`."""
    key, start = f"wait_{name}", time.perf_counter()
    try:
        yield
    finally:
        logkv(key, float(getkvs().get(key, 0)) + time.perf_counter() - start)


def profile(
    name: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Decorate a function so that each call runs inside `profile_kv(name)`."""
    return profile_kv(name)
