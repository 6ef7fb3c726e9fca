"""Record episodes as a dataset."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from mpirl.commands.parser import Parser, number, user_path
from mpirl.commands.trained import ABOUT_RUN, Task, add_task_flags, require_fit
from mpirl.errors import UsageError

if TYPE_CHECKING:
    from mpirl.datasets.quota import Quota
    from mpirl.envs.making import Env
    from mpirl.mpi.world import World

_DESCRIPTION = f"""\
{__doc__}

  mpirl collect demos.npz --expert --env=FetchPickAndPlace-v4 --episodes=100 --successes_only
  mpirun -np 8 mpirl collect data.npz --policy=runs/a --steps=1e6

{ABOUT_RUN}
Under mpirun the ranks share the episodes, and the file is the same. The scripted experts know
FetchReach, FetchPush, FetchPickAndPlace and CartPole."""


def main(arguments: list[str]) -> int:
    asked = _parser().parse_args(arguments)
    if not (asked.run or asked.env):
        raise UsageError("name the --env to record in")
    from mpirl.datasets.files import require_new, save_episodes
    from mpirl.datasets.quota import Quota
    from mpirl.envs.making import make_env
    from mpirl.mpi.faults import together
    from mpirl.mpi.world import get_world

    world, quota = get_world(), Quota(asked.steps, asked.episodes, asked.successes_only)
    with together(world):
        require_new(asked.output)
        task = Task.of(asked)
        if asked.keyboard and world.size > 1:
            raise UsageError("there is one keyboard, so run this without mpirun")
        env = None if asked.keyboard else make_env(task.env, task.kwargs)
        driver = None if env is None else _driver(asked, task, env)
    if env is None or driver is None:
        _by_hand(task, asked.seed, quota)
    else:
        with env:
            _by_driver(env, driver, task, asked.seed, quota, world)
    with together(world):
        quota.require_any()
    if world.rank == 0:
        episodes = replace(quota.episodes(), env=task.env, env_kwargs=task.kwargs)
        save_episodes(asked.output, episodes.checked(task.env))
        print(f"wrote {asked.output}: {quota.summary()}")
    return 0 if quota.is_met or asked.keyboard else 1


def _parser() -> Parser:
    parser = Parser("collect", _DESCRIPTION)
    parser.add_argument("output", type=user_path, metavar="OUT", help="a new .npz")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--policy", dest="run", type=user_path, metavar="RUN", help="act by a saved policy")
    add("--random", action="store_true", help="act at random")
    add("--expert", action="store_true", help="act by the task's scripted expert")
    add("--keyboard", action="store_true", help="act by hand; r ends an episode, Escape saves")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--steps", type=number(int, 1, 10**9), metavar="N", help="exactly so many")
    add("--episodes", type=number(int, 1, 10**7), metavar="N", help="exactly so many")
    parser.add_argument("--successes_only", action="store_true", help="drop failed episodes")
    add_task_flags(parser)
    return parser


def _driver(asked: argparse.Namespace, task: Task, env: "Env") -> Callable[[Any], Any]:
    from mpirl.datasets.experts import expert_for
    from mpirl.envs.stepping import FlatEnv

    flat = FlatEnv(env, task.env)
    if asked.expert:
        expert = expert_for(task.env)
        if task.kwargs.get("actuated") or task.kwargs.get("n_objects", 1) != 1:
            raise UsageError("the scripted experts move one passive object")
        return expert
    if asked.random:
        return lambda _: env.action_space.sample()
    import torch

    from mpirl.nets.policy import load_policy

    torch.set_num_threads(1)  # so that rounding does not depend on the number of ranks
    policy = load_policy(asked.run)
    require_fit(policy, flat, task.env)
    return policy


def _by_driver(
    env: "Env", driver: Callable[[Any], Any], task: Task, seed: int, quota: "Quota", world: "World"
) -> None:
    """Each round, every rank plays one trial, and they count in their order. Collective."""
    from mpirl.datasets.recording import Recorder
    from mpirl.envs.making import time_limit
    from mpirl.playback.episodes import Episode
    from mpirl.rollout.evaluation import UNLIMITED_EPISODE_CAP, trial_length
    from mpirl.rollout.streams import Purpose, episode_seed, stream

    played: list[Any] = []
    recorder = Recorder(env, played.append)
    max_steps = task.max_steps or time_limit(env) or UNLIMITED_EPISODE_CAP
    length = trial_length(driver)
    for trial in count(world.rank, world.size):
        for place in range(trial * length, (trial + 1) * length):
            env.action_space.seed(episode_seed(stream(seed, Purpose.WORKER, place)))
            Episode(recorder, seed, place, max_steps, driver).advance(driver, max_steps)
        recorder.finish()
        for episode in chain(*world.allgather(played)):
            if not quota.offer(episode, keep=world.rank == 0):
                return
        played.clear()


def _by_hand(task: Task, seed: int, quota: "Quota") -> None:
    from mpirl.datasets.recording import Recorder
    from mpirl.playback.rendering import make_drawing_env
    from mpirl.playback.show import Show

    def offer(episode: Any) -> None:
        if not quota.offer(episode):
            raise KeyboardInterrupt  # which ends a show as Escape does

    with make_drawing_env(task.env, task.kwargs) as env, suppress(KeyboardInterrupt):
        recorder = Recorder(env, offer)
        plain: Any = {"episodes": None, "fps": None, "frame_skip": 1, "video": None}
        Show(
            env=recorder, name=task.env, seed=seed, max_steps=task.max_steps, **plain
        ).drive_by_hand()
        recorder.finish()
