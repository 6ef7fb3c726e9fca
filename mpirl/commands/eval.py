"""Score a policy on seeded episodes, without exploration noise."""

import argparse
import gc
import json
import sys
from contextlib import ExitStack
from statistics import fmean, pstdev
from typing import Any

from mpirl.commands.parser import Parser, number
from mpirl.commands.policy_flags import (
    ABOUT_RUN,
    Task,
    add_consent_flag,
    add_run_argument,
    add_task_flags,
    load_named_policy,
    require_fit,
)

_DESCRIPTION = f"""\
{__doc__}

  mpirl eval runs/a
  mpirun -np 8 mpirl eval runs/a --episodes=1000 --env_kwargs='{{"g": 9.81}}' --json

{ABOUT_RUN}
Under mpirun the ranks share the episodes, and the result is the same. A policy that adapts to a
task gets a trial of several episodes in place of each, on a held-out task, and the last counts."""


def main(arguments: list[str]) -> int:
    """Run `mpirl eval` with these command-line arguments, and return the exit status."""
    args = _parser().parse_args(arguments)
    from mpirl.envs.quiet import stdout_to_stderr
    from mpirl.mpi.world import get_world

    with stdout_to_stderr():
        result = _evaluate(args)
        gc.collect()  # a simulator may print as it is destroyed
    if get_world().rank == 0:
        print(json.dumps(result, default=repr) if args.json else _as_text(result))
    return 0


def _evaluate(args: argparse.Namespace) -> dict[str, Any]:
    """Play the test episodes, split over the ranks, and summarize their scores. Collective."""
    import torch

    from mpirl.envs.stepping import FlatEnv
    from mpirl.memory import reserve_test_episodes
    from mpirl.mpi.faults import together
    from mpirl.mpi.world import get_world
    from mpirl.rollout.episodes import EpisodeCap
    from mpirl.rollout.evaluation import Tester

    torch.set_num_threads(1)  # so that rounding does not depend on the number of ranks
    world = get_world()
    with ExitStack() as cleanup:
        with together(world):
            reserve_test_episodes(args.episodes, "episodes")
            policy = load_named_policy(args)
            task = Task.of(args).for_policy(policy)
            env = FlatEnv(cleanup.enter_context(task.make()), "an episode")
            require_fit(policy, env, task.env)
        env = env.with_layout(policy.layout)
        cap = EpisodeCap(env.env, task.max_steps)
        episodes = Tester(env, args.seed, cap).trials(policy, args.episodes, world)
    result = {"env": task.env, "env_kwargs": task.kwargs, "seed": args.seed} | _summary(episodes)
    if result["cut"] and world.rank == 0:
        print(f"{result['cut']} of the episodes were {cap.explain('max_steps')}", file=sys.stderr)
    return result


def _parser() -> Parser:
    parser = Parser("eval", _DESCRIPTION)
    add_run_argument(parser)
    add = parser.add_argument
    add(
        "--episodes",
        type=number(int, 1, 10**6),
        default=100,
        metavar="N",
        help="the number of episodes to evaluate the policy on, over all ranks; by default 100",
    )
    add_task_flags(parser)
    add_consent_flag(parser)
    add(
        "--json",
        action="store_true",
        help="print the result as one JSON object, with every episode's scores",
    )
    return parser


def _summary(episodes: list[dict[str, float]]) -> dict[str, Any]:
    returns, lengths = ([scores[key] for scores in episodes] for key in ("return", "length"))
    reported = any("success_rate" in scores for scores in episodes)
    # As in training: an episode that does not report success, when others do, has failed.
    successes = [scores.get("success_rate", 0.0) for scores in episodes] if reported else None
    adapting = [key for key in episodes[0] if key.startswith("return_")]
    by_episode = [fmean(scores[key] for scores in episodes) for key in adapting]
    return ({"adaptation": by_episode} if adapting else {}) | {
        "episodes": len(episodes),
        "return": fmean(returns),
        "return_std": pstdev(returns),
        "length": fmean(lengths),
        "success_rate": successes and fmean(successes),
        "cut": sum("cut_rate" in scores for scores in episodes),
        "returns": returns,
        "lengths": lengths,
        "successes": successes,
    }


def _as_text(result: dict[str, Any]) -> str:
    returns = result["returns"]
    spread = f"std {result['return_std']:.3g}, from {min(returns):.5g} to {max(returns):.5g}"
    lines = [
        f"{result['episodes']} episodes of {result['env']}, seed {result['seed']}",
        f"  return        {result['return']:.5g} ({spread})",
        f"  length        {result['length']:.5g}",
    ]
    if "adaptation" in result:
        lines.append(f"  while adapting {', '.join(f'{r:.5g}' for r in result['adaptation'])}")
    if result["successes"]:
        lines.append(f"  success rate  {result['success_rate']:.4g}")
    return "\n".join(lines)
