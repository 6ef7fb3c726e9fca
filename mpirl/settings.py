"""The settings that algorithms share. Flags, keywords and `params.json` all derive from them."""

from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from annotated_types import Ge, Gt, Interval, Len
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

T = TypeVar("T")

MAX_COUNT = 10**15
Count = Annotated[int, Interval(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[int, Interval(ge=1, le=MAX_COUNT)]
TwoOrMore = Annotated[int, Interval(ge=2, le=MAX_COUNT)]
Width = Annotated[int, Interval(ge=1, le=8192)]
Layers = Annotated[int, Interval(ge=1, le=32)]
Share = Annotated[float, Interval(ge=0, le=1)]
PositiveShare = Annotated[float, Interval(gt=0, le=1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Strategy = Literal["future", "final", "episode", "none"]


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


@dataclass(frozen=True)
class Condition:
    """When a setting has an effect. Otherwise, to change it is refused."""

    text: str
    holds: Callable[[Any], bool]


def setting(
    default: T,
    help: str,
    *,
    total: str | None = None,
    free: bool = False,
    path: bool = False,
    only_with: Condition | None = None,
) -> T:
    """Declare a field of a settings dataclass.

    `total` makes it count per worker and names the flag for the sum over workers. Its default is
    that sum. `free` marks a setting that does not alter the experiment, so a resume may change it.
    A `path` is made absolute, since a resume may start in another directory.
    """
    metadata = {"help": help, "total": total, "free": free, "path": path, "only_with": only_with}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings of every run."""

    alg: str = setting("her", "The algorithm: a name, or module:Class for your own.")
    env: str | Callable[..., Any] = setting(
        "Pendulum-v1", "A gymnasium id, module:Id-v0 or module:factory."
    )
    env_kwargs: dict[str, Any] = setting({}, "Keyword arguments of the environment, as JSON.")
    eval_env_kwargs: dict[str, Any] = setting({}, "What differs from env_kwargs in test episodes.")
    seed: Annotated[int, Ge(0)] = setting(0, "Seeds every random stream of the run.")
    workers: Annotated[int, Interval(ge=1, le=4096)] = setting(
        1, "Environments, each with a buffer and a random stream. One per rank unless given."
    )
    num_timesteps: Count = setting(
        1_000_000, "Environment steps to take.", total="total_timesteps", free=True
    )
    epoch_steps: PositiveCount = setting(
        5000, "Steps between evaluations and log rows.", total="total_epoch_steps"
    )
    n_test_rollouts: Count = setting(
        10, "Noise-free test episodes per evaluation.", total="total_test_rollouts"
    )
    max_test_steps: PositiveCount | None = setting(
        None, "Cap on a test episode's length. Unless given: the time limit, or 1000 without one."
    )
    info_keywords: tuple[str, ...] = setting((), "Fields of `info` to log, separated by commas.")

    preset: str | None = setting(
        None, "A named recipe, or `none`. Unless given: the one made for the environment."
    )
    config: str | None = setting(
        None, "A TOML file of settings, or a params.json.", free=True, path=True
    )
    log_path: str | None = setting(
        None,
        "The run folder. Unless given: $OPENAI_LOGDIR, or a new temporary one.",
        free=True,
        path=True,
    )
    resume: bool = setting(False, "Continue the run in log_path, or start it.", free=True)
    init_from: str | None = setting(
        None,
        "A run to fork: take its settings and whatever of its state fits.",
        free=True,
        path=True,
    )
    load_path: str | None = setting(
        None, "A policy file that the actor starts from.", free=True, path=True
    )
    save_path: str | None = setting(
        None, "A file that gets the final policy too.", free=True, path=True
    )
    policy_save_interval: Count = setting(
        0, "Keep policy_<epoch>.pt every so many epochs; 0 keeps none.", free=True
    )
    save_plot: bool = setting(True, "Draw progress.png when the run ends.", free=True)
    save_video_interval: Count = setting(
        0, "Record the policy in videos/ every so many steps of a worker; 0 never.", free=True
    )
    save_video_length: Annotated[int, Interval(ge=1, le=100_000)] = setting(
        200, "Steps in each of those videos.", free=True
    )
    play: bool = setting(False, "After training, show the policy and print returns.", free=True)
    play_episodes: PositiveCount = setting(10, "Episodes that --play shows.", free=True)

    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto", "Of hidden layers in updates. auto: bf16 if every rank has it.", free=True
    )
    kernels: Literal["auto", "avx512", "avx2", "torch"] = setting(
        "auto", "What computes the networks. auto: the fastest that every rank has.", free=True
    )
    device: Literal["cpu", "cuda"] = setting(
        "cpu", "Where the networks live. cuda: a GPU per local rank.", free=True
    )
    checkpoint_seconds: NonNegative = setting(
        300.0, "Time between checkpoints; 0 saves only when the run stops or ends.", free=True
    )
    stall_seconds: NonNegative = setting(
        600.0, "End the job when no rank advances for this long; 0 never does.", free=True
    )
    max_seconds: Positive | None = setting(
        None, "Checkpoint and exit with status 75 after this long.", free=True
    )

    def __init_subclass__(cls) -> None:
        """Let `gamma = 0.9` in a subclass change a default, and keep the type and the help."""
        hints = get_type_hints(cls, include_extras=True)
        for inherited in fields(cls):
            value = vars(cls).get(inherited.name, inherited)
            if not isinstance(value, Field):
                cls.__annotations__[inherited.name] = hints[inherited.name]
                setattr(cls, inherited.name, setting(value, **{"help": "", **inherited.metadata}))

    def stages(self, job: Any) -> Sequence[Any]:
        """The algorithm's stages, in order, given the `Job`. No collective may happen here."""
        raise NotImplementedError


_NORMALIZING = Condition("normalize_observations", lambda s: s.normalize_observations)
_HINDSIGHT = Condition("hindsight", lambda s: s.replay_strategy != "none")


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(Settings):
    """Settings of the algorithms that learn from a replay buffer."""

    batch_size: Annotated[int, Interval(ge=1, le=10**6)] = setting(
        256, "Samples in each update.", total="total_batch_size"
    )
    buffer_size: PositiveCount = setting(1_000_000, "Transitions kept.", total="total_buffer_size")
    start_steps: Count = setting(
        1000, "Steps of uniform actions before the first update.", total="total_start_steps"
    )
    cycle_steps: PositiveCount = setting(
        48, "Steps between two blocks of updates.", total="total_cycle_steps"
    )
    updates_per_step: Annotated[float, Interval(ge=0, le=10**5)] = setting(
        1.0, "Updates for each step; may be fractional.", total="total_updates_per_step"
    )
    noise_repeat: PositiveCount = setting(1, "Steps for which exploration keeps its random draws.")

    hidden: Width = setting(256, "Width of the hidden layers.")
    layers: Layers = setting(2, "Number of hidden layers.")
    gamma: Share = setting(0.99, "Discount per step. `1-1/T` takes it from the time limit T.")
    actor_lr: Positive = setting(1e-3, "The actor's learning rate.")
    critic_lr: Positive = setting(1e-3, "The critics' learning rate.")
    tau: PositiveShare = setting(0.005, "Share of the way that a target network moves.")
    grad_clip: Positive | None = setting(None, "Largest norm of a rank's gradient.")
    weight_decay: NonNegative = setting(0.0, "L2 penalty on the networks, added inside Adam.")

    reward_scale: Positive = setting(1.0, "Multiplies the rewards in updates, not in the log.")
    normalize_rewards: bool = setting(False, "Divide rewards by their running root mean square.")
    normalize_observations: bool = setting(True, "Standardize inputs by running statistics.")
    norm_eps: Positive = setting(
        1e-4, "Floor on the standard deviation of an input.", only_with=_NORMALIZING
    )
    norm_clip: Positive = setting(10.0, "Clip on standardized inputs.", only_with=_NORMALIZING)
    clip_obs: Positive | None = setting(None, "Clip on raw observations and goals.")
    mirrors: list[Mirror] = setting([], "Symmetries of the task, as JSON, that reflect samples.")

    replay_strategy: Strategy = setting("none", "Where in the episode hindsight goals come from.")
    replay_k: NonNegative = setting(
        4.0, "Relabel a sample with probability k/(k+1).", only_with=_HINDSIGHT
    )
    moving_share: Share = setting(
        0.0,
        "Share of a batch drawn from steps after which the achieved goal still moves.",
        only_with=_HINDSIGHT,
    )
    other_goal_share: Share = setting(
        0.0, "Share of the new goals that are desired goals of any episode.", only_with=_HINDSIGHT
    )
    frontier_share: Share = setting(
        0.0,
        "Share of a batch that leads up to the achieved goals nearest to desired ones.",
        only_with=_HINDSIGHT,
    )
    goal_noise: NonNegative = setting(
        0.0, "Deviation of the noise on new goals, in their own units.", only_with=_HINDSIGHT
    )
    relative_goals: bool = setting(False, "Feed the goal minus the achieved goal.")
    observe_achieved_goal: bool = setting(True, "Feed the achieved goal too.")
