"""Writing the bash scripts of Slurm jobs that requeue themselves until their run is complete."""

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from mpirl.errors import UsageError
from mpirl.mpi.launcher import mpirun_command
from mpirl.mpi.library import find_library

# Files in the run's folder: the submitted script, and the job's output.
SCRIPT = "job.sh"
LOG = "slurm.log"
WARNING_SECONDS = 120  # before the time limit, Slurm signals the job to save
IDLE_RESTARTS = 3  # after so many restarts in a row without progress, the job gives up

# The script of a job. Its {run} part sets the bash variables job, folder and flags.
_JOB_TEMPLATE = """\
#!/bin/bash
{directives}

python={python}
{run}
cd {directory} || exit 2

# The launcher runs in the background, since bash would put off this trap until it ended.
trap 'kill -USR1 "$launcher" 2>/dev/null' USR1 TERM
{launch} \\
    "$python" -m mpirl.run "${{flags[@]}}" --log_path="$folder" --resume &
launcher=$!
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?

stop() {{
    echo "mpirl: not requeued: $1"
    exit "$status"
}}
((status == 0)) && exit 0
((status == 2)) && stop "the flags or the set-up are wrong"

# Each restart must get further than any before it. A new checkpoint alone proves nothing.
best=-1 idle=0
((SLURM_RESTART_COUNT > 0)) && read -r best idle <"$folder/restarts"
steps=$("$python" -m mpirl.commands.saved_steps "$folder") || steps=0
if ((steps > best)); then best=$steps idle=0; else ((++idle)); fi
echo "$best $idle" >"$folder/restarts" || stop "cannot write to the run folder"
((idle < {idle_restarts})) || stop "$idle restarts made no progress"

# The ranks stop alike for scancel and for the time limit. Only Slurm knows which it was.
state=$(squeue --noheader --jobs="$job" --format="%T %r")
[[ $state == RUNNING* || $state == *TimeLimit ]] || stop "Slurm ended the job ($state)"
echo "mpirl: requeueing after exit status $status"
scontrol requeue "$job"
exit "$status"
"""
# The {run} part for a single run, and then that for the tasks of a job array.
_ONE_RUN_TEMPLATE = """\
job=$SLURM_JOB_ID
folder={folder}
flags=({flags})"""
_ARRAY_TEMPLATE = """\
# The SLURM_JOB_ID of one of the tasks stands for the whole array.
job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
case $SLURM_ARRAY_TASK_ID in
{cases}
esac
mkdir -p "$folder" && exec >>"$folder/{log}" 2>&1 || exit 2"""
# The {launch} part if srun starts the ranks.
_SRUN_TEMPLATE = """\
# MPICH names shared memory after the job and step, and trips over what a killed launch left there.
# These empty steps give each launch another step number.
for ((step = 0; step < SLURM_RESTART_COUNT; step++)); do srun --nodes=1 --ntasks=1 true; done
# Without --wait, srun lets the other ranks wait for a dead one until the time limit.
srun --mpi="${{SLURM_MPI_TYPE:-{protocol}}}" --wait=10 -c "${{SLURM_CPUS_PER_TASK:-1}}"\
"""


def single_run_script(
    folder: Path, ranks: int, launcher: str, options: list[str], flags: list[str]
) -> str:
    """Return the script of a Slurm job that trains one run in `folder`, with the training `flags`.

    `options` are the user's options for sbatch, which override the script's own.
    """
    run = _ONE_RUN_TEMPLATE.format(folder=_bash_words([str(folder)]), flags=_bash_words(flags))
    return _job_script(folder, ranks, launcher, options, run)


def array_script(
    folder: Path,
    ranks: int,
    launcher: str,
    options: list[str],
    runs: list[tuple[Path, list[str]]],
    at_once: int | None,
) -> str:
    """Return the script of a Slurm job array with one self-requeueing task for each run.

    `runs` holds each run's folder and training flags. At most `at_once` tasks run together.
    """
    cases = "\n".join(
        f"{task}) folder={_bash_words([str(run)])} flags=({_bash_words(flags)}) ;;"
        for task, (run, flags) in enumerate(runs)
    )
    array = f"--array=0-{len(runs) - 1}" + (f"%{at_once}" if at_once else "")
    return _job_script(
        folder, ranks, launcher, [array, *options], _ARRAY_TEMPLATE.format(cases=cases, log=LOG)
    )


def follow_up_script(after: str, output: Path, options: list[str], command: list[str]) -> str:
    """Return the script of a Slurm job that runs `mpirl COMMAND` once job `after` ends or fails."""
    own_options = [
        f"--job-name={output.parent.name}",
        f"--dependency=afterany:{after}",
        f"--output={_literal_pattern(str(output))}",
        *("--open-mode=truncate", "--nodes=1", "--ntasks=1", "--cpus-per-task=1"),
    ]
    mpirl = _bash_words([sys.executable, "-m", "mpirl", *command])
    run = f"cd {_bash_words([os.getcwd()])} && exec {mpirl}"
    return "\n".join(["#!/bin/bash", *map(_directive, options + own_options), "", run, ""])


def _job_script(folder: Path, ranks: int, launcher: str, options: list[str], run: str) -> str:
    """Return the bash script of a Slurm job. `run` is the part that sets its folder and flags."""
    own_options = [
        f"--job-name={folder.name}",
        f"--ntasks={ranks}",
        f"--output={_literal_pattern(str(folder / LOG))}",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:USR1@{WARNING_SECONDS}",
    ]
    return _JOB_TEMPLATE.format(
        directives="\n".join(map(_directive, own_options + options)),
        python=_bash_words([sys.executable]),
        run=run,
        directory=_bash_words([os.getcwd()]),
        launch=_launch_command(launcher, ranks),
        idle_restarts=IDLE_RESTARTS,
    )


def _launch_command(launcher: str, ranks: int) -> str:
    """Return the bash text that starts `ranks` ranks of the command which follows it."""
    library = find_library() or ""
    if not library and ranks > 1:
        raise UsageError("found no MPI library: load your site's, or pip install 'mpirl[mpich]'")
    if launcher == "mpirun":
        return _bash_words([mpirun_command(ranks)[0], "--bind-to", "none", "-n", str(ranks)])
    return _SRUN_TEMPLATE.format(protocol="pmix" if library.startswith("Open MPI") else "pmi2")


def _bash_words(texts: Iterable[str]) -> str:
    """Quote words for bash, on one line: sbatch might take a second line for a directive."""
    return " ".join(
        shlex.quote(text)
        if text.isprintable()
        else "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
        for text in texts
    )


def _directive(option: str) -> str:
    """Return the #SBATCH line of an option.

    sbatch splits that line itself: it knows quotes and backslashes, and expands nothing.
    """
    if not option.isprintable():
        raise UsageError(f"Slurm cannot take a line break or control character, as in {option!r}")
    if shlex.quote(option) != option:
        option = '"' + option.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"#SBATCH {option}"


def _literal_pattern(path: str) -> str:
    """Escape a path for sbatch's --output, so that it names exactly that file.

    Slurm expands %j and the like in a file name, unless the name holds a backslash.
    """
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
