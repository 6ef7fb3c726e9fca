"""These are the errors that mpirl reports in one line, without a traceback."""

STOPPED_EARLY = 75  # the exit status EX_TEMPFAIL: try again later


class UsageError(ValueError):
    """The user gave a bad flag, file or environment. A command then exits with status 2."""


class TrainingError(RuntimeError):
    """A run met a fault that its message explains in full, such as a NaN reward."""


class WriteError(OSError, TrainingError):
    """A file could not be written, because the disk or a quota is full."""

    def __str__(self) -> str:
        return f"cannot write to {self.filename}: {self.strerror}"


def one_line(error: BaseException) -> str:
    """Return an exception's type and message on one line, for quoting in another message."""
    return " ".join(f"{type(error).__name__}: {error}".split())
