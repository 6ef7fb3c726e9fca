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
    """A mirror symmetry of a task: how it changes observations, goals and actions.

    Its lists hold indices, counted from 0.
    """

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
    """Settings of data augmentation by the mirror symmetries of a task."""

    mirrors: list[Mirror] = setting(
        [],
        "Mirror symmetries of the task for data augmentation, as a JSON list. Each one reflects a "
        "random half of the samples in a batch.",
    )


@dataclass(frozen=True, kw_only=True)
class HindsightSettings(SettingsGroup):
    """Settings of hindsight experience replay, which relabels samples with achieved goals."""

    replay_strategy: Strategy = setting(
        "none",
        "Where hindsight replay (HER) takes a sample's new goal from: a later state of its episode "
        "(future), the last one (final) or any one (episode). none turns hindsight off.",
    )
    replay_k: NonNegative = setting(
        4.0,
        "The ratio k of relabelled to original samples in hindsight replay: a sample gets a new "
        "goal with probability k/(k+1).",
        only_with=_HINDSIGHT,
    )
    moving_share: Share = setting(
        0.0,
        "In hindsight replay, the fraction of each batch that is drawn only from steps after which "
        "the achieved goal, such as an object's position, still changes within the episode.",
        only_with=(_HINDSIGHT, NOT_PRIORITIZED),
    )
    other_goal_share: Share = setting(
        0.0,
        "In hindsight replay, the fraction of relabelled samples that get the desired goal of a "
        "random episode, in place of a goal that was achieved.",
        only_with=_RELABELLING,
    )
    frontier_share: Share = setting(
        0.0,
        "In hindsight replay, the fraction of each batch that is drawn from steps leading up to "
        "the achieved goals nearest to desired ones, relabelled with those achieved goals.",
        only_with=(_HINDSIGHT, NOT_PRIORITIZED),
    )
    goal_noise: NonNegative | list[NonNegative] = setting(
        0.0,
        "Standard deviation of the Gaussian noise added to hindsight goals, in the goals' units: "
        "one number, or a list of one for each value of a goal.",
        only_with=(
            *_RELABELLING,
            Condition("other_goal_share below 1", lambda s: s.other_goal_share < 1),
        ),
    )
    progress_reward: NonNegative | list[NonNegative] = setting(
        0.0,
        "In hindsight replay, an extra reward for each unit of distance by which a step brings the "
        "achieved goal nearer to the desired one. It is one number, or a list with a weight for "
        "each value of a goal.",
        only_with=_HINDSIGHT,
    )


@dataclass(frozen=True, kw_only=True)
class PrioritySettings(SettingsGroup):
    """Settings of prioritized experience replay (Schaul et al. 2016)."""

    prioritized_replay: bool = setting(
        False,
        "Use prioritized replay: draw transitions in proportion to (|TD error| + eps)^alpha, and "
        "correct the loss by importance weights.",
    )
    prioritized_replay_alpha: Share = setting(
        0.6,
        "The exponent alpha in prioritized replay's priority, (|TD error| + eps)^alpha. With 0, "
        "draws are uniform.",
        only_with=_PRIORITIZED,
    )
    prioritized_replay_eps: Positive = setting(
        1e-3,
        "The constant eps in prioritized replay's priority, (|TD error| + eps)^alpha, which gives "
        "every transition a chance to be drawn.",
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
