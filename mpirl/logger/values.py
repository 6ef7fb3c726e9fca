"""What a log can hold: plain numbers and text."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

Value = int | float | str
Row = Mapping[str, Value]


def plain(value: Any) -> Value:
    """Turn a number of any library into Python's own, and anything else into text."""
    if hasattr(value, "item"):
        with suppress(ValueError, RuntimeError):  # numpy's and torch's "not a single element"
            value = value.item()
    if isinstance(value, Integral):
        return int(value)
    if hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, RuntimeError):
            return float(value)
    return str(value)


def encode(text: str) -> bytes:
    """Encode as UTF-8, even a file name that the system could not decode."""
    return text.encode(errors="backslashreplace")
