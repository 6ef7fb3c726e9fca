"""The settings of how samples are drawn from a replay buffer: mirrors, hindsight and priorities."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Len
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from mpirl.settings import (
    Condition,
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    SettingsGroup,
    Share,
    setting,
)

Strategy = Literal["future", "final", "episode", "none"]
_IndexPair = Annotated[list[Count], Len(2, 2)]

_HINDSIGHT = Condition("hindsight", lambda s: s.replay_strategy != "none")
_RELABELLING = _HINDSIGHT, Condition("replay_k above 0", lambda s: s.replay_k > 0)
_PRIORITIZED = Condition("prioritized_replay", lambda s: s.prioritized_replay)
NOT_PRIORITIZED = Condition("no prioritized_replay", lambda s: not s.prioritized_replay)
PRIORITIES_DIFFER = (
    _PRIORITIZED,
    Condition("prioritized_replay_alpha above 0", lambda s: s.prioritized_replay_alpha > 0),
)
_ANNEALED = Condition("prioritized_replay_beta0 below 1", lambda s: s.prioritized_replay_beta0 < 1)


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
class Mirror(TypedDict, total=False):
    """A reflection that leaves the task unchanged. Its lists hold indices, counted from 0."""

    sizes: Annotated[list[Count], Len(3, 3)]  # of the observation, goal and action that it is for
    plane: float  # the coordinate at which the mirror stands
    positions: list[Count]  # entries of the observation that are reflected in the plane
    vectors: list[Count]  # entries of the observation that are negated
    swapped: list[_IndexPair]  # entries of the observation that trade places, as left and right do
    goal: list[Count]  # entries of the goal that are reflected in the plane
    action: list[Count]  # entries of the action that are negated
    swapped_actions: list[_IndexPair]  # entries of the action, or Discrete actions, to exchange
    object_action: list[Count]  # entries of an actuated object's action that are negated


@dataclass(frozen=True, kw_only=True)
class MirrorSettings(SettingsGroup):
    """Data augmentation by the symmetries of a task."""

    mirrors: list[Mirror] = setting(
        [],
        "Mirror symmetries of the task, as a JSON list. Each one reflects a random half of the "
        "samples in a batch.",
    )


@dataclass(frozen=True, kw_only=True)
class HindsightSettings(SettingsGroup):
    """Hindsight experience replay, which gives samples goals that were in fact achieved."""

    replay_strategy: Strategy = setting(
        "none",
        "Where hindsight takes a sample's new goal from: a later state of its episode (future), "
        "the last one (final) or any one (episode). none turns hindsight off.",
    )
    replay_k: NonNegative = setting(
        4.0,
        "Samples with a hindsight goal for each one that keeps its own: a sample gets a new goal "
        "with probability k/(k+1).",
        only_with=_HINDSIGHT,
    )
    moving_share: Share = setting(
        0.0,
        "Fraction of each batch that is drawn only from steps after which the achieved goal, such "
        "as an object's position, still changes within the episode.",
        only_with=(_HINDSIGHT, NOT_PRIORITIZED),
    )
    other_goal_share: Share = setting(
        0.0,
        "Fraction of the hindsight goals that are desired goals of random episodes, in place of "
        "goals that were achieved.",
        only_with=_RELABELLING,
    )
    frontier_share: Share = setting(
        0.0,
        "Fraction of each batch that replays the closest approaches: steps that lead up to the "
        "achieved goals nearest to desired ones, with those as their goals.",
        only_with=(_HINDSIGHT, NOT_PRIORITIZED),
    )
    goal_noise: NonNegative = setting(
        0.0,
        "Standard deviation of the Gaussian noise added to hindsight goals, in the goals' units.",
        only_with=(
            *_RELABELLING,
            Condition("other_goal_share below 1", lambda s: s.other_goal_share < 1),
        ),
    )


@dataclass(frozen=True, kw_only=True)
class PrioritySettings(SettingsGroup):
    """Prioritized experience replay (Schaul et al. 2016)."""

    prioritized_replay: bool = setting(
        False,
        "Draw transitions in proportion to their priority, (|TD error| + eps)^alpha, and correct "
        "the loss by importance weights.",
    )
    prioritized_replay_alpha: Share = setting(
        0.6,
        "The exponent alpha in the priority (|TD error| + eps)^alpha. With 0, draws are uniform.",
        only_with=_PRIORITIZED,
    )
    prioritized_replay_eps: Positive = setting(
        1e-3,
        "The constant eps in the priority (|TD error| + eps)^alpha, which gives every transition "
        "a chance to be drawn.",
        only_with=PRIORITIES_DIFFER,
    )
    prioritized_replay_beta0: Share = setting(
        0.4,
        "The first value of beta, the exponent of prioritized replay's importance weights. It "
        "rises to 1, which corrects the bias fully.",
        only_with=PRIORITIES_DIFFER,
    )
    prioritized_replay_beta_iters: PositiveCount = setting(
        200_000,
        "Updates over which beta, the exponent of prioritized replay's importance weights, rises "
        "to 1.",
        only_with=(*PRIORITIES_DIFFER, _ANNEALED),
    )
