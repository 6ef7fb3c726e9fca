"""Faster updates on CPUs: optional C kernels for MLPs and Adam, and graph capture."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

BUILT = find_spec(f"{__name__}._native") is not None
if TYPE_CHECKING:
    from mpirl.accel import _native as native
else:
    native = import_module(f"{__name__}._native") if BUILT else None


def usable_isas() -> tuple[str, ...]:
    """Return the instruction sets that both the C kernels and this CPU have, fastest last."""
    return native.paths() if BUILT else ()
