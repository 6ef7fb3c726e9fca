"""Opens the logs of a launch: its files, and the trackers that `--track` names."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mpirl import logger
from mpirl.config.files import plain
from mpirl.engine.job import Job
from mpirl.logger.formats import formats_for, require_extra
from mpirl.settings.run import STEPPING
from mpirl.tracking.children import SERVICES, TrackedRun, tracking


def check_logs(track: tuple[str, ...]) -> None:
    """Refuse a log format or a tracker that is unknown or not installed, before a file is made."""
    logger.check_formats()
    for name in track:
        require_extra(name, f"--track={name}")


@contextmanager
def logging_run(
    job: Job, folder: Path, state: dict[str, Any] | None, is_finished: Callable[[], bool]
) -> Iterator[None]:
    """Log into the run folder during the block, from a checkpoint's `state` on. Collective.

    `is_finished` tells the trackers afterwards whether the run has spent its budget.
    """
    settings, world = job.settings, job.world
    track = settings.track if world.rank == 0 else ()
    services = [name for name in SERVICES if name in track]
    formats = formats_for(world.rank, None)
    formats += ["tensorboard"] * ("tensorboard" in track) + ["csv"] * bool(services)
    step_key = "total/steps" if STEPPING.holds(settings) else "total/updates"
    with logger.scoped_configure(folder, formats, world), ExitStack() as stack:
        logger.get_current().step_key = step_key
        if state is not None:
            logger.get_current().load_state_dict(state)
        if services:
            is_below = folder.is_relative_to(Path.cwd()) and folder != Path.cwd()
            name = str(folder.relative_to(Path.cwd())) if is_below else folder.name
            run = TrackedRun(str(folder), name, plain(settings), step_key)
            stack.enter_context(tracking(run, services, is_finished))
        yield
