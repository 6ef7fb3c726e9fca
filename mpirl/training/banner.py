"""Builds the summary of its algorithm, hardware and counts that a run prints at its start."""

from dataclasses import fields

import torch
from tqdm import tqdm

from mpirl.algorithms import origin_of
from mpirl.config.files import totals
from mpirl.envs.making import env_name
from mpirl.settings.conditions import unmet_condition
from mpirl.training.checkpoints import KEPT
from mpirl.training.loop import Loop


def _bytes(state: object) -> int:
    if isinstance(state, dict):
        return sum(map(_bytes, state.values()))
    return state.nbytes if isinstance(state, torch.Tensor) else 0


def banner(loop: Loop) -> str:
    """Return the summary that a run prints at its start: algorithm, hardware, folder and counts.

    Its table has the settings that count per worker and are in use.
    """
    job, settings, world = loop.job, loop.settings, loop.world
    checkpoint = sum(
        _bytes(stage.state_dict()) + stage.worker_bytes * settings.workers for stage in loop.stages
    )
    disk = tqdm.format_sizeof((KEPT + 1) * checkpoint, "B")  # while a third one is being written
    backend = f"{job.backend.precision}, kernels {job.backend.kernels}"
    whole_job = totals(settings)
    algorithm = f"{settings.alg} on {env_name(settings.env)}"
    preset, origin = settings.preset, origin_of(type(settings))
    if preset != "none" and origin != settings.alg:  # a user's copy or subclass
        preset = f"{preset} of {origin}"
    layout = f"ranks {world.size}, workers {settings.workers}, threads {torch.get_num_threads()}"
    lines = [
        f"mpirl: {algorithm}, preset {preset}, seed {settings.seed}",
        f"  {layout}, {job.device.type}, {backend}, MPI: {world.library}",
        f"  folder {loop.folder}; checkpoints need up to {disk} of disk",
    ]
    counts = {
        setting.name: whole_job[setting.metadata["total"]]
        for setting in fields(settings)
        if setting.metadata.get("total") and not unmet_condition(settings, setting, job)
    }
    width = max(20, *map(len, counts))
    lines.append(f"  {'':{width}}{'per worker':>12}{'total':>12}")
    for name, total in counts.items():
        lines.append(f"  {name:{width}}{getattr(settings, name):>12.10g}{total:>12.10g}")
    return "\n".join([*lines, *(f"  note: {note}" for note in dict.fromkeys(job.notes))])
