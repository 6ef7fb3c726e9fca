"""The compute backend: whether torch or the C kernels run the networks, and in which precision.

A stage sets it for a block of code, so that no algorithm has to pass it around.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class ComputeBackend:
    """The choice of what computes the networks, torch or the C kernels, and of the precision."""

    kernels: str = "torch"  # or the instruction set of the C kernels: avx2, avx512 or neon
    bfloat16: bool = False  # for the products from one hidden layer to the next
    capture: bool = True  # whether functions may be replayed from a captured graph

    @cached_property
    def isa(self) -> str | None:
        """The name of the instruction set in the C extension, or None if torch does the work."""
        if self.kernels == "torch":
            return None
        return f"{self.kernels}_bf16" if self.bfloat16 else self.kernels

    @property
    def precision(self) -> str:
        """The floating-point format of updates, as `--precision` spells it: bf16 or fp32."""
        return "bf16" if self.bfloat16 else "fp32"

    def in_float32(self) -> "ComputeBackend":
        """Return this compute backend with bfloat16 turned off, as it is used for acting."""
        return replace(self, bfloat16=False)


TORCH = ComputeBackend()
_current = ContextVar("compute backend", default=TORCH)
current_backend = _current.get


@contextmanager
def computing_with(backend: ComputeBackend) -> Iterator[None]:
    """Run the networks with this compute backend (kernels and precision) within the block."""
    token = _current.set(backend)
    try:
        yield
    finally:
        _current.reset(token)
