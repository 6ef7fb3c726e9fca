"""Loads the state that training starts from: a checkpoint, another run or a policy file."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path

from torch import nn

from mpirl.config.files import read_config
from mpirl.engine.stage import Fork
from mpirl.errors import UsageError
from mpirl.mpi.faults import shared, together
from mpirl.policy.actors import describe_actor, has_stock_network, summarize_actor
from mpirl.policy.loading import StoredPolicy
from mpirl.policy.policy import Policy
from mpirl.storage.state import State
from mpirl.training.checkpoints import Checkpoint, Checkpoints
from mpirl.training.folder import changed_settings
from mpirl.training.loop import Loop


def load_first_state(loop: Loop) -> State | None:
    """Load the state that training starts from, without changing any file. Collective.

    As the settings ask, that is the run's own checkpoint, another run's or a policy file. Return
    the logger's saved state if the run was resumed, and otherwise None.
    """
    settings = loop.settings
    notes = loop.job.notes
    checkpoint = loop.checkpoints.newest(loop.job.hosted) if settings.resume else None
    if checkpoint is not None:
        with together(loop.world):
            loop.restore(checkpoint)
        if loop.stage.done > loop.stage.budget:
            raise shared(UsageError(f"the run has taken {loop.steps} steps, more than this budget"))
        place = f"step {loop.steps}" if loop.steps or not loop.updates else f"update {loop.updates}"
        notes += [*checkpoint.notes, f"resumed from {checkpoint.path}, {place}"]
        return checkpoint.learner["logger"]
    if settings.init_from is not None:
        notes += _fork(loop, Path(settings.init_from))
    with together(loop.world):
        if settings.load_path is not None:
            _start_from_policy(loop, settings.load_path)
            notes.append(
                f"the actor and the normalizer start from {settings.load_path}, "
                "which also sets the network's sizes and how observations are normalized"
            )
    return None


def _start_from_policy(loop: Loop, path: str) -> None:
    """Start the run's policy from the weights in a policy file, which must fit its networks."""
    stage = loop.stages[-1]
    assert stage.policy is not None
    policy = _load_for_actor(StoredPolicy(path), stage.policy.actor)
    theirs = policy.describe()
    ours = stage.policy.describe()
    if "structure" in ours["network"] and "structure" not in theirs["network"]:
        ours["network"] = summarize_actor(ours["network"])  # all of it would fill a page
    for part in ours:
        if part == "network" and ("source" in theirs[part]) != ("source" in ours[part]):
            raise UsageError(
                f"the policy in {path} does not fit this run: its actor is "
                f"{summarize_actor(theirs[part])}, and --actor_network must name the same kind"
            )
        if theirs[part] != ours[part]:
            raise UsageError(
                f"the policy in {path} does not fit this run: it has the {part} {theirs[part]}, "
                f"and the run has {ours[part]}"
            )
    stage.start_from_policy(policy)


def _load_for_actor(stored: StoredPolicy, actor: nn.Module) -> Policy:
    """Load a stored policy; a user-defined network's weights go into a copy of the run's `actor`.

    So nothing that the file names is imported, and the copy must act as the file's actor did.
    """
    if has_stock_network(stored.network):
        return stored.load()
    try:
        return stored.load(actor=deepcopy(actor).cpu())
    except UsageError as error:
        raise UsageError(
            f"the policy in {stored.file} does not fit this run: its actor is "
            f"{summarize_actor(stored.network)}. With its weights, the run's actor "
            f"({summarize_actor(describe_actor(actor))}) would not act as that did"
        ) from error


def _fork(loop: Loop, source: Path) -> list[str]:
    """Warm-start from the checkpoint of another run, and return notes for the user. Collective.

    With W new workers, old worker j leaves its transitions to new worker j mod W.
    """
    world = loop.world
    workers = loop.settings.workers
    with together(world):
        old_workers = read_config(source).get("workers", 0)
        changed = changed_settings(source, loop.settings)
    checkpoints = Checkpoints(source, world)
    checkpoint = checkpoints.newest(j for j in range(old_workers) if j % workers in loop.job.hosted)
    if checkpoint is None:
        raise shared(UsageError(f"init_from: {source} holds no checkpoint"))

    def inherited(checkpoint: Checkpoint, stage_number: int, index: int) -> Iterator[State]:
        for old_index in range(index, old_workers, workers):
            yield checkpoint.workers[old_index].get(str(stage_number), {})

    notes = [*checkpoint.notes, f"forked from {checkpoint.path}; steps count from 0 again"]
    names = checkpoint.learner["stage_names"]
    for stage in loop.stages:
        if stage.job.name in names:
            number = names.index(stage.job.name)
            old = checkpoint.learner["stages"][number]
            notes += stage.warm_start(Fork(old, partial(inherited, checkpoint, number), changed))
    return [note for ranks_notes in world.allgather(notes) for note in ranks_notes]
