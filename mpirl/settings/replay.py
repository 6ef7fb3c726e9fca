"""The settings of the algorithms that learn from a replay buffer."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from annotated_types import Interval, Len
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from mpirl.settings import (
    STEPPING,
    BatchSize,
    Condition,
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    PositiveShare,
    Share,
    setting,
)
from mpirl.settings.networks import InputSettings, NetworkSettings

Strategy = Literal["future", "final", "episode", "none"]

WITH_DEMOS = Condition("demo_file", lambda s: s.demo_file is not None)
_HINDSIGHT = Condition("hindsight", lambda s: s.replay_strategy != "none")
_EVEN = Condition("no prioritized_replay", lambda s: not s.prioritized_replay)
_HINDSIGHT_DRAWS = _HINDSIGHT, _EVEN
_NEW_GOALS = _HINDSIGHT, Condition("replay_k above 0", lambda s: s.replay_k > 0)
_PRIORITIZED = Condition("prioritized_replay", lambda s: s.prioritized_replay)
_UNEVEN = Condition("prioritized_replay_alpha above 0", lambda s: s.prioritized_replay_alpha > 0)
_ANNEALED = Condition("prioritized_replay_beta0 below 1", lambda s: s.prioritized_replay_beta0 < 1)


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
class Mirror(TypedDict, total=False):
    """A reflection that leaves the task as it is. Lists hold places, counted from 0."""

    sizes: Annotated[list[Count], Len(3, 3)]  # of the observation, goal and action that it is for
    plane: float
    positions: list[Count]  # of the observation, reflected in the plane
    vectors: list[Count]  # of the observation, negated
    swapped: list[Annotated[list[Count], Len(2, 2)]]  # of the observation, such as left and right
    goal: list[Count]  # reflected in the plane
    action: list[Count]  # negated
    swapped_actions: list[Annotated[list[Count], Len(2, 2)]]  # places, or Discrete actions from 0
    object_action: list[Count]  # negated, where an actuated object's action follows the robot's


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(NetworkSettings, InputSettings):
    """Settings of the algorithms that learn from a replay buffer."""

    batch_size: BatchSize = setting(256, "Samples in each update.", total="total_batch_size")
    buffer_size: PositiveCount = setting(
        1_000_000, "Transitions kept.", total="total_buffer_size", only_with=STEPPING
    )
    start_steps: Count = setting(
        1000,
        "Steps of uniform actions before the first update.",
        total="total_start_steps",
        only_with=STEPPING,
    )
    cycle_steps: PositiveCount = setting(
        48, "Steps between two blocks of updates.", total="total_cycle_steps", only_with=STEPPING
    )
    updates_per_step: Annotated[float, Interval(ge=0, le=10**5)] = setting(
        1.0,
        "Updates for each step; may be fractional.",
        total="total_updates_per_step",
        only_with=STEPPING,
    )
    noise_repeat: PositiveCount = setting(
        1, "Steps for which exploration keeps its random draws.", only_with=STEPPING
    )

    gamma: Share = setting(0.99, "Discount per step. `1-1/T` takes it from the time limit T.")
    critic_lr: Positive = setting(1e-3, "The critics' learning rate.")
    tau: PositiveShare = setting(0.005, "Share of the way that a target network moves.")
    n_step: Annotated[int, Interval(ge=1, le=1000)] = setting(
        1, "Steps of reward in a target, before it bootstraps."
    )

    reward_scale: Positive = setting(1.0, "Multiplies the rewards in updates, not in the log.")
    normalize_rewards: bool = setting(False, "Divide rewards by their running root mean square.")
    reward_transform: Literal["none", "clip", "log"] = setting(
        "none", "Comes before those two: clip to [-1, 1], or sign(r) log(1 + |r|)."
    )
    mirrors: list[Mirror] = setting([], "Symmetries of the task, as JSON, that reflect samples.")

    replay_strategy: Strategy = setting("none", "Where in the episode hindsight goals come from.")
    replay_k: NonNegative = setting(
        4.0, "Relabel a sample with probability k/(k+1).", only_with=_HINDSIGHT
    )
    moving_share: Share = setting(
        0.0,
        "Share of a batch drawn from steps after which the achieved goal still moves.",
        only_with=_HINDSIGHT_DRAWS,
    )
    other_goal_share: Share = setting(
        0.0, "Share of the new goals that are desired goals of any episode.", only_with=_NEW_GOALS
    )
    frontier_share: Share = setting(
        0.0,
        "Share of a batch that leads up to the achieved goals nearest to desired ones.",
        only_with=_HINDSIGHT_DRAWS,
    )
    goal_noise: NonNegative = setting(
        0.0,
        "Deviation of the noise on new goals, in their own units.",
        only_with=(
            *_NEW_GOALS,
            Condition("other_goal_share below 1", lambda s: s.other_goal_share < 1),
        ),
    )

    prioritized_replay: bool = setting(False, "Draw by p = (|TD error| + eps)^alpha, and reweigh.")
    prioritized_replay_alpha: Share = setting(0.6, "That exponent.", only_with=_PRIORITIZED)
    prioritized_replay_eps: Positive = setting(
        1e-3, "That bonus.", only_with=(_PRIORITIZED, _UNEVEN)
    )
    prioritized_replay_beta0: Share = setting(
        0.4, "Where the exponent of the weights starts.", only_with=(_PRIORITIZED, _UNEVEN)
    )
    prioritized_replay_beta_iters: PositiveCount = setting(
        200_000, "Updates in which it rises to 1.", only_with=(_PRIORITIZED, _UNEVEN, _ANNEALED)
    )

    demo_file: str | None = setting(None, "An episode file that batches draw on too.", path=True)
    num_demo: PositiveCount | None = setting(
        None, "Episodes of it to use. Unless given: all.", only_with=WITH_DEMOS
    )
    demo_share: PositiveShare = setting(
        0.125, "Their share of a batch.", only_with=(WITH_DEMOS, _EVEN)
    )
    demo_priority_bonus: Positive = setting(
        1.0, "Their prioritized_replay_eps.", only_with=(WITH_DEMOS, _PRIORITIZED, _UNEVEN)
    )


def _group(first: str, last: str) -> tuple[str, ...]:
    names = [declared.name for declared in fields(ReplaySettings)]
    return tuple(names[names.index(first) : names.index(last) + 1])


# For the algorithms that do without them.
HINDSIGHT = _group("mirrors", "goal_noise")
PRIORITIES = _group("prioritized_replay", "prioritized_replay_beta_iters")
DEMOS = _group("demo_file", "demo_priority_bonus")


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(ReplaySettings):
    """Settings of those with an actor and critics, for continuous actions."""

    actor_lr: Positive = setting(1e-3, "The actor's learning rate.")
