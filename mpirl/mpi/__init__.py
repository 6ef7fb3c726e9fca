"""Everything that touches MPI. Importing it starts nothing and loads neither numpy nor torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpirl.mpi.primitives import check_synced, mpi_moments, mpi_weighted_mean, sync_from_root

__all__ = ["check_synced", "mpi_moments", "mpi_weighted_mean", "sync_from_root"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        from mpirl.mpi import primitives

        return getattr(primitives, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
