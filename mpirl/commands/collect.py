"""Record the episodes of a policy, a scripted expert, random actions or a person as a dataset."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpirl.commands.parser import Parser, number, user_path
from mpirl.commands.policy_flags import (
    ABOUT_RUN,
    Task,
    add_consent_flag,
    add_task_flags,
    load_named_policy,
    require_fit,
)
from mpirl.errors import STOPPED_EARLY, UsageError
from mpirl.files import never, require_writable
from mpirl.mpi import signals
from mpirl.mpi.children import shielding_children

if TYPE_CHECKING:
    from mpirl.datasets.quota import Quota
    from mpirl.envs.layers import Env
    from mpirl.mpi.world import World
    from mpirl.policy.policy import Policy

_DESCRIPTION = f"""\
{__doc__}

  mpirl collect demos.npz --expert --env=FetchPickAndPlace-v4 --episodes=100 --successes_only
  mpirun -np 8 mpirl collect data.npz --policy=runs/a --steps=1e6

{ABOUT_RUN}
Under mpirun the ranks share the episodes, and the file is the same. The scripted experts know
FetchReach, FetchPush, FetchPickAndPlace, FetchStack, FetchHandOver, FetchLongBar and CartPole.
After USR1, TERM or INT it saves the finished episodes, and exits with status 75."""


def main(arguments: list[str]) -> int:
    """Run `mpirl collect` with these command-line arguments, and return the exit status."""
    args = _parser().parse_args(arguments)
    if not (args.run or args.env):
        raise UsageError("name the --env to record in, since there is no --policy to tell it")
    if args.noise and not (args.run or args.expert):
        raise UsageError("--noise has an effect only with --policy or --expert")
    with signals.catching(), shielding_children():
        from mpirl.mpi.faults import together
        from mpirl.mpi.world import get_world

        world = get_world()
        output = args.output.absolute()
        with together(world):
            require_writable(output, never)
            task = Task.of(args)
            if args.keyboard and world.size > 1:
                raise UsageError("--keyboard needs a single process: run this without mpirun")
        if args.keyboard:
            return _by_hand(args, task, output)
        return _by_driver(args, task, output, world)


def _parser() -> Parser:
    parser = Parser("collect", _DESCRIPTION)
    parser.add_argument(
        "output",
        type=user_path,
        metavar="OUT",
        help="the .npz file to write the dataset to; it must not exist yet",
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--policy",
        dest="run",
        type=user_path,
        metavar="RUN",
        help="record the episodes of a saved policy, given as a run folder or a policy file",
    )
    add("--random", action="store_true", help="record episodes of uniformly random actions")
    add(
        "--expert",
        action="store_true",
        help="record demonstrations by mpirl's scripted controller for the environment",
    )
    add(
        "--keyboard",
        action="store_true",
        help="record what you play on the keyboard; r ends an episode, and Escape saves",
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--steps",
        type=number(int, 1, 10**9),
        metavar="N",
        help="record exactly N environment steps in total",
    )
    add(
        "--episodes",
        type=number(int, 1, 10**7),
        metavar="N",
        help="record exactly N episodes in total",
    )
    parser.add_argument(
        "--successes_only",
        action="store_true",
        help="keep only the episodes that end in success in the dataset",
    )
    parser.add_argument(
        "--noise",
        type=number(float, 0, 2),
        default=0.0,
        metavar="STD",
        help="add Gaussian noise to the continuous actions of --policy or --expert, so that the "
        "dataset shows how to recover from errors; from 0 (the default) to 2, in units in which "
        "an action lies in [-1, 1]",
    )
    add_task_flags(parser)
    add_consent_flag(parser)
    return parser


def _driver(
    args: argparse.Namespace, task: Task, env: "Env", policy: "Policy | None"
) -> Callable[[Any], Any]:
    """Return the function that chooses the actions: an expert, a random choice or a policy."""
    from mpirl.datasets.experts import expert_for
    from mpirl.envs.actions import ActionChoice
    from mpirl.envs.stepping import FlatEnv

    flat = FlatEnv(env, task.env)
    if args.noise and isinstance(flat.actions, ActionChoice):
        raise UsageError(f"--noise needs continuous actions, unlike those of {task.env}")
    if args.expert:
        expert = expert_for(task.env)
        if task.kwargs.get("actuated") or task.kwargs.get("n_objects", 1) != 1:
            raise UsageError(
                "the scripted experts take no n_objects, and move only passive objects"
            )
        return expert
    if policy is None:
        return lambda _: env.get_wrapper_attr("sample_action")()
    import torch

    torch.set_num_threads(1)  # so that rounding does not depend on the number of ranks
    require_fit(policy, flat, task.env)
    return policy


def _by_driver(args: argparse.Namespace, task: Task, output: Path, world: "World") -> int:
    """Record a policy, an expert or random actions, and return the exit status. Collective."""
    from mpirl.mpi.faults import shared, together
    from mpirl.playback.collecting import DatasetCollector
    from mpirl.rollout.episodes import EpisodeCap

    with ExitStack() as cleanup:
        with together(world):
            policy = load_named_policy(args) if args.run else None
            env = cleanup.enter_context(task.for_policy(policy).make())
            quota = _quota(args, env, world.size)
            driver = _driver(args, task, env, policy)
        cap = EpisodeCap(env, task.max_steps)
        collector = DatasetCollector(env, driver, args.noise, args.seed, cap, world)
        collector.fill(quota)
        _save(quota, task, output)  # only rank 0's quota holds episodes
    if any(world.allgather(collector.has_cut)) and world.rank == 0:
        print(f"episodes were {cap.explain('max_steps')}")
    is_met, is_empty, reason = world.broadcast_object(
        (quota.is_met, quota.is_empty, quota.given_up)
    )
    was_signalled = any(world.allgather(signals.received()))
    if is_met:
        return 0
    if collector.fault is not None:
        raise collector.fault
    if was_signalled:
        if is_empty and world.rank == 0:
            print(f"nothing was recorded: {reason}")
        return STOPPED_EARLY
    if is_empty:
        raise shared(UsageError(f"nothing was recorded: {reason}"))
    return 1


def _by_hand(args: argparse.Namespace, task: Task, output: Path) -> int:
    """Record the episodes that a person plays on the keyboard, and save them however that ends."""
    from mpirl.datasets.recording import EpisodeRecorder
    from mpirl.playback.rendering import make_drawing_env
    from mpirl.playback.show import Show

    def offer(episode: Any) -> None:
        quota.offer(episode)
        if quota.allowance() is None:
            raise KeyboardInterrupt  # which ends a show as Escape does

    with make_drawing_env(task.env, task.make) as env:
        quota = _quota(args, env, ranks=1)
        recorder = EpisodeRecorder(env, offer)
        defaults: Any = {"episodes": None, "fps": None, "frame_skip": 1, "video": None}
        show = Show(
            env=recorder, name=task.env, seed=args.seed, max_steps=task.max_steps, **defaults
        )
        try:
            with suppress(KeyboardInterrupt):
                show.drive_by_hand()
                recorder.finish()
        finally:
            _save(quota, task, output)
    if quota.is_empty:
        raise UsageError(f"nothing was recorded: {quota.given_up or 'no episode was kept'}")
    return 0


def _quota(args: argparse.Namespace, env: "Env", ranks: int) -> "Quota":
    from mpirl.datasets.quota import Quota
    from mpirl.envs.actions import actions_of
    from mpirl.envs.spaces import ObservationLayout
    from mpirl.memory import node_memory

    return Quota(
        args.steps,
        args.episodes,
        successes_only=args.successes_only,
        spaces=(ObservationLayout.of(env.observation_space), actions_of(env.action_space)),
        memory=node_memory(),
        players=ranks,
    )


def _save(quota: "Quota", task: Task, output: Path) -> None:
    """Write the recorded episodes that were kept to the dataset file, if there are any."""
    from mpirl.datasets.files import save_episodes

    if not quota.is_empty:
        episodes = replace(quota.episodes(), env=task.env, env_kwargs=task.kwargs)
        save_episodes(output, episodes, never)
        print(f"wrote {output}: {quota.summary()}", flush=True)
