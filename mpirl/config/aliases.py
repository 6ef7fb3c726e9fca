"""The aliases under which settings can be given as flags, and how their values are converted.

A setting has its own name, may have a second one for the total over all workers, and may have
others from OpenAI baselines, such as `polyak` for 1 - `tau`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Protocol, get_type_hints

from annotated_types import Interval

from mpirl.settings import Count, NonNegative, Positive, PositiveCount, Settings

RATE = "updates_per_step"  # the one per-worker setting that grows with the number of workers
# baselines counts these per rank, so under --num_env the workers of a rank share them.
_SHARED_BY_NUM_ENV = ("num_timesteps", "batch_size", "buffer_size")
_VISIT = ("prior_steps", "posterior_context_steps", "posterior_steps")  # of PEARL, to one task


class RunValues(Protocol):
    """The interface through which a flag's conversion reads other settings and facts of the run."""

    @property
    def ranks(self) -> int:
        """The number of MPI ranks."""

    @property
    def num_env(self) -> int | None:
        """The number of workers per rank, if it was given as baselines' --num_env."""

    @property
    def time_limit(self) -> int:
        """The steps after which the environment truncates an episode."""

    def __getitem__(self, name: str) -> Any: ...


Translation = Callable[[Any, RunValues], Any]


@dataclass(frozen=True)
class DividedCount:
    """A count, such as a total batch size, that is divided into equal parts, rounding up.

    An alias returns it when it converts a total into a setting's value per worker.
    """

    name: str  # of the flag that gave the total
    total: int
    parts: int

    @property
    def each(self) -> int:
        """The total divided by the number of parts, rounded up."""
        return (self.total + self.parts - 1) // self.parts


def _unchanged(value: Any, _: RunValues) -> Any:
    return value


@dataclass(frozen=True)
class Alias:
    """A flag name that sets one or more settings, with the function that converts its value.

    A setting's own name is an alias too.
    """

    name: str
    stores: tuple[str, ...]  # the settings that get the translated value
    hint: Any  # the type of the value as it is given
    translate: Translation = _unchanged
    help: str = ""
    reads: tuple[str, ...] = ()  # other settings that `translate` needs


def total_of(name: str, value: float, workers: int) -> float:
    """Return the value for the whole job of a setting that has `value` per worker."""
    return value / workers if name == RATE else value * workers


def _total_alias(name: str, total_name: str, hint: Any) -> Alias:
    def per_worker(total: Any, run: RunValues) -> Any:
        if name == RATE:
            return total * run["workers"]
        return DividedCount(total_name, total, run["workers"])

    return Alias(total_name, (name,), NonNegative if name == RATE else hint, per_worker)


def _shared_by_num_env(name: str) -> Translation:
    return lambda count, run: DividedCount(name, count, run.num_env) if run.num_env else count


def _file_or_none(path: str | None, _: RunValues) -> str | None:
    return None if path == "none" else path


def _updates_per_cycle(name: str) -> Alias:
    return Alias(
        name,
        (RATE,),
        Count,
        lambda updates, run: updates / run["cycle_steps"],
        "Gradient updates in each cycle of collecting and learning. It sets updates_per_step.",
        reads=("cycle_steps",),
    )


def _cycles_per_epoch(name: str) -> Alias:
    return Alias(
        name,
        ("epoch_steps",),
        PositiveCount,
        lambda cycles, run: cycles * run["cycle_steps"],
        "Cycles of collecting and learning between two tests of the policy. It sets epoch_steps.",
        reads=("cycle_steps",),
    )


