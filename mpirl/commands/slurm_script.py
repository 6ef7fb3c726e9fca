"""Writing the bash scripts of Slurm jobs that requeue themselves until their run is complete."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from mpirl.errors import UsageError
from mpirl.files import STOP_FILE
from mpirl.mpi.launcher import INSTALL_HINT, NO_BINDING, find_mpirun
from mpirl.mpi.library import find_library, srun_needs

# Files in the run's folder: the submitted script, and the job's output.
SCRIPT = "job.sh"
LOG = "slurm.log"
WARNING_SECONDS = 120  # before the time limit, Slurm signals the job to save
IDLE_RESTARTS = 3  # after so many restarts in a row without progress, the job gives up
PAUSES = (1, 2, 4, 8, 15, 15, 15)  # seconds between attempts to reach a busy controller

# Left to itself, Slurm may spread the ranks over any number of nodes, which slows every update.
ONE_NODE = "# mpirl submits again without the next line if Slurm refuses it.\n#SBATCH --nodes=1\n"
_MOST_RANKS_ON_ONE_NODE = 128
_LAYOUT_OPTION = re.compile(r"-[NwFm]|--(node|n?tasks|spread-job|distribution)")

# The script of a job. Its {run} part sets the bash variables job, folder and flags.
_JOB_TEMPLATE = """\
#!/bin/bash
{directives}

python={python}
{run}
cd {directory} || exit 2
unset SLURM_CLUSTERS # or Slurm's commands might look for this job on another cluster

# The ranks are asked to stop by a file, since a signal would reach their child programs too.
ask_to_stop() {{
    stopping=yes
    touch "$folder/{stop_file}" || kill -USR1 "$launcher" 2>/dev/null
}}
stopping='' terminated=''
trap ask_to_stop USR1
trap 'terminated=yes; ask_to_stop' TERM

# The launcher runs in the background, since bash would put off the traps until it ended.
{launch} \\
    "$python" -m mpirl.run "${{flags[@]}}" --log_path="$folder" --resume &
launcher=$!
while kill -0 "$launcher" 2>/dev/null; do
    # The request is repeated, since a run that is only starting removes the file.
    if [[ $stopping ]]; then ask_to_stop; sleep 1; else wait "$launcher"; fi
done
wait "$launcher"
status=$?
trap '' USR1
trap 'terminated=yes' TERM
rm -f "$folder/{stop_file}"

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

unset "${{!SQUEUE_@}}" "${{!SCONTROL_@}}" # a user's filters would hide this job
retry() {{ # a busy controller lets calls time out
    local pause
    for pause in {pauses}; do "$@" && return; sleep "$pause"; done
    "$@"
}}
read_state() {{
    state=$(command squeue --noheader --jobs="$job" --format="%T %r") && [[ $state ]]
}}
# The ranks stop alike for scancel and for the time limit. Only Slurm knows which it was.
# If it never answers, TERM tells, which it sends to every job that it ends.
may_requeue() {{
    if retry read_state; then
        terminated=''
        [[ $state == RUNNING* || $state == *TimeLimit ]]
    else
        [[ ! $terminated ]]
    fi
}}
requeue() {{
    # A TERM between attempts comes from scancel, the time limit, or an attempt that got through.
    [[ ! $terminated ]] || may_requeue || exit "$status"
    command scontrol requeue "$job"
}}
may_requeue || stop "Slurm ended the job (${{state:-no answer}})"
echo "mpirl: requeueing after exit status $status"
retry requeue || stop "scontrol keeps failing; submit the run again with --resume"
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
# The {launch} part if mpirun starts the ranks, and then that for srun.
_MPIRUN_TEMPLATE = """\
# mpirun starts its helpers with srun. MPICH aborts if that adds the variables of a site's PMIx.
SLURM_MPI_TYPE=none {command}"""
_SRUN_TEMPLATE = """\
# MPICH names shared memory after the job and step, and trips over what a killed launch left there.
# These empty steps give each launch another step number.
for ((step = 0; step < SLURM_RESTART_COUNT; step++)); do srun --nodes=1 --ntasks=1 true; done
# Without --wait, srun lets the other ranks wait for a dead one until the time limit.
srun {mpi}--export=ALL --wait=10 -c "${{SLURM_CPUS_PER_TASK:-1}}"\
"""


