"""Run a grid or a search of settings, each with several seeds, and compare the results."""

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from mpirl.commands.compare import add_score_flags
from mpirl.commands.parser import Parser, number, user_path
from mpirl.commands.submit import add_slurm_flags, check_slurm_flags
from mpirl.commands.train import parse_flags
from mpirl.errors import STOPPED_EARLY, UsageError
from mpirl.mpi.launcher import launcher_size

_USAGE = "mpirl sweep [FILE.toml] --log_path=FOLDER [options] [training flags]"
_DESCRIPTION = f"""\
{__doc__}

  mpirl sweep --log_path=runs/s --alg=sac --grid hidden=64,256 --grid lr=1e-3,3e-4 --seeds=5
  mpirl sweep --log_path=runs/t --alg=sac --search lr=1e-4:1e-2:log --trials=30
  mpirl sweep sweep.toml --log_path=runs/u --slurm --time=4:00:00 -np 8

A file holds the same names, with the tables [grid] or [search]. Each point is a run in a folder of
its own. `--log_path=FOLDER --resume` runs what is unfinished; it may take longer lists or budgets.
The exit status is 1 if a point failed, and 75 if one was stopped."""
_OF_THE_PLAN = ("log_path", "seeds", "trials", "np", "key", "threshold")


def main(arguments: list[str]) -> int:
    # Only in first place, or the value of a training flag could be taken for it.
    file = user_path(arguments[0]) if arguments and not arguments[0].startswith("-") else None
    asked, flags = _parser().parse_known_args(arguments[1:] if file else arguments)
    _check_flags(asked)
    sys.path.insert(0, os.getcwd())  # for module:name, as `python -m` does
    folder, options = _read_options(file, asked, flags)
    from mpirl.sweeps.sweep import Sweep  # imports torch, which help need not

    sweep = Sweep(folder, options)
    if asked.status:
        return 0 if sweep.compare() else 1
    if sweep.plan.search and asked.slurm:
        raise UsageError("a search cannot be a job array: run it without --slurm, inside a job")
    unfinished = [point for point in sweep.points() if not point.is_finished()]
    if asked.slurm and unfinished:
        from mpirl.commands.sweep_array import submit_array

        submit_array(sweep, unfinished, asked)
        return 0
    if asked.dry_run:
        searching = f"a search of {sweep.plan.trials} trials" * bool(sweep.plan.search)
        print(*(point.name for point in unfinished), sep="\n", end="\n" * bool(unfinished))
        print(searching or f"{len(unfinished)} points to run")
        return 0
    failures = sweep.run_here(asked.jobs)
    if sweep.compare():
        return 0
    failed = f"{failures} failed; " * bool(failures)
    print(f"{failed}continue with mpirl sweep --log_path={shlex.quote(str(folder))} --resume")
    return 1 if failures else STOPPED_EARLY


def _parser() -> Parser:
    parser = Parser("sweep", _DESCRIPTION, _USAGE)
    add = parser.add_argument
    add("--log_path", "--log-path", metavar="FOLDER", help="the sweep's folder")
    axis: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=VALUES"}
    add("--grid", **axis, help="a setting and its values, as in hidden=64,256; may be repeated")
    add("--search", **axis, help="the same for Optuna, or NAME=LOW:HIGH or NAME=LOW:HIGH:log")
    add("--trials", metavar="N", help="settings that a search tries; by default 20")
    add("--seeds", metavar="N|A,B,...", help="the seeds 0 to N-1, or a list; by default seed 0")
    add("-np", metavar="N", help="ranks of each point; by default 1")
    add(
        "--jobs",
        type=number(int, 1, 4096),
        metavar="N",
        help="points at a time; by default as many as fill the cores, or as Slurm allows",
    )
    add_score_flags(parser)
    add("--resume", action="store_true", help="continue the sweep in the folder, or start it")
    add("--status", action="store_true", help="run nothing: list what is unfinished, and compare")
    add("--slurm", action="store_true", help="submit a job array; it needs --time")
    add_slurm_flags(parser, time_is_required=False)
    add("--dry_run", "--dry-run", action="store_true", help="print the points or the job's script")
    return parser


def _check_flags(asked: argparse.Namespace) -> None:
    if launcher_size() > 1:
        raise UsageError("a sweep starts its own ranks: run it without a launcher, and give it -np")
    if asked.slurm != bool(asked.time) or (
        not asked.slurm and any([asked.partition, asked.account, asked.mem, asked.sbatch])
    ):
        raise UsageError("--slurm needs --time, and Slurm's flags need --slurm")
    if asked.slurm:
        check_slurm_flags(asked)


def _read_options(
    file: Path | None, asked: argparse.Namespace, flags: list[str]
) -> tuple[Path, dict[str, Any]]:
    """Flags override the file, or without one the plan that the folder holds."""
    from mpirl.sweeps.plan import PLAN, axes_from_flags, merged, read_stored
    from mpirl.training.config_files import PARAMS, read_config

    typed = parse_flags(flags)
    typed |= {name: value for name in _OF_THE_PLAN if (value := getattr(asked, name)) is not None}
    typed |= {kind: axes_from_flags(getattr(asked, kind), kind) for kind in ("grid", "search")}
    options = merged(read_config(file) if file else {}, typed)
    if not options.get("log_path"):
        raise UsageError("a sweep needs --log_path, a folder for its runs")
    folder = Path(os.path.abspath(user_path(str(options["log_path"]))))
    if os.path.exists(folder / PARAMS):
        raise UsageError(f"{folder} holds a single run: choose another --log_path")
    if os.path.exists(folder / PLAN):
        if not (asked.resume or asked.status):
            raise UsageError(f"{folder} already holds a sweep: add --resume, or choose another")
        return folder, options if file else merged(read_stored(folder), typed)
    if asked.status or not any(value for name, value in options.items() if name != "log_path"):
        raise UsageError(f"{folder} holds no sweep yet: start one with --grid, --search or --seeds")
    return folder, options
