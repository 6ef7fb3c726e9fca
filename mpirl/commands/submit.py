"""Submit a run to Slurm, as a job that requeues itself until the run is complete."""

import argparse
import os
import shutil
from pathlib import Path

from mpirl.commands.local_imports import allow_local_imports
from mpirl.commands.parser import Parser
from mpirl.commands.slurm_calls import sbatch
from mpirl.commands.slurm_script import (
    IDLE_RESTARTS,
    LOG,
    SCRIPT,
    WARNING_SECONDS,
    single_run_script,
)
from mpirl.commands.train import parse_flags
from mpirl.errors import UsageError
from mpirl.files import writing

_USAGE = "mpirl submit -np N --time=LIMIT --log_path=RUN [options] [training flags]"
_DESCRIPTION = f"""\
{__doc__}

  mpirl submit -np 8 --time=4:00:00 --log_path=runs/a --alg=sac --env=Hopper-v5

Writes RUN/{SCRIPT}, whose output goes to RUN/{LOG}. The job saves {WARNING_SECONDS} s before its
time limit and goes back into the queue, as it does after a crash. It gives up after
{IDLE_RESTARTS} restarts without progress, a usage error or scancel. Add --resume to continue a run.
`mpirl train --help` lists the training flags."""
# The flags that go to sbatch under the same name, with their help texts.
_SBATCH_FLAGS = {
    "time": "Slurm's time limit for the job, as MINUTES, H:MM:SS or DAYS-HOURS; "
    "a run that needs longer saves and goes back into the queue",
    "partition": "the Slurm partition (queue) to submit to",
    "account": "the Slurm account that the job is charged to",
    "mem": "the memory to ask Slurm for on each node, such as 16G",
}


def main(arguments: list[str]) -> int:
    """Run `mpirl submit` with these command-line arguments, and return the exit status."""
    args, flags = _parser().parse_known_args(arguments)
    if args.np < 1:
        raise UsageError(f"-np needs a number of ranks, 1 or more, not {args.np}")
    check_slurm_flags(args)
    folder = _check_run(flags, args.np)
    script = single_run_script(folder, args.np, args.launcher, sbatch_options(args), flags)
    if args.dry_run:
        print(script, end="")
    else:
        job, script = sbatch(script, folder)
        job = job.replace(";", " on cluster ")
        print(f"Submitted batch job {job}; its output goes to {folder / LOG}")
        with writing(folder / SCRIPT) as file:  # only now: a refusal must leave the folder unused
            file.write(os.fsencode(script))
    return 0


def _parser() -> Parser:
    parser = Parser("submit", _DESCRIPTION, _USAGE)
    add = parser.add_argument
    add(
        "-np",
        type=int,
        required=True,
        metavar="N",
        help="the number of MPI ranks (processes) to train on",
    )
    add_slurm_flags(parser, time_is_required=True)
    add(
        "--dry_run",
        "--dry-run",
        action="store_true",
        help="print the Slurm job's script, without submitting it or writing any file",
    )
    return parser


def add_slurm_flags(parser: Parser, *, time_is_required: bool) -> None:
    """Add the flags that describe a Slurm job, which `submit` and `sweep` share."""
    add = parser.add_argument
    for name, text in _SBATCH_FLAGS.items():
        add(f"--{name}", required=time_is_required and name == "time", help=text)
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option to pass on to Slurm's sbatch, as in --sbatch=--nodes=2; may be repeated",
    )
    add(
        "--launcher",
        choices=("srun", "mpirun"),
        help="the program that starts the MPI ranks inside the job; by default mpirun, "
        "which works without an MPI plugin in Slurm, or srun where there is no mpirun",
    )


def check_slurm_flags(args: argparse.Namespace) -> None:
    """Refuse a malformed --sbatch, and a submission from a machine without Slurm."""
    if not all(option.startswith("-") for option in args.sbatch):
        raise UsageError("--sbatch takes one option with its dashes, as in --sbatch=--nodes=2")
    if not (args.dry_run or shutil.which("sbatch")):
        raise UsageError("found no sbatch: submit from a Slurm login node, or try --dry_run")


def sbatch_options(args: argparse.Namespace) -> list[str]:
    """Return the options for sbatch that the user's flags ask for."""
    named = [f"--{name}={value}" for name in _SBATCH_FLAGS if (value := getattr(args, name))]
    return [*named, *args.sbatch]


def _check_run(flags: list[str], ranks: int) -> Path:
    """Check a run's training flags before it is submitted to Slurm, and return its folder.

    A mistake then shows at once, and not after hours in the queue.
    """
    from mpirl.config.files import PARAMS
    from mpirl.config.resolver import SettingsResolver
    from mpirl.envs.boundary import time_limit  # here, so that help need not load torch
    from mpirl.envs.making import make_env
    from mpirl.training.folder import require_no_sweep, require_usable
    from mpirl.training.save_path import SavePath

    allow_local_imports()
    resolver = SettingsResolver.from_flags(parse_flags(flags), ranks)
    folder = resolver.path("log_path")
    if folder is None:
        raise UsageError("submit needs --log_path, a run folder that the compute nodes can reach")
    require_no_sweep(folder)
    # The job itself always resumes, so it would not refuse a used folder.
    if not resolver["resume"] and any(os.path.exists(folder / name) for name in (SCRIPT, PARAMS)):
        raise UsageError(f"{folder} already holds a run: add --resume, or choose another folder")
    if ":" not in resolver["env"]:  # a user's own simulator may not run on a login node
        with make_env(resolver["env"], resolver["env_kwargs"]) as env:
            settings = resolver.with_time_limit(lambda: time_limit(env)).settings()
        if os.path.isdir(folder):
            require_usable(folder, settings)
        if settings.save_path is not None:
            SavePath(folder, settings).require_harmless()
    return folder
