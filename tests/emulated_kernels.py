"""The kernels of another kind of CPU, which run in that CPU's Python under an emulator.

tests/platforms/arm.sh builds them and sets the two variables. This file is both ends of the pipe,
and the emulated end has only the standard library.
"""

import os
import pickle
import subprocess
import sys
from functools import cache, partial

PYTHON = os.environ.get("MPIRL_TEST_ARM_PYTHON")


def plain(value):
    """Without the classes of mpirl, torch and numpy, which the other end cannot import."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return next((kind(value) for kind in (int, float) if isinstance(value, kind)), value)


class EmulatedKernels:
    """Stands for `mpirl.accel.native`. Arrays go as bytes, and what changes is copied back."""

    def __init__(self):
        from mpirl.accel import native
        from mpirl.accel.recording import unrecorded

        command = [*PYTHON.split(), "-I", "-S", __file__, os.environ["MPIRL_TEST_ARM_KERNELS"]]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

        for name in dir(native):
            if not name.startswith("_"):  # unrecorded, or capture takes the pipe for a side effect
                setattr(self, name, unrecorded()(partial(self._call, name)))

    def _call(self, name, *arguments):
        arrays = {i: each for i, each in enumerate(arguments) if getattr(each, "ndim", 0)}
        assert all(each.dtype == "float32" and each.flags.c_contiguous for each in arrays.values())
        sent = [bytearray(each) if i in arrays else plain(each) for i, each in enumerate(arguments)]
        pickle.dump((name, sent), self._child.stdin)
        self._child.stdin.flush()
        result, changed = pickle.load(self._child.stdout)
        for i, array in arrays.items():
            if changed[i] != sent[i]:
                memoryview(array).cast("B")[:] = changed[i]
        return result


start = cache(EmulatedKernels)


def serve(folder):
    sys.path.insert(0, folder)
    import _native

    while sys.stdin.buffer.peek():
        name, sent = pickle.load(sys.stdin.buffer)
        views = [memoryview(a).cast("f") if isinstance(a, bytearray) else a for a in sent]
        pickle.dump((getattr(_native, name)(*views), sent), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
