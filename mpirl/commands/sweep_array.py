"""Submits a sweep to Slurm: a job array of its runs, and a job that then compares them."""

import argparse
import os
from pathlib import Path

from mpirl.commands.slurm_calls import is_queued, sbatch
from mpirl.commands.slurm_script import LOG, SCRIPT, array_script, follow_up_script
from mpirl.commands.submit import sbatch_options
from mpirl.errors import UsageError
from mpirl.files import writing
from mpirl.sweeps.points import SweepPoint
from mpirl.sweeps.sweep import Sweep

# Files in the sweep's folder: the output of the job that compares, and the array's id.
REPORT = "compare.txt"
JOB_ID = "job_id"


def submit_array(sweep: Sweep, points: list[SweepPoint], args: argparse.Namespace) -> None:
    """Submit a sweep's runs as a Slurm job array, or with --dry_run only print its script."""
    folder = sweep.folder
    options = sbatch_options(args)
    runs = [(point.folder, point.flags) for point in points]
    script = array_script(folder, sweep.plan.np, args.launcher, options, runs, args.jobs)
    if args.dry_run:
        print(script, end="")
        return
    _require_not_queued(folder)
    job_and_cluster, script = sbatch(script, folder)
    job = job_and_cluster.partition(";")[0]
    sweep.store_plan()
    for name, text in ((SCRIPT, script), (JOB_ID, f"{job_and_cluster}\n")):
        with writing(folder / name) as file:
            file.write(os.fsencode(text))
    print(f"Submitted job array {job} of {len(points)} points; each gets a {LOG} in its folder")
    status = ["sweep", f"--log_path={folder}", "--status"]
    reporter, _ = sbatch(follow_up_script(job, folder / REPORT, options, status), folder)
    reporter = reporter.partition(";")[0]
    print(f"Submitted batch job {reporter}, which then compares them in {folder / REPORT}")


def _require_not_queued(folder: Path) -> None:
    """Refuse to submit a sweep whose earlier job array is still waiting or running."""
    if (folder / JOB_ID).exists():
        job = (folder / JOB_ID).read_text().strip()
        if is_queued(job):
            raise UsageError(f"job {job} of this sweep is still in the queue: wait, or scancel it")
