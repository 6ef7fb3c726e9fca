"""The settings of the networks, and of how observations become their inputs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Len

from mpirl.settings import Condition, Count, Layers, NonNegative, Positive, Settings, Width, setting

NetworkSource = str | Callable[..., Any]  # a built-in name, module:factory, or the factory itself
Widths = Annotated[tuple[Width, ...], Len(1, 32)]
LAYER_NORM, BATCH_NORM = "layer_norm", "batch_norm"
RECURRENT_CELLS = {"lstm": "lstm", "gru": "gru", "cnn_lstm": "lstm"}  # by the network's name
ENCODING_NAMES = ("cnn", *RECURRENT_CELLS)  # they put an encoder in front of the MLP
MLP_NAMES = ("mlp", "auto", *ENCODING_NAMES)
NETWORK_SOURCES = ("network", "actor_network", "critic_network", "encoder")  # may name a factory

_NORMALIZING = Condition("normalize_observations", lambda s: s.normalize_observations)


def importable_name(function: Any) -> str | None:
    """Return the module:name under which a function or a class can be imported, if there is one."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}:{name}" if found is function else None


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    """Settings of the networks' hidden layers and of their optimizers."""

    hidden: Width | Widths = setting(
        256,
        "Width of the networks' hidden layers, or a list of one width each, such as [400,300].",
    )
    layers: Layers = setting(
        2,
        "Number of hidden layers in each network.",
        only_with=Condition("one number for hidden", lambda s: isinstance(s.hidden, int)),
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        "How the learning rates decay during training: linear falls to 0 in a straight line, and "
        "cosine along half a cosine wave. Curiosity models and pre-training keep their own rates.",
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

    @property
    def hidden_sizes(self) -> list[int]:
        """The width of each hidden layer."""
        return [self.hidden] * self.layers if isinstance(self.hidden, int) else list(self.hidden)


@dataclass(frozen=True, kw_only=True)
class ArchitectureSettings(NetworkSettings):
    """Settings that choose the networks of the actor and the critics."""

    network: NetworkSource = setting(
        "mlp",
        "The architecture of the actor and the critics: mlp, layer_norm (an MLP with LayerNorm in "
        "its hidden layers), or module:factory for your own. In ppo and a2c, lstm and gru add a "
        "memory. baselines' cnn and cnn_lstm are mlp and lstm with --encoder=cnn.",
        only_with=Condition(
            "actor_network or critic_network unset",
            lambda s: None in (s.actor_network, s.critic_network) or s.network in ENCODING_NAMES,
        ),
    )
    actor_network: NetworkSource | None = setting(
        None, "The actor's architecture, in place of the one that --network names."
    )
    critic_network: NetworkSource | None = setting(
        None,
        "Each critic's architecture, in place of the one that --network names. Off-policy critics "
        "may also be batch_norm, an MLP with batch normalization in its hidden layers.",
    )
    network_kwargs: dict[str, Any] = setting(
        {},
        "Keyword arguments, as JSON, for the functions that build the actor's and critics' "
        "networks. The built-in layer_norm and batch_norm take `dropout`, a probability.",
        only_with=Condition(
            "a network other than mlp",
            lambda s: any(
                (own or s.network) not in MLP_NAMES for own in (s.actor_network, s.critic_network)
            ),
        ),
    )
    encoder: NetworkSource = setting(
        "auto",
        "What turns an observation into the features that the actor and the critics get. auto: "
        "convolutions for each image in it. cnn: the same, and there must be one. flat: nothing. "
        "pixels: convolutions only if it is one uint8 image, which is then not standardized. Or "
        "module:factory for your own.",
    )
    encoder_kwargs: dict[str, Any] = setting(
        {},
        "Keyword arguments, as JSON, for the function that builds your own encoder.",
        only_with=Condition(
            "an encoder of your own", lambda s: ":" in str(s.encoder) or callable(s.encoder)
        ),
    )

    @classmethod
    def encoder_for(cls, encoder: NetworkSource, network: NetworkSource) -> NetworkSource:
        """Return the encoder that the settings `encoder` and `network` choose together."""
        return "cnn" if encoder == "auto" and network in ("cnn", "cnn_lstm") else encoder


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """Settings of how observations are normalized and clipped before they enter the networks."""

    normalize_observations: bool = setting(
        True, "Standardize observations by their running mean and standard deviation."
    )
    norm_eps: Positive | None = setting(
        None,
        "Lower bound on the standard deviation by which observations are normalized, in their own "
        "units. Unless given there is none, and a value that has never varied is ignored.",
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
    goal_quaternion: Count | None = setting(
        None,
        "The index in a goal at which a unit quaternion begins. For those four values, the "
        "networks get the rotation from the achieved to the desired goal, and not a difference.",
        only_with=Condition("relative_goals", lambda s: s.relative_goals),
    )
    observe_achieved_goal: bool = setting(
        True, "On a task with goals, include the achieved goal in the networks' inputs."
    )
    observation_origin: list[float] | None = setting(
        None,
        "A flat observation that is subtracted from every observation before it is rounded to "
        "float32. Unless given: a typical one if values are so far from 0 that they would lose "
        "their variation, as map coordinates do.",
    )
