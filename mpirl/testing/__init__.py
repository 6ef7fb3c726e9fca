"""Tests on real MPI ranks: the ``with_mpi`` decorator, and a pytest plugin that loads by itself.

    @pytest.mark.mpi(ranks=[2, 3], timeout=30)
    def test_sum(comm, mpi_ranks):
        assert comm.allreduce(1) == mpi_ranks

A marked test starts a job of its own (by default 2 ranks, 120 s), in which every rank runs the test
and its fixtures. ``tmp_path`` is one folder for all ranks. A failure on any rank ends that job and
fails the test.

``mpirun -np 2 python -m pytest`` works too. Marked tests still get their own ranks, started by the
first process and skipped by the others. Unmarked tests run on every process, in the launcher's
world, and the first failure ends the session, since other ranks may be waiting in a collective.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec

__all__ = ["with_mpi"]

pytest_plugins = ["mpirl.testing.plugin"]  # apart, so that with_mpi works without pytest

P = ParamSpec("P")


def with_mpi(
    nproc: int = 2, timeout: float = 30, skip_if_no_mpi: bool = True
) -> Callable[[Callable[P, object]], Callable[P, None]]:
    """Make a test run its body on ``nproc`` new ranks. Its arguments must pickle."""

    def decorate(test: Callable[P, object]) -> Callable[P, None]:
        @functools.wraps(test)
        def on_ranks(*args: P.args, **kwargs: P.kwargs) -> None:
            from unittest import SkipTest

            from mpirl.mpi.run_on_ranks import launch, why_no_mpi

            if skip_if_no_mpi and (reason := why_no_mpi()):
                raise SkipTest(reason)
            launch(functools.partial(test, *args, **kwargs), nproc, timeout=timeout)

        return on_ranks

    return decorate
