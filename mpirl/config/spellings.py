"""Every name under which a setting can be given, and how it translates to the stored one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Protocol, get_type_hints

from annotated_types import Interval

from mpirl.settings import Count, NonNegative, Positive, PositiveCount, Settings

RATE = "updates_per_step"  # the one per-worker setting that grows with the number of workers


class Context(Protocol):
    """What a translation may depend on."""

    ranks: int

    @property
    def time_limit(self) -> int: ...

    def __getitem__(self, name: str) -> Any: ...

    def divide(self, what: str, total: int, parts: int) -> int: ...

    def per_rank(self, name: str) -> int: ...


Translation = Callable[[Any, Context], Any]


@dataclass(frozen=True)
class Spelling:
    name: str
    stores: tuple[str, ...]
    hint: Any
    translate: Translation = lambda value, _: value
    help: str = ""


def totalled(name: str, value: float, workers: int) -> float:
    """A per-worker setting, stated for the whole job."""
    return value / workers if name == RATE else value * workers


def _total(name: str, total_name: str, hint: Any) -> Spelling:
    def share(total: Any, run: Context) -> float:
        if name == RATE:
            return total * run["workers"]
        return run.divide(total_name, total, run["workers"])

    return Spelling(total_name, (name,), hint, share)


def _file_or_none(path: str | None, _: Context) -> str | None:
    return None if path == "none" else path


def _per_cycle(updates: int, run: Context) -> float:
    return updates / run["cycle_steps"]


def _cycles(count: int, run: Context) -> int:
    return count * run["cycle_steps"]


def _rollouts(count: int, run: Context) -> int:
    return count * run["nsteps"]


_RENAMED = {
    "num_hidden": "hidden",
    "num_layers": "layers",
    "pi_lr": "actor_lr",
    "Q_lr": "critic_lr",
    "target_network_update_freq": "target_interval",
    "learning_starts": "start_steps",
    "timesteps_per_batch": "nsteps",
    "clip_norm": "grad_clip",
    "nb_rollout_steps": "cycle_steps",
}
_TRANSLATED = (
    Spelling("lr", ("actor_lr", "critic_lr"), Positive, help="Both learning rates."),
    Spelling("lr", ("critic_lr",), Positive, help="The same as --critic_lr."),
    Spelling(
        "demo_batch_size",
        ("demo_share",),
        PositiveCount,
        lambda rows, run: rows / run.per_rank("batch_size"),
        "demo_share, in samples of batch_size.",
    ),
    Spelling(
        "hindsight",
        ("replay_strategy",),
        bool,
        lambda on, _: "future" if on else "none",
        "Short for --replay_strategy=future.",
    ),
    Spelling(
        "polyak",
        ("tau",),
        Annotated[float, Interval(ge=0, lt=1)],
        lambda kept, _: round(1 - kept, 12),
        "1 - tau.",
    ),
    Spelling(
        "num_env",
        ("workers",),
        PositiveCount,
        lambda count, run: count * run.ranks,
        "Workers per rank, which share its num_timesteps, batch_size and buffer_size.",
    ),
    Spelling(
        "rollout_batch_size",
        ("cycle_steps",),
        PositiveCount,
        lambda episodes, run: episodes * run.time_limit,
        "cycle_steps, in episodes.",
    ),
    Spelling("log_interval", ("epoch_steps",), PositiveCount, _rollouts, "Rollouts per epoch."),
    Spelling("n_batches", (RATE,), Count, _per_cycle, "Updates per cycle."),
    Spelling("nb_train_steps", (RATE,), Count, _per_cycle, "Updates per cycle."),
    Spelling("n_cycles", ("epoch_steps",), PositiveCount, _cycles, "Cycles per epoch."),
    Spelling("nb_epoch_cycles", ("epoch_steps",), PositiveCount, _cycles, "Cycles per epoch."),
)
# The settings that a translation reads, besides those that it stores.
_NEEDS = {
    "log_interval": ["nsteps"],
    "n_cycles": ["cycle_steps"],
    "nb_epoch_cycles": ["cycle_steps"],
}
# What baselines means by a cycle, where a flag counts in cycles and none says how long they are.
IMPLIED_CYCLE = {
    "n_batches": {"rollout_batch_size": 1},
    "n_cycles": {"rollout_batch_size": 1},
    "nb_train_steps": {"cycle_steps": 100},
    "nb_epoch_cycles": {"cycle_steps": 100},
}
SHARED_BY_NUM_ENV = ("num_timesteps", "batch_size", "buffer_size")

# Values that are worked out from the rest of the run.
FORMULAS: dict[tuple[str, str], Translation] = {
    ("gamma", "1-1/T"): lambda _, run: 1 - 1 / run.time_limit,
    ("target_interval", "cycle"): lambda _, run: max(
        1, math.floor(run[RATE] * run["cycle_steps"] + 0.5)
    ),
}

# baselines' flags without a meaning here: the values that ask for nothing, and the reason.
NOT_SUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "network": (("mlp",), "the only network is mlp; set its size with --hidden and --layers"),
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


def spellings_of(algorithm: type[Settings]) -> dict[str, Spelling]:
    declared = get_type_hints(algorithm, include_extras=True)
    hints = {setting.name: declared[setting.name] for setting in fields(algorithm)}
    found = []
    for setting in fields(algorithm):
        name, hint = setting.name, hints[setting.name]
        is_input = setting.metadata.get("path") and not setting.metadata.get("may_change_on_resume")
        found.append(
            Spelling(name, (name,), hint, _file_or_none if is_input else Spelling.translate)
        )
        if total_name := setting.metadata.get("total"):
            found.append(_total(name, total_name, NonNegative if name == RATE else hint))
    renamed = (
        Spelling(old, (new,), hints.get(new), help=f"The same as --{new}.")
        for old, new in _RENAMED.items()
    )
    others = [
        s for s in (*renamed, *_TRANSLATED) if {*s.stores, *_NEEDS.get(s.name, ())} <= hints.keys()
    ]
    # Of two with one name, the algorithm's own setting wins, or else the earlier translation.
    return {spelling.name: spelling for spelling in (*reversed(others), *found)}
