"""Implements ``@pytest.mark.mpi``: each rank runs a pytest of its own on the one marked test."""

import functools
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from mpirl.errors import TrainingError, UsageError
from mpirl.mpi.launcher import launcher_rank, launcher_size

# The only options that a rank's pytest needs from ours; others would write reports or fork workers.
_FORWARDED = {"inifilename": "-c", "importmode": "--import-mode", "confcutdir": "--confcutdir"}
_RANK = pytest.StashKey[bool]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "mpi(ranks=2, timeout=120): run on real MPI ranks; ranks may be a list"
    )


@pytest.fixture
def comm() -> Any:
    """Give a test mpi4py's COMM_WORLD."""
    from mpirl.mpi.world import get_world

    return get_world().comm


@pytest.fixture
def mpi_ranks() -> int:
    """Give a test the number of ranks on which it runs."""
    from mpirl.mpi.world import get_world

    return get_world().size


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make one test for each number of ranks, if the mark lists several."""
    mark = metafunc.definition.get_closest_marker("mpi")
    if mark is None:
        return
    ranks, _ = _mark_options(*mark.args, **mark.kwargs)
    if isinstance(ranks, list | tuple):
        if "mpi_ranks" not in metafunc.fixturenames:
            metafunc.fixturenames.append("mpi_ranks")
        metafunc.parametrize("mpi_ranks", ranks, ids=lambda count: f"{count}ranks")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Replace the body of each marked test by the launch of its ranks."""
    if _is_rank(config):
        return
    for item in items:
        if mark := item.get_closest_marker("mpi"):
            ranks, timeout = _mark_options(*mark.args, **mark.kwargs)
            if callspec := getattr(item, "callspec", None):
                ranks = callspec.params.get("mpi_ranks", ranks)
            # Only the ranks set up fixtures. Skip and xfail marks still act here, as usual.
            vars(item).update(
                setup=lambda: None, runtest=functools.partial(_launch_test, item, ranks, timeout)
            )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """End the whole job when a test fails on one of several ranks."""
    report = yield
    if report.failed and (_is_rank(item.config) or launcher_size() > 1):
        _end_job(item.config, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """End the whole job when collecting tests fails on one of several ranks."""
    report = yield
    if report.failed and (_is_rank(collector.config) or launcher_size() > 1):
        _end_job(collector.config, report)
    return report


class _RankPlugin:
    """The plugin of a launched rank's own pytest, which selects the test `name`.

    It gives all ranks `folder` as their `tmp_path`, and notes whether the test was skipped.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.skip_reason: str | None = None

    @pytest.fixture
    def tmp_path(self) -> Path:
        return self.folder

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[_RANK] = True

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid.partition("::")[2] == self.name]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self.skip_reason = report.longrepr[2].removeprefix("Skipped: ")


def _is_rank(config: pytest.Config) -> bool:
    """Return whether this pytest runs on a rank that a marked test has launched."""
    return _RANK in config.stash


def _mark_options(ranks: Any = 2, timeout: float = 120, **others: Any) -> tuple[Any, float]:
    """Return the ranks and the timeout that the arguments of an `mpi` mark ask for."""
    # Other plugins give their own arguments to a mark of this name, so those are let through.
    return ranks, timeout


def _launch_test(item: pytest.Item, ranks: int, timeout: float) -> None:
    """Run one marked test on new ranks, and fail or skip it here as they did."""
    from mpirl.mpi.run_on_ranks import LaunchError, launch, why_no_mpi

    if launcher_rank() != 0:
        pytest.skip("the first process runs this test, on ranks of its own")
    if reason := why_no_mpi():
        pytest.skip(reason)
    config = item.config
    arguments = [str(item.path), f"--rootdir={config.rootpath}", "--override-ini=addopts="]
    arguments += ["--capture=no", "--runxfail", "--no-header", "--no-summary", "-qqq"]
    arguments += ["-p", "no:cacheprovider", "-p", "no:faulthandler", "--tb=short"]
    for plugin in config.option.plugins:
        arguments += ["-p", plugin]
    for option, flag in _FORWARDED.items():
        if value := config.getoption(option, None):
            arguments += [flag, str(value)]
    factory: pytest.TempPathFactory = vars(config)["_tmp_path_factory"]
    name = item.nodeid.partition("::")[2]
    run = functools.partial(_run_on_rank, arguments, name, factory.mktemp("mpi"))
    try:
        skip_reasons = launch(run, ranks, timeout=timeout)
    except (LaunchError, TimeoutError, UsageError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if all(skip_reasons):
        pytest.skip(str(skip_reasons[0]))


def _run_on_rank(arguments: list[str], name: str, folder: Path) -> str | None:
    """Run one test on this rank, and return the reason if it was skipped."""
    rank = _RankPlugin(name, folder)
    status = pytest.main(arguments, plugins=[rank])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise TrainingError(f"found no test {name}: are its parameters the same in every process?")
    if status != pytest.ExitCode.OK:
        raise TrainingError(f"pytest ended with status {status}")
    return rank.skip_reason


def _end_job(config: pytest.Config, report: pytest.TestReport | pytest.CollectReport) -> None:
    """End the job at once: even a fixture's teardown could wait for ranks that wait for us."""
    from mpirl.mpi import faults

    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.suspend(in_=True)
    print()  # ends pytest's line of dots
    error = TrainingError(f"{report.nodeid} failed")
    error.add_note(report.longreprtext)
    faults.fail(error)
