"""How networks are computed. A stage chooses it for a block of code, so no algorithm has to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Arithmetic:
    kernels: str = "torch"  # or the C kernels' instructions: avx2 or avx512
    bfloat16: bool = False  # for the products from one hidden layer to the next

    @cached_property
    def path(self) -> str | None:
        """Its name in the C extension, or None if torch does the work."""
        return None if self.kernels == "torch" else self.kernels + "_bf16" * self.bfloat16

    @property
    def precision(self) -> str:
        return "bf16" if self.bfloat16 else "fp32"

    def in_float32(self) -> "Arithmetic":
        return replace(self, bfloat16=False)


PLAIN = Arithmetic()
_current = ContextVar("arithmetic", default=PLAIN)
current_arithmetic = _current.get


@contextmanager
def computing_with(arithmetic: Arithmetic) -> Iterator[None]:
    token = _current.set(arithmetic)
    try:
        yield
    finally:
        _current.reset(token)