def single_run_script(
    folder: Path, ranks: int, launcher: str | None, options: list[str], flags: list[str]
) -> str:
    """Return the script of a Slurm job that trains one run in `folder`, with the training `flags`.

    `options` are the user's options for sbatch, which override the script's own.
    """
    run = _ONE_RUN_TEMPLATE.format(folder=_bash_words([str(folder)]), flags=_bash_words(flags))
    return _job_script(folder, ranks, launcher, options, run)


def array_script(
    folder: Path,
    ranks: int,
    launcher: str | None,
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
        *("--open-mode=truncate", "--export=ALL", "--nodes=1", "--ntasks=1", "--cpus-per-task=1"),
    ]
    mpirl = _bash_words([sys.executable, "-m", "mpirl", *command])
    run = f"cd {_bash_words([os.getcwd()])} && exec {mpirl}"
    return "\n".join(["#!/bin/bash", *map(_directive, options + own_options), "", run, ""])


def options_of(script: str) -> list[str]:
    """Return the options for sbatch that a job's script has in its #SBATCH lines."""
    return [shlex.split(line)[1] for line in script.split("\n") if line.startswith("#SBATCH ")]


def _job_script(
    folder: Path, ranks: int, launcher: str | None, options: list[str], run: str
) -> str:
    """Return the bash script of a Slurm job. `run` is the part that sets its folder and flags."""
    own_options = [
        f"--job-name={folder.name}",
        f"--ntasks={ranks}",
        f"--output={_literal_pattern(str(folder / LOG))}",
        "--open-mode=append",
        "--requeue",
        "--export=ALL",
        f"--signal=B:USR1@{WARNING_SECONDS}",
    ]
    directives = "\n".join(map(_directive, own_options + options))
    if 1 < ranks <= _MOST_RANKS_ON_ONE_NODE and not any(map(_LAYOUT_OPTION.match, options)):
        directives = ONE_NODE + directives
    return _JOB_TEMPLATE.format(
        directives=directives,
        python=_bash_words([sys.executable]),
        run=run,
        directory=_bash_words([os.getcwd()]),
        launch=_launch_command(launcher, ranks),
        idle_restarts=IDLE_RESTARTS,
        stop_file=STOP_FILE,
        pauses=" ".join(map(str, PAUSES)),
    )


def _launch_command(launcher: str | None, ranks: int) -> str:
    """Return the bash text that starts `ranks` ranks of the command which follows it.

    Without a choice of `launcher` it uses mpirun, or srun where there is none, as on a Cray.
    """
    library = find_library() or ""
    if not library and ranks > 1:
        raise UsageError(f"found no MPI library: {INSTALL_HINT}")
    if launcher != "srun" and (mpirun := find_mpirun()):
        command = _bash_words([mpirun, "-n", str(ranks)])
        return _default_variables(NO_BINDING) + _MPIRUN_TEMPLATE.format(command=command)
    if launcher == "mpirun":
        raise UsageError(f"found no mpiexec: use --launcher=srun, {INSTALL_HINT}")
    protocol, variables = srun_needs(library)
    mpi = f'--mpi="${{SLURM_MPI_TYPE:-{protocol}}}" ' if protocol else ""
    return _default_variables(variables) + _SRUN_TEMPLATE.format(mpi=mpi)


def _default_variables(variables: dict[str, str]) -> str:
    """Return bash lines that export these variables, except those that the job already has."""
    return "".join(
        f"[[ ${name} ]] || export {name}={_bash_words([value])}\n"
        for name, value in variables.items()
    )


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
