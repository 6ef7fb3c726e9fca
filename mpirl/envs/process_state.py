"""Isolates a user's environment from mpirl in the global state of their common process.

That is the global random generators of numpy, Python and torch, the generators of spaces (which
instances often share as class attributes), the working directory and torch's default dtype.
"""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_users_dtype = torch.float32  # torch's default dtype while a user's code runs


class ProcessState:
    """A private set of global random generators and a working directory, for one environment.

    They stay installed until another instance needs its own or `restore_callers_state` is called,
    so that a rank with a single worker does not pay for a swap at each step.
    """

    def __init__(self, numpy_generator: np.random.BitGenerator) -> None:
        """Capture the current global generators and directory, but with `numpy_generator`."""
        self._numpy_generator = numpy_generator
        self._spaces: Sequence[Any] = ()
        self._space_generator: np.random.Generator | None = None
        self._save()

    def seed(self, seed: int, spaces: Sequence[Any] = ()) -> None:
        """Seed the global generators of numpy, Python and torch, and those of `spaces`.

        Call it inside a `with` block of this state.
        """
        np.random.seed(seed)  # noqa: NPY002
        # Equal seeds would give equal numbers, since all three are Mersenne Twisters.
        python_seed, torch_seed, space_seed = np.random.randint(2**31, size=3).tolist()  # noqa: NPY002
        random.seed(python_seed)
        torch.default_generator.manual_seed(torch_seed)
        self._spaces = spaces
        self._space_generator = np.random.default_rng(space_seed)
        self._install_spaces()

    def __enter__(self) -> None:
        global _installed, _callers
        if _installed is not self:
            if _installed is None:
                _callers = ProcessState(get_bit_generator())
            else:
                _installed._save()
            self._install()
            _installed = self
        # This also drops numpy's spare normal variate, so draws do not depend on who stepped last.
        set_bit_generator(self._numpy_generator)
        # mpirl's networks act between two steps, so the dtype cannot stay installed.
        self._callers_dtype = torch.get_default_dtype()
        if self._callers_dtype != _users_dtype:
            torch.set_default_dtype(_users_dtype)

    def __exit__(self, *_: object) -> None:
        global _users_dtype
        _users_dtype = torch.get_default_dtype()
        if self._callers_dtype != _users_dtype:
            torch.set_default_dtype(self._callers_dtype)

    def _save(self) -> None:
        self._python_state = random.getstate()
        self._torch_state = torch.default_generator.get_state()
        self._directory = os.getcwd()

    def _install(self) -> None:
        set_bit_generator(self._numpy_generator)
        random.setstate(self._python_state)
        torch.default_generator.set_state(self._torch_state)
        if os.getcwd() != self._directory:
            os.chdir(self._directory)
        self._install_spaces()

    def _install_spaces(self) -> None:
        for space in self._spaces:
            space._np_random = self._space_generator


_installed: ProcessState | None = None
_callers: ProcessState | None = None  # what `_installed` displaced


def restore_callers_state() -> None:
    """Restore the caller's global random generators and directory after environment steps."""
    global _installed
    if _installed is not None and _callers is not None:
        _installed._save()
        _callers._install()
        _installed = None


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make `dtype` torch's default within the block."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def float32_for_mpirl() -> Iterator[None]:
    """Run mpirl's code in float32, while environments keep the default dtype of the caller."""
    global _users_dtype
    if torch.get_default_dtype() != torch.float32:
        _users_dtype = torch.get_default_dtype()
    with default_dtype(torch.float32):
        yield


def users_dtype() -> torch.dtype:
    """Return the default torch dtype under which the user's environment code is to run."""
    return _users_dtype
