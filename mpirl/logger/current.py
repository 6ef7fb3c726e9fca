"""The functions of baselines' logger, all of which act on the process's current `Logger`."""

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
from mpirl.logger.values import LogValue
from mpirl.mpi.launcher import launcher_rank
from mpirl.mpi.world import as_world

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_configured: Logger | None = None


def default_directory() -> str:
    """Return the default log folder: $OPENAI_LOGDIR, or else a new path in the temporary folder.

    Nothing is created.
    """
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
    """Make a logger. Its folder and formats come from environment variables unless given."""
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
    """Return the configured logger, or else the default one, which is made at its first use."""
    return _configured or _default_logger()


def configure(
    dir: str | os.PathLike[str] | None = None,
    format_strs: Iterable[str] | None = None,
    comm: Any = None,
    log_suffix: str = "",
) -> None:
    """Send all further logging to the folder `dir`, in the formats that `format_strs` names.

    With a `comm`, rows are averaged over its ranks, and all of them must call this. `log_suffix` is
    added to the names of the files.
    """
    global _configured
    _configured = _new_logger(dir, format_strs, comm, log_suffix)


@contextmanager
def scoped_configure(
    dir: str | os.PathLike[str] | None = None,
    format_strs: Iterable[str] | None = None,
    comm: Any = None,
) -> Iterator[None]:
    """Log to another folder within the block, as `configure` does, then restore the old logger."""
    global _configured
    outer = _configured
    configure(dir, format_strs, comm)
    try:
        yield
    finally:
        _configured = outer


def reset() -> None:
    """Discard the configured logger, so that the default one is used again."""
    global _configured
    _configured = None


def logkv(key: str, val: Any) -> None:
    """Set the value of `key` in the next row of the log. The last call before the dump wins."""
    get_current().logkv(key, val)


def logkvs(d: Mapping[str, Any]) -> None:
    """Set several values of the next row of the log, as `logkv` sets one."""
    for key, val in d.items():
        logkv(key, val)


def logkv_mean(key: str, val: Any, count: float = 1) -> None:
    """Add a sample to the mean that the next row of the log shows under `key`.

    If `val` is itself a mean, `count` says of how many samples.
    """
    get_current().logkv_mean(key, val, count)


def dumpkvs() -> dict[str, LogValue]:
    """Write the values logged since the last dump as one row, clear them and return the row.

    If the logger has a communicator, this is collective: rank 0 gets the mean over the ranks, and
    the others get `{}`.
    """
    return get_current().dumpkvs()


record_tabular = logkv
dump_tabular = dumpkvs


def getkvs() -> dict[str, LogValue]:
    """Return the values that this rank has logged for the next row of the log."""
    return get_current().values


def get_dir() -> str:
    """Return the folder that the log files are written to."""
    return get_current().dir


def set_comm(comm: Any) -> None:
    """Average all further log rows over the ranks of `comm`, or with None stop averaging."""
    get_current().world = None if comm is None else as_world(comm)


def set_level(level: int) -> None:
    """Set the log level, below which messages are dropped. Rows of values are always written."""
    get_current().level = level


def log(*args: object, level: int = INFO) -> None:
    """Write a message to the text logs: the arguments on one line, separated by spaces."""
    get_current().log(*args, level=level)


def debug(*args: object) -> None:
    """Log a message at the level DEBUG, which is dropped by default."""
    log(*args, level=DEBUG)


def info(*args: object) -> None:
    """Log a message at the level INFO."""
    log(*args, level=INFO)


def warn(*args: object) -> None:
    """Log a message at the level WARN."""
    log(*args, level=WARN)


def error(*args: object) -> None:
    """Log a message at the level ERROR."""
    log(*args, level=ERROR)


@contextmanager
def profile_kv(name: str) -> Iterator[None]:
    """Time the block, and add its seconds to the key `wait_<name>` of the next log row."""
    key = f"wait_{name}"
    start = time.perf_counter()
    try:
        yield
    finally:
        logkv(key, float(getkvs().get(key, 0)) + time.perf_counter() - start)


def profile(
    name: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Return a decorator that times each call, and logs the seconds under `wait_<name>`."""
    return profile_kv(name)
