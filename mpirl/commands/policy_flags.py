"""The command-line arguments that name a saved policy and the environment to run it in."""

import argparse
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mpirl.commands.local_imports import allow_local_imports
from mpirl.commands.parser import Parser, number, user_path
from mpirl.errors import UsageError

if TYPE_CHECKING:
    from mpirl.envs.boundary import Boundary
    from mpirl.envs.stepping import FlatEnv
    from mpirl.policy.policy import Policy

ABOUT_RUN = (
    "RUN is a run folder, for its best policy, or a policy file such as RUN/policy_latest.pt."
)
# A run's best policy was chosen on the episodes of the run's own seed, which would flatter it.
FRESH_SEED = 1_000_000


def add_task_flags(parser: Parser) -> None:
    """Add the flags that choose the environment and its episodes. `Task.of` reads them."""
    add = parser.add_argument
    add(
        "--env",
        metavar="ID",
        help="the environment to play in, as a gymnasium id or module:factory; "
        "by default the one that the policy was trained in",
    )
    add(
        "--env_kwargs",
        default="{}",
        metavar="JSON",
        help="keyword arguments for making the environment, as a JSON object",
    )
    add(
        "--seed",
        type=number(int, 0, 2**53),
        default=FRESH_SEED,
        help=f"the seed of the episodes; by default {FRESH_SEED}. With the run's own seed, they "
        "are the episodes on which the run was tested",
    )
    add(
        "--max_steps",
        type=number(int, 1, 10**9),
        metavar="N",
        help="cut each episode off after N steps; by default as in the tests during training",
    )


@dataclass(frozen=True)
class Task:
    """The environment in which a command runs a policy, with its episodes' seed and step limit."""

    env: str
    kwargs: dict[str, Any]
    max_steps: int | None
    seed: int
    live_normalizers: bool = False  # see `make_env`
    action_masks: bool = True

    def make(self, **more_kwargs: Any) -> "Boundary":
        """Make the environment, seeded like the test environment of a run with this seed."""
        from mpirl.envs.making import make_env
        from mpirl.rollout.seeding import FIRST_INSTANCE, constructor_seed

        seed = constructor_seed(self.seed, FIRST_INSTANCE)
        kwargs = self.kwargs | more_kwargs
        options = {"live_normalizers": self.live_normalizers, "action_masks": self.action_masks}
        return make_env(self.env, kwargs, seed, **options)

    def for_policy(self, policy: "Policy | None") -> "Task":
        """Return this task without action masks, if there is a policy that was trained without."""
        return (
            self if policy is None else replace(self, action_masks=policy.layout.mask is not None)
        )

    @classmethod
    def of(cls, asked: argparse.Namespace) -> "Task":
        """Return the environment in which a saved run was tested, unless the flags name another."""
        from mpirl.config.files import NOT_SAVED, PARAMS, has_live_normalizers, read_config
        from mpirl.config.options import check_value

        allow_local_imports()
        kwargs = check_value("env_kwargs", asked.env_kwargs, dict[str, Any])
        params: dict[str, Any] = {}
        if asked.run is not None:
            file = (asked.run if asked.run.is_dir() else asked.run.parent) / PARAMS
            params = read_config(file) if file.exists() else {}
        if asked.env not in (None, params.get("env")):
            return cls(asked.env, kwargs, asked.max_steps, asked.seed)
        if "env" not in params:
            raise UsageError(f"no {PARAMS} says where {asked.run} was trained: name an --env")
        if params["env"].startswith("__main__:") or "<" in params["env"]:
            raise UsageError(f"{params['env']} cannot be imported: name it as --env=module:factory")
        kwargs = params.get("env_kwargs", {}) | params.get("eval_env_kwargs", {}) | kwargs
        if lost := [name for name, value in kwargs.items() if NOT_SAVED in repr(value)]:
            raise UsageError(f"{PARAMS} could not hold {lost[0]}: give it in --env_kwargs")
        max_steps = asked.max_steps or params.get("max_test_steps")
        return cls(params["env"], kwargs, max_steps, asked.seed, has_live_normalizers(file.parent))


def add_run_argument(parser: Parser, **options: Any) -> None:
    """Add the argument RUN, which names a run folder or a policy file."""
    parser.add_argument("run", type=user_path, metavar="RUN", **options)


def add_consent_flag(parser: Parser) -> None:
    """Add the flag --allow_import, which lets a policy file import the user's own network code."""
    parser.add_argument(
        "--allow_import",
        action="store_true",
        help="let a policy file import the Python module that defines its custom network; "
        "this runs that module's code",
    )


def load_named_policy(args: argparse.Namespace) -> "Policy":
    """Load the policy that the argument RUN names. Only --allow_import lets it import code."""
    from mpirl.policy.loading import load_policy

    if args.allow_import:
        allow_local_imports()
    return load_policy(args.run, allow_import=args.allow_import)


def require_fit(policy: "Policy", env: "FlatEnv", name: str) -> None:
    """Refuse an environment, called `name`, whose observations or actions are not the policy's."""

    def inputs(layout: Any) -> list[Any]:
        return [(leaf.path, leaf.shape, leaf.classes, leaf.first_class) for leaf in layout.leaves]

    def shapes(layout: Any) -> str:
        return ", ".join(
            f"{'.'.join(map(str, leaf.path))}{list(leaf.shape)}" for leaf in layout.leaves
        )

    ours, theirs = policy.layout, env.layout
    if inputs(ours) not in (inputs(theirs), inputs(theirs.for_hindsight(goals_are_stacked=False))):
        raise UsageError(
            f"the policy does not fit {name}: it observes {shapes(ours)}, "
            f"and the environment gives {shapes(theirs)}"
        )
    if str(policy.actions) != str(env.actions):
        raise UsageError(
            f"the policy does not fit {name}: it gives {policy.actions}, "
            f"and the environment takes {env.actions}"
        )
