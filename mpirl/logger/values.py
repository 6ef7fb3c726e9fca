"""The types that a log can hold, which are numbers and text, and the conversion to them."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

LogValue = int | float | str
LogRow = Mapping[str, LogValue]


def as_log_value(value: Any) -> LogValue:
    """Return a single number of any library as a Python number, and anything else as text."""
    if type(value) in (int, float):  # optimizers log several in each update
        return value
    if hasattr(value, "item"):
        with suppress(ValueError, RuntimeError):  # numpy's and torch's "not a single element"
            value = value.item()
    if isinstance(value, Integral):
        return int(value)
    if hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, RuntimeError):
            return float(value)
    return str(value)


def encode_text(text: str) -> bytes:
    """Return text as UTF-8. What cannot be encoded, as in a broken file name, is escaped."""
    return text.encode(errors="backslashreplace")
