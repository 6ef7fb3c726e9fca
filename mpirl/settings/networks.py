"""The settings of the networks, and of how observations become their inputs."""

from dataclasses import dataclass
from typing import Literal

from mpirl.settings import Condition, Layers, NonNegative, Positive, Settings, Width, setting

_NORMALIZING = Condition("normalize_observations", lambda s: s.normalize_observations)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    """Settings of the networks that learn by gradients."""

    hidden: Width = setting(256, "Width of the hidden layers.")
    layers: Layers = setting(2, "Number of hidden layers.")
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "How the learning rates change over the budget: linear falls to 0 in a straight line, and "
        "cosine along half a cosine wave. Curiosity and earlier stages keep their own rates.",
    )
    grad_clip: Positive | None = setting(
        None, "Clip the norm of each rank's gradient to this, before the ranks average them."
    )
    weight_decay: NonNegative = setting(
        0.0, "Weight of an L2 penalty on the networks' weights, added to their gradients."
    )
    decoupled_weight_decay: bool = setting(
        False,
        "Apply weight_decay as AdamW does: each step shrinks the weights by the learning rate "
        "times weight_decay, and the gradient gets no penalty.",
        only_with=Condition("weight_decay above 0", lambda s: s.weight_decay > 0),
    )


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """Settings of how observations become the inputs of the networks."""

    normalize_observations: bool = setting(
        True, "Standardize observations by their running mean and standard deviation."
    )
    norm_eps: Positive = setting(
        1e-4,
        "The least standard deviation that an observed value is divided by.",
        only_with=_NORMALIZING,
    )
    norm_clip: Positive = setting(
        10.0, "Clip standardized observations to plus or minus this.", only_with=_NORMALIZING
    )
    clip_obs: Positive | None = setting(
        None, "Clip raw observations and goals to plus or minus this."
    )
    relative_goals: bool = setting(
        False,
        "On a task with goals, give the networks the desired minus the achieved goal "
        "in place of the desired goal.",
    )
    observe_achieved_goal: bool = setting(
        True, "On a task with goals, give the networks the achieved goal as well."
    )
