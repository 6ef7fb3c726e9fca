"""Decides which log formats a rank writes, from an argument or from environment variables."""

import os
from collections.abc import Iterable
from importlib.util import find_spec

from mpirl.errors import UsageError
from mpirl.logger.events import TensorBoardWriter
from mpirl.logger.writers import CsvWriter, FileWriter, JsonWriter, LogWriter

FILE_WRITERS: dict[str, type[FileWriter]] = {
    "log": LogWriter,
    "csv": CsvWriter,
    "json": JsonWriter,
    "tensorboard": TensorBoardWriter,
}
_FORMATS = ("stdout", *FILE_WRITERS)
# A command that names the packages works however mpirl itself was installed.
_PACKAGES_OF_EXTRA = {
    "minari": "'minari[hdf5]'",
    "mlflow": "mlflow-skinny alembic sqlalchemy",
    "onnx": "onnx onnxruntime onnxscript",
    "video": "av pygame-ce",
}


def require_extra(package: str, purpose: str, extra: str = "") -> None:
    """Raise a `UsageError` that says how to install the optional `package`, if it is missing.

    `purpose` names what needs it, and `extra` is the extra of mpirl that brings it, if that has
    another name than the package.
    """
    if find_spec(package) is None:
        extra = extra or package
        packages = _PACKAGES_OF_EXTRA.get(extra, extra)
        raise UsageError(f"{purpose} needs the extra mpirl[{extra}]: pip install {packages}")


def _checked(formats: str | Iterable[str], source: str) -> list[str]:
    """Validate a list of log formats, and return each name once. An error names their `source`."""
    listed = formats.split(",") if isinstance(formats, str) else formats
    stripped = [name.strip() for name in listed]
    names = list(dict.fromkeys(name for name in stripped if name))
    for name in names:
        if name not in _FORMATS:
            known = ", ".join(_FORMATS)
            raise UsageError(f"unknown log format {name!r} in {source}; the formats are {known}")
    if "tensorboard" in names:
        require_extra("tensorboard", f"the tensorboard format in {source}")
    return names


def _from_variable(name: str, default: str) -> list[str]:
    return _checked(os.environ.get(name, default), name)


def formats_for(rank: int, format_strs: str | Iterable[str] | None) -> list[str]:
    """Return the log formats that a rank writes: `format_strs`, or else by environment variable.

    $OPENAI_LOG_FORMAT is for rank 0, and $OPENAI_LOG_FORMAT_MPI for the other ranks.
    """
    if format_strs is not None:
        return _checked(format_strs, "format_strs")
    # Every rank reads both, so that a bad one fails them all and leaves none waiting.
    root = _from_variable("OPENAI_LOG_FORMAT", "stdout,log,csv")
    others = _from_variable("OPENAI_LOG_FORMAT_MPI", "log")
    return root if rank == 0 else others


def check_formats() -> None:
    """Refuse a bad $OPENAI_LOG_FORMAT or $OPENAI_LOG_FORMAT_MPI now, before any file is made."""
    formats_for(0, None)
