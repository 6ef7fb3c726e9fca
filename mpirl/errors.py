"""The faults that mpirl reports in one line, without a traceback."""

STOPPED_EARLY = 75  # the exit status EX_TEMPFAIL: try again later


class UsageError(ValueError):
    """Bad input, such as a flag, a file or an environment. The command exits with status 2."""


class TrainingError(RuntimeError):
    """A fault during a run whose message says all there is to know, such as a NaN reward."""


class WriteError(OSError, TrainingError):
    """A file could not be written, because the disk or a quota is full."""

    def __str__(self) -> str:
        return f"cannot write to {self.filename}: {self.strerror}"


def one_line(error: BaseException) -> str:
    """Somebody else's exception, as the tail of a message."""
    return " ".join(f"{type(error).__name__}: {error}".split())
