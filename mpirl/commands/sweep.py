"""Run a grid or a search of settings, each with several seeds, and compare the results."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from mpirl.commands.compare import add_score_flags
from mpirl.commands.local_imports import allow_local_imports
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

A point is one choice of settings with one seed, and is an ordinary run in a folder of its own.
Flags that are not listed here go to every point; `mpirl train --help` lists them. FILE.toml holds
the same names as the flags, with the varied settings under [grid] or [search].

`--log_path=FOLDER --resume` runs the unfinished points, and may add values, seeds or steps.
The exit status is 1 if a point failed, and 75 if a signal stopped the sweep."""
# The command's own flags that a TOML file may hold too.
_PLAN_FLAGS = ("log_path", "seeds", "trials", "np", "key", "threshold", "direction")


def main(arguments: list[str]) -> int:
    """Run `mpirl sweep` with these command-line arguments, and return the exit status."""
    # The file must come first, or the value of a training flag could be taken for it.
    file = user_path(arguments[0]) if arguments and not arguments[0].startswith("-") else None
    args, flags = _parser().parse_known_args(arguments[1:] if file else arguments)
    _check_flags(args)
    allow_local_imports()
    folder, options = _read_options(file, args, flags)
    from mpirl.sweeps.sweep import Sweep  # imports torch, which help need not

    sweep = Sweep(folder, options)
    if args.status:
        return 0 if sweep.compare() else 1
    if sweep.plan.search and args.slurm:
        raise UsageError("a search cannot be a job array: run it without --slurm, inside a job")
    unfinished = [point for point in sweep.points() if not point.is_finished()]
    if args.slurm and unfinished:
        from mpirl.commands.sweep_array import submit_array

        submit_array(sweep, unfinished, args)
        return 0
    if args.dry_run:
        for point in unfinished:
            print(point.name)
        if sweep.plan.search:
            print(f"a search of {sweep.plan.trials} trials")
        else:
            print(f"{len(unfinished)} points to run")
        return 0
    failures = sweep.run_here(args.jobs)
    if sweep.compare():
        return 0
    failed = f"{failures} failed; " if failures else ""
    print(f"{failed}continue with mpirl sweep --log_path={shlex.quote(str(folder))} --resume")
    return 1 if failures else STOPPED_EARLY


def _parser() -> Parser:
    parser = Parser("sweep", _DESCRIPTION, _USAGE)
    add = parser.add_argument
    add(
        "--log_path",
        "--log-path",
        metavar="FOLDER",
        help="the folder that holds the sweep's plan, its runs and its table",
    )
    axis: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=VALUES"}
    add(
        "--grid",
        **axis,
        help="a setting and its values for a grid sweep, as in hidden=64,256; repeat the flag to "
        "try every combination of several settings",
    )
    add(
        "--search",
        **axis,
        help="a setting for Optuna to search over: a list (hidden=64,256), a range "
        "(gamma=0.9:0.99) or a range on a log scale (lr=1e-4:1e-2:log); may be repeated",
    )
    add(
        "--trials", metavar="N", help="how many choices of settings a --search tries; by default 20"
    )
    add(
        "--seeds",
        metavar="N|A,B,...",
        help="the seeds to run each choice of settings with: a count N, for 0 to N-1, or a list "
        "such as 3,4; by default only seed 0",
    )
    add("-np", metavar="N", help="the number of MPI ranks (processes) of each run; by default 1")
    add(
        "--jobs",
        type=number(int, 1, 4096),
        metavar="N",
        help="how many of the sweep's runs train at the same time; by default as many as fill "
        "the cores, or as Slurm allows",
    )
    add_score_flags(parser)
    add(
        "--resume",
        action="store_true",
        help="continue the sweep in --log_path, or start it if the folder holds none",
    )
    add(
        "--status",
        action="store_true",
        help="train nothing; list the sweep's unfinished runs, and compare the finished ones",
    )
    add(
        "--slurm",
        action="store_true",
        help="submit the runs to Slurm as a job array, in place of running them here; needs --time",
    )
    add_slurm_flags(parser, time_is_required=False)
    add(
        "--dry_run",
        "--dry-run",
        action="store_true",
        help="start nothing; print the runs that would start, or with --slurm the job's script",
    )
    return parser


def _check_flags(args: argparse.Namespace) -> None:
    if launcher_size() > 1:
        raise UsageError(
            "a sweep starts its own ranks: run it without mpirun or srun, and give it -np"
        )
    if args.slurm:
        if not args.time:
            raise UsageError(
                "--slurm needs --time, the time limit of each job, as in --time=4:00:00"
            )
        check_slurm_flags(args)
    elif any([args.time, args.partition, args.account, args.mem, args.sbatch]):
        raise UsageError("--time, --partition, --account, --mem and --sbatch need --slurm")


def _read_options(
    file: Path | None, args: argparse.Namespace, flags: list[str]
) -> tuple[Path, dict[str, Any]]:
    """Return a sweep's folder and options, from the flags and its TOML `file` or stored plan.

    The flags override the file or, without one, the plan that is stored in the folder.
    """
    from mpirl.config.files import PARAMS, read_config
    from mpirl.sweeps.plan import axes_from_flags, merge_options, read_plan_file
    from mpirl.training.folder import SWEEP_PLAN

    from_flags = parse_flags(flags)
    from_flags |= {
        name: value for name in _PLAN_FLAGS if (value := getattr(args, name)) is not None
    }
    from_flags |= {kind: axes_from_flags(getattr(args, kind), kind) for kind in ("grid", "search")}
    options = merge_options(read_config(file) if file else {}, from_flags)
    if not options.get("log_path"):
        raise UsageError("a sweep needs --log_path, a folder for its runs")
    folder = Path(os.path.abspath(user_path(str(options["log_path"]))))
    if os.path.exists(folder / SWEEP_PLAN):
        if not (args.resume or args.status):
            raise UsageError(
                f"{folder} already holds a sweep: add --resume, or choose another --log_path"
            )
        return folder, options if file else merge_options(read_plan_file(folder), from_flags)
    if os.path.exists(folder / PARAMS):
        raise UsageError(f"{folder} holds a single run: choose another --log_path")
    if args.status or not any(value for name, value in options.items() if name != "log_path"):
        raise UsageError(f"{folder} holds no sweep yet: start one with --grid, --search or --seeds")
    return folder, options
