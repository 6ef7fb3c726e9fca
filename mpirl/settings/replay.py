"""The settings of the algorithms that learn from a replay buffer."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from mpirl.settings import (
    STEPPING,
    BatchSize,
    Count,
    Positive,
    PositiveCount,
    PositiveShare,
    SettingsGroup,
    Share,
    setting,
)
from mpirl.settings.conditions import EnvCondition
from mpirl.settings.demonstrations import DemonstrationSettings
from mpirl.settings.networks import ArchitectureSettings, InputSettings
from mpirl.settings.sampling import HindsightSettings, MirrorSettings, PrioritySettings


@dataclass(frozen=True, kw_only=True)
class RewardSettings(SettingsGroup):
    """Settings that scale or transform replayed rewards. The log shows them unchanged."""

    reward_scale: Positive = setting(
        1.0,
        "A factor on the rewards that updates learn from. Logged returns are not scaled.",
        in_reward_units=True,
    )
    normalize_rewards: bool = setting(
        False,
        "Divide the rewards that updates learn from by the running root mean square of those that "
        "are not 0. A flag in the rewards' own units, such as reward_scale, turns this off "
        "unless it is given too.",
    )
    reward_transform: Literal["none", "clip", "log"] = setting(
        "none",
        "A function that is applied to each reward r before it is scaled or normalized: clip "
        "limits it to [-1, 1], and log gives sign(r) log(1 + |r|).",
    )


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(
    DemonstrationSettings,
    PrioritySettings,
    HindsightSettings,
    MirrorSettings,
    RewardSettings,
    ArchitectureSettings,
    InputSettings,
):
    """Settings of how an off-policy algorithm fills its replay buffer and trains its critics."""

    batch_size: BatchSize = setting(
        256, "Transitions in the batch of each gradient update.", total="total_batch_size"
    )
    buffer_size: PositiveCount = setting(
        1_000_000,
        "Capacity of the replay buffer, in transitions.",
        total="total_buffer_size",
        only_with=STEPPING,
    )
    start_steps: Count = setting(
        1000,
        "Environment steps with uniformly random actions, before the first update.",
        total="total_start_steps",
        only_with=STEPPING,
    )
    cycle_steps: PositiveCount = setting(
        48,
        "Environment steps in a cycle. Training alternates between collecting this many steps and "
        "taking the updates that are due for them.",
        total="total_cycle_steps",
        only_with=STEPPING,
    )
    updates_per_step: Annotated[float, Interval(ge=0, le=10**5)] = setting(
        1.0,
        "Gradient updates per environment step, which may be a fraction. total_updates_per_step "
        "counts the steps of all workers, so with W workers it is 1/W of the rate per worker.",
        total="total_updates_per_step",
        only_with=STEPPING,
    )
    noise_repeat: PositiveCount = setting(
        1,
        "Environment steps for which the same exploration noise is kept, before it is drawn again.",
        only_with=STEPPING,
    )
    gamma: Share = setting(
        0.99, "The discount factor. `1-1/T` derives it from the environment's time limit T."
    )
    critic_lr: Positive = setting(1e-3, "The learning rate of the critics, or Q-networks.")
    tau: PositiveShare = setting(
        0.005,
        "Fraction of the way that a target network moves towards its online network in each soft "
        "update. With 1, it becomes a copy.",
    )
    n_step: Annotated[int, Interval(ge=1, le=1000)] = setting(
        1, "Steps of reward that a critic's target sums before it bootstraps (n-step returns)."
    )
    random_shift: Count | None = setting(
        None,
        "The most pixels by which each replayed image is shifted at random, as an augmentation. "
        "Unless given: 4 for every 84 of its side if that has at least 32, and else 0.",
        only_with=EnvCondition("an image to encode", lambda job: bool(job.images)),
    )


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(ReplaySettings):
    """Settings of an off-policy actor-critic algorithm."""

    actor_lr: Positive = setting(1e-3, "The learning rate of the actor, or policy network.")
