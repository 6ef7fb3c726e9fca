"""Keeps MPICH from leaving its shared memory behind when a job is aborted or killed."""

import os
import re
from contextlib import suppress
from pathlib import Path

_MPICH_SEGMENT = re.compile(rb" (/dev/shm/mpich_\w+)$", re.MULTILINE)


def unlink_mpich_segments() -> None:
    """Remove the names of the MPICH segments that this process has mapped.

    MPICH itself does so only when a job ends well. The memory stays in use until the last rank
    exits, and the system then frees it. Ranks find a segment by its name while they start MPI, so
    call this only once all of them have.
    """
    with suppress(OSError):  # there may be no /proc
        for path in set(_MPICH_SEGMENT.findall(Path("/proc/self/maps").read_bytes())):
            with suppress(OSError):  # another rank was quicker
                os.unlink(path)
