"""The settings of networks, and of what they see."""

from dataclasses import dataclass

from mpirl.settings import Condition, Layers, NonNegative, Positive, Settings, Width, setting

_NORMALIZING = Condition("normalize_observations", lambda s: s.normalize_observations)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    """Settings of the networks that learn by gradients."""

    hidden: Width = setting(256, "Width of the hidden layers.")
    layers: Layers = setting(2, "Number of hidden layers.")
    grad_clip: Positive | None = setting(None, "Largest norm of a rank's gradient.")
    weight_decay: NonNegative = setting(0.0, "L2 penalty on the networks, added inside Adam.")


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """Settings of a policy's inputs."""

    normalize_observations: bool = setting(True, "Standardize inputs by running statistics.")
    norm_eps: Positive = setting(
        1e-4, "Floor on the standard deviation of an input.", only_with=_NORMALIZING
    )
    norm_clip: Positive = setting(10.0, "Clip on standardized inputs.", only_with=_NORMALIZING)
    clip_obs: Positive | None = setting(None, "Clip on raw observations and goals.")
    relative_goals: bool = setting(False, "Feed the goal minus the achieved goal. It needs goals.")
    observe_achieved_goal: bool = setting(
        True, "Feed the achieved goal too. To turn it off needs goals."
    )