# baselines' names for settings that mean the same here.
_RENAMED = {
    "num_hidden": "hidden",
    "num_layers": "layers",
    "pi_lr": "actor_lr",
    "Q_lr": "critic_lr",
    "target_network_update_freq": "target_interval",
    "learning_starts": "start_steps",
    "timesteps_per_batch": "nsteps",
    "nlstm": "memory_units",
    "lrschedule": "lr_schedule",
    "clip_norm": "grad_clip",
    "nb_rollout_steps": "cycle_steps",
}
# Names whose value needs a translation. Of two with one name, the first that fits is used.
_TRANSLATED = (
    Alias(
        "lr",
        ("actor_lr", "critic_lr"),
        Positive,
        help="One learning rate for the actor and the critics. It sets actor_lr and critic_lr.",
    ),
    Alias("lr", ("critic_lr",), Positive, help="The Q-network's learning rate. It sets critic_lr."),
    Alias(
        "demo_batch_size",
        ("demo_share",),
        PositiveCount,
        lambda rows, run: rows / (run["batch_size"] * (run.num_env or 1)),
        "Number of samples in each batch that are drawn from demonstrations. It sets demo_share.",
    ),
    Alias(
        "hindsight",
        ("replay_strategy",),
        bool,
        lambda on, _: "future" if on else "none",
        "Turn on hindsight experience replay. It is short for --replay_strategy=future.",
    ),
    Alias(
        "polyak",
        ("tau",),
        Annotated[float, Interval(ge=0, lt=1)],
        lambda kept, _: round(1 - kept, 12),
        "Fraction of its weights that a target network keeps in each soft update. It sets tau to "
        "1 - polyak.",
    ),
    Alias(
        "num_env",
        ("workers",),
        PositiveCount,
        lambda count, run: count * run.ranks,
        "Environments (workers) on each MPI rank. As in baselines, num_timesteps, batch_size and "
        "buffer_size then count per rank.",
    ),
    Alias(
        "rollout_batch_size",
        ("cycle_steps",),
        PositiveCount,
        lambda episodes, run: episodes * run.time_limit,
        "Episodes that each worker collects between two blocks of updates. It sets cycle_steps to "
        "that many times the environment's time limit.",
    ),
    Alias(
        "log_interval",
        ("epoch_steps",),
        PositiveCount,
        lambda rollouts, run: rollouts * run["nsteps"],
        "On-policy rollouts between two rows of the progress log. It sets epoch_steps.",
        reads=("nsteps",),
    ),
    Alias(
        "tasks_per_cycle",
        ("cycle_steps",),
        PositiveCount,
        lambda tasks, run: math.ceil(tasks / run["workers"]) * sum(run[name] for name in _VISIT),
        "Tasks on which PEARL collects between two blocks of updates, over all workers. It sets "
        "cycle_steps to that many visits, rounded up to the same number for each worker.",
        reads=_VISIT,
    ),
    _updates_per_cycle("n_batches"),
    _updates_per_cycle("nb_train_steps"),
    _cycles_per_epoch("n_cycles"),
    _cycles_per_epoch("nb_epoch_cycles"),
)
# How long baselines makes a cycle, for the flags that count in cycles.
IMPLIED_CYCLE = {
    "n_batches": {"rollout_batch_size": 1},
    "n_cycles": {"rollout_batch_size": 1},
    "nb_train_steps": {"cycle_steps": 100},
    "nb_epoch_cycles": {"cycle_steps": 100},
}

# Texts that stand for a value which is worked out from the rest of the run, by setting and text.
FORMULAS: dict[tuple[str, str], Translation] = {
    ("gamma", "1-1/T"): lambda _, run: 1 - 1 / run.time_limit,
    ("target_interval", "cycle"): lambda _, run: max(
        1, math.floor(run[RATE] * run["cycle_steps"] + 0.5)
    ),
}

# baselines' flags that mpirl lacks: the values that are ignored, and why others are refused.
NOT_SUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "network": (("mlp",), "this algorithm's only network is mlp, sized by --hidden and --layers"),
    "network_class": ((), "it names TensorFlow code; write an algorithm with mpirl.extend"),
    "scope": ((), "it names TensorFlow variables"),
    "max_u": ((1,), "the bounds come from the environment's action space"),
    "env_type": ((), "the environment's id selects the preset; name another with --preset"),
    "gamestate": ((), "it belongs to retro games; pass such arguments in --env_kwargs"),
    "noise_type": ((), "the only noise is Gaussian, on the actions: see --noise_eps"),
    "critic_l2_reg": ((0,), "use --weight_decay, which acts on the actor too"),
    "normalize_returns": ((False,), "use --normalize_rewards"),
    "popart": ((False,), "use --normalize_rewards"),
    "nb_epochs": ((), "the budget counts steps: use --num_timesteps"),
    "nb_eval_steps": ((), "tests count episodes: use --n_test_rollouts"),
    "value_network": (("copy",), "the value network is always one of its own"),
    "save_interval": ((0,), "use --policy_save_interval, which counts epochs"),
    "exploration_fraction": ((), "use --total_exploration_steps"),
    "nsteps": ((), "it belongs to on-policy algorithms; the nearest setting is --cycle_steps"),
}


def aliases_of(algorithm: type[Settings]) -> dict[str, Alias]:
    """Return every name that `algorithm` accepts as a flag, its settings' own names included."""
    declared = get_type_hints(algorithm, include_extras=True)
    hints = {setting.name: declared[setting.name] for setting in fields(algorithm)}
    own = []
    for setting in fields(algorithm):
        name, about = setting.name, setting.metadata
        alias = Alias(name, (name,), hints[name])
        if name in _SHARED_BY_NUM_ENV:
            alias = replace(alias, translate=_shared_by_num_env(name))
        elif about.get("path") and not about.get("may_change_on_resume"):  # an input file
            alias = replace(alias, translate=_file_or_none)
        own.append(alias)
        if about.get("total"):
            own.append(_total_alias(name, about["total"], hints[name]))
    renamed = [
        Alias(old, (new,), hints.get(new), help=f"OpenAI baselines' name for --{new}.")
        for old, new in _RENAMED.items()
    ]
    aliases = {alias.name: alias for alias in own}
    for alias in (*_TRANSLATED, *renamed):
        if {*alias.stores, *alias.reads} <= hints.keys():
            aliases.setdefault(alias.name, alias)
    return aliases
