"""Convert a dataset or a run's replay buffers into an mpirl episode file, or export to Minari."""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpirl.commands.local_imports import allow_local_imports
from mpirl.commands.parser import Parser, user_path
from mpirl.errors import UsageError
from mpirl.files import never, require_writable

if TYPE_CHECKING:
    from mpirl.datasets.episodes import Episodes

_MINARI = "minari:"
_DESCRIPTION = f"""\
{__doc__}

  mpirl convert data_fetch_random_100.npz demos.npz --allow_pickle --env=FetchPickAndPlace-v4
  mpirl convert hopper_medium-v2.hdf5 data.npz --env=Hopper-v5
  mpirl convert runs/a visited.npz
  mpirl convert demos.npz minari:fetch/scripted-v0

IN is an episode file, baselines' HER demonstrations, an .npz or HDF5 file in D4RL's layout
(observations, actions, rewards, terminals, and timeouts or next_observations), a run folder for the
buffers of its last checkpoint, or minari:ID. OUT is a new .npz, or minari:ID."""


def main(arguments: list[str]) -> int:
    """Run `mpirl convert` with these command-line arguments, and return the exit status."""
    parser = Parser("convert", _DESCRIPTION)
    add = parser.add_argument
    add(
        "source",
        metavar="IN",
        help="the data to convert: a dataset file, a run folder or minari:ID",
    )
    add(
        "output",
        metavar="OUT",
        help="where to write the converted dataset: a new .npz file, or minari:ID",
    )
    add(
        "--allow_pickle",
        action="store_true",
        help="allow an input file that is pickled, although loading it can run any code",
    )
    add(
        "--env",
        metavar="ID",
        help="the environment that the data comes from, which supplies the spaces and, "
        "for a task with goals, the rewards",
    )
    add(
        "--env_kwargs",
        metavar="JSON",
        help="the environment's keyword arguments; by default those stored with the dataset",
    )
    args = parser.parse_args(arguments)
    from mpirl.datasets import minari_io
    from mpirl.datasets.files import save_episodes
    from mpirl.mpi.launcher import launcher_rank

    if launcher_rank() > 0:
        return 0
    to_minari = args.output.startswith(_MINARI)
    output = user_path(args.output)
    if not to_minari:
        if output.suffix.lower() in (".h5", ".hdf5"):
            raise UsageError(f"{args.output} is named as HDF5, but convert writes an .npz")
        require_writable(output, never)
    allow_local_imports()
    episodes = _read(args)
    if args.env or args.env_kwargs:
        episodes = _in_env(episodes, args)
    if to_minari:
        minari_io.to_minari(args.output.removeprefix(_MINARI), episodes)
    else:
        save_episodes(output, episodes, never)
    print(f"wrote {args.output}: {len(episodes):,} steps in {len(episodes.ends):,} episodes")
    return 0


def _note(text: str) -> None:
    print(f"note: {text}")


def _given_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    from mpirl.config.options import check_value

    kwargs: dict[str, Any] = check_value("env_kwargs", args.env_kwargs or "{}", dict[str, Any])
    return kwargs


def _read(args: argparse.Namespace) -> "Episodes":
    from mpirl.datasets.foreign import read_any_format
    from mpirl.datasets.minari_io import from_minari
    from mpirl.envs.boundary import time_limit
    from mpirl.envs.making import make_env

    def limit_of_env() -> int | None:
        with closing(make_env(args.env, _given_kwargs(args))) as env:
            return time_limit(env)

    if args.source.startswith(_MINARI):
        return from_minari(args.source.removeprefix(_MINARI), _note)
    path = user_path(args.source)
    if path.is_dir():
        return _of_run(path)
    limit = limit_of_env if args.env else None
    return read_any_format(path, allow_pickle=args.allow_pickle, time_limit=limit)


def _in_env(episodes: "Episodes", args: argparse.Namespace) -> "Episodes":
    """Return the dataset with the spaces and rewards of the environment that the flags name."""
    from mpirl.datasets.matching import (
        clipping_notes,
        holds_masks,
        is_recorded_in,
        match_spaces,
        with_rewards,
    )
    from mpirl.envs.goals import GoalTask, has_goals
    from mpirl.envs.making import make_env
    from mpirl.envs.stepping import FlatEnv

    name = args.env or episodes.env
    if name is None:
        raise UsageError(f"{args.source} names no environment, so --env_kwargs needs --env")
    if args.env_kwargs or not is_recorded_in(episodes, name):
        episodes = replace(episodes, env_kwargs=_given_kwargs(args), eval_env_kwargs={})
    with make_env(name, episodes.env_kwargs, action_masks=holds_masks(episodes.layout)) as made:
        env = FlatEnv(made, name)
        episodes = match_spaces(episodes, env, name, args.source)
        for note in clipping_notes(episodes, args.source):
            _note(f"in training, {note}")
        if has_goals(env):
            episodes = with_rewards(episodes, GoalTask(env))
    return replace(episodes, env=name)


def _of_run(folder: Path) -> "Episodes":
    """Return the transitions in the buffers of a run's newest checkpoint, as a dataset."""
    from mpirl.config.files import read_config
    from mpirl.datasets.episodes import join_episodes
    from mpirl.policy.loading import StoredPolicy
    from mpirl.replay.transfer import as_episodes, restored
    from mpirl.training.checkpoints import read_newest_checkpoint

    params = read_config(folder)
    policy = StoredPolicy(folder)
    checkpoint = read_newest_checkpoint(folder, range(params["workers"]))
    states = []
    if checkpoint is not None:
        last_stage = str(len(checkpoint.learner["stages"]) - 1)
        states = [worker.get(last_stage, {}) for worker in checkpoint.workers.values()]
    # An on-policy run keeps transitions only if a reward shaper, such as curiosity, does.
    holders = [state.get(part) or {} for state in states for part in ("experience", "shaper_state")]
    buffers = [restored(holder["buffer"]) for holder in holders if holder.get("buffer")]
    if not any(buffers):
        raise UsageError(f"{folder} has no checkpoint with transitions in a buffer")
    own = {"obs": policy.layout.size, "action": policy.actions.size}
    if not own.items() <= buffers[0].widths.items():
        raise UsageError(f"the buffers of {params['alg']} hold more than the environment's steps")
    parts = [as_episodes(buffer, policy.layout, policy.actions) for buffer in buffers]
    episodes = replace(join_episodes(parts), env=params["env"], env_kwargs=params["env_kwargs"])
    return episodes.checked(folder)
