"""The settings that algorithms share. Flags, keywords and `params.json` all derive from them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_type_hints

from annotated_types import Ge, Gt, Interval

from mpirl.settings.conditions import Condition as Condition
from mpirl.settings.conditions import Conditions

T = TypeVar("T")

MAX_COUNT = 10**15
Count = Annotated[int, Interval(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[int, Interval(ge=1, le=MAX_COUNT)]
TwoOrMore = Annotated[int, Interval(ge=2, le=MAX_COUNT)]
BatchSize = Annotated[int, Interval(ge=1, le=10**6)]
Width = Annotated[int, Interval(ge=1, le=8192)]
Layers = Annotated[int, Interval(ge=1, le=32)]
Share = Annotated[float, Interval(ge=0, le=1)]
PositiveShare = Annotated[float, Interval(gt=0, le=1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]

# The `env` of a run that has none, and takes its spaces from a dataset.
STAND_IN = "mpirl.datasets.matching:StandIn"

STEPPING = Condition("online training (no dataset)", lambda s: getattr(s, "dataset", None) is None)
_ENVIRONMENT = Condition("an environment (--env)", lambda s: s.env != STAND_IN)
_POLICY = Condition("an algorithm that learns a policy", lambda s: s.has_policy)
_PLAYABLE = _POLICY, _ENVIRONMENT


@dataclass(frozen=True)
class RunOf:
    """Marks a setting that names a run of `alg`, from which this run `inherits` some defaults."""

    alg: str
    inherits: tuple[str, ...]


def setting(
    default: T,
    help: str,
    *,
    total: str | None = None,
    may_change_on_resume: bool = False,
    path: bool = False,
    only_with: Conditions = (),
    split_over_workers: bool = False,
    run_of: RunOf | None = None,
) -> T:
    """Declare a field of a settings dataclass.

    `total` makes it count per worker and names the flag for the sum over workers. Its default is
    that sum. `may_change_on_resume` marks a setting that does not alter the experiment. A `path`
    is made absolute, since a resume may start in another directory. A count that is
    `split_over_workers` is for the whole job, and must be a multiple of the workers if the user
    gives it. `only_with` names what it needs in order to have an effect; without that, a user who
    gives it is refused.
    """
    metadata: dict[str, Any] = {
        "help": help,
        "total": total,
        "may_change_on_resume": may_change_on_resume,
        "path": path,
    }
    metadata |= {"only_with": only_with, "split_over_workers": split_over_workers, "run_of": run_of}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def default_of(declared: Field[Any]) -> Any:
    return declared.default_factory() if callable(declared.default_factory) else declared.default


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings of every run."""

    has_policy: ClassVar[bool] = True  # if not, it needs no environment either
    added_conditions: ClassVar[Mapping[str, Conditions]]  # a class's own `only_with`

    alg: str = setting("her", "The algorithm: a name, or module:Class for your own.")
    env: str | Callable[..., Any] = setting(
        "Pendulum-v1",
        "A gymnasium id, module:Id-v0 or module:factory. A dataset names its own, or has `none`.",
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments of the environment, as JSON.", only_with=_ENVIRONMENT
    )
    eval_env_kwargs: dict[str, Any] = setting(
        {}, "What differs from env_kwargs in test episodes.", only_with=_PLAYABLE
    )
    seed: Annotated[int, Ge(0)] = setting(0, "Seeds every random stream of the run.")
    workers: Annotated[int, Interval(ge=1, le=4096)] = setting(
        1, "Environments, each with a buffer and a random stream. One per rank unless given."
    )
    num_timesteps: Count = setting(
        1_000_000, "Environment steps to take.", total="total_timesteps", may_change_on_resume=True
    )
    epoch_steps: PositiveCount = setting(
        5000, "Steps between evaluations and log rows.", total="total_epoch_steps"
    )
    n_test_rollouts: Count = setting(
        10,
        "Noise-free test episodes per evaluation.",
        total="total_test_rollouts",
        only_with=_PLAYABLE,
    )
    max_test_steps: PositiveCount | None = setting(
        None,
        "The most steps in a test episode. By default an episode runs to its own end, and those of "
        "an environment that is found to be endless take 1000.",
        only_with=_PLAYABLE,
    )
    info_keywords: tuple[str, ...] = setting(
        (), "Fields of `info` to log, separated by commas.", only_with=STEPPING
    )

    preset: str | None = setting(
        None, "A named recipe, or `none`. Unless given: the one made for the environment."
    )
    config: str | None = setting(
        None, "A TOML file of settings, or a params.json.", may_change_on_resume=True, path=True
    )
    log_path: str | None = setting(
        None,
        "The run folder. Unless given: $OPENAI_LOGDIR, or a new temporary one.",
        may_change_on_resume=True,
        path=True,
    )
    resume: bool = setting(
        False, "Continue the run in log_path, or start it.", may_change_on_resume=True
    )
    init_from: str | None = setting(
        None,
        "A run to fork: take its settings and whatever of its state fits.",
        may_change_on_resume=True,
        path=True,
    )
    load_path: str | None = setting(
        None,
        "A policy file that the actor starts from.",
        may_change_on_resume=True,
        path=True,
        only_with=_POLICY,
    )
    save_path: str | None = setting(
        None,
        "A file that gets the final policy too.",
        may_change_on_resume=True,
        path=True,
        only_with=_POLICY,
    )
    policy_save_interval: Count = setting(
        0,
        "Keep policy_<epoch>.pt every so many epochs; 0 keeps none.",
        may_change_on_resume=True,
        only_with=_POLICY,
    )
    save_plot: bool = setting(
        True, "Draw progress.png when the run ends.", may_change_on_resume=True
    )
    save_video_interval: Count = setting(
        0,
        "Record the policy in videos/ every so many steps of a worker; 0 never.",
        may_change_on_resume=True,
        only_with=_PLAYABLE,
    )
    save_video_length: Annotated[int, Interval(ge=1, le=100_000)] = setting(
        200,
        "Steps in each of those videos.",
        may_change_on_resume=True,
        only_with=Condition("save_video_interval", lambda s: s.save_video_interval > 0),
    )
    play: bool = setting(
        False,
        "After training, show the policy and print returns.",
        may_change_on_resume=True,
        only_with=_PLAYABLE,
    )
    play_episodes: PositiveCount = setting(
        10,
        "Episodes that --play shows.",
        may_change_on_resume=True,
        only_with=Condition("play", lambda s: s.play),
    )

    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "Of hidden layers in updates. auto: bf16 if every rank has it.",
        may_change_on_resume=True,
    )
    kernels: Literal["auto", "avx512", "avx2", "torch"] = setting(
        "auto",
        "What computes the networks. auto: the fastest that every rank has.",
        may_change_on_resume=True,
    )
    device: Literal["cpu", "cuda"] = setting(
        "cpu", "Where the networks live. cuda: a GPU per local rank.", may_change_on_resume=True
    )
    checkpoint_seconds: NonNegative = setting(
        300.0,
        "Time between checkpoints; 0 saves only when the run stops or ends.",
        may_change_on_resume=True,
    )
    stall_seconds: NonNegative = setting(
        600.0,
        "End the job when no rank advances for this long; 0 never does.",
        may_change_on_resume=True,
    )
    max_seconds: Positive | None = setting(
        None, "Checkpoint and exit with status 75 after this long.", may_change_on_resume=True
    )

    def __init_subclass__(
        cls, without: Collection[str] = (), only_with: Mapping[str, Conditions] | None = None
    ) -> None:
        """Let `gamma = 0.9` in a subclass change a default, and keep the type and the help.

        The inherited settings in `without` become constants, which are no flags. `only_with`
        adds conditions to inherited settings, by their names.
        """
        cls.added_conditions = only_with or {}
        hints = get_type_hints(cls, include_extras=True)
        bases = (base for base in reversed(cls.__bases__) if is_dataclass(base))
        for inherited in {each.name: each for base in bases for each in fields(base)}.values():
            value = vars(cls).get(inherited.name, inherited)
            if inherited.name in without:
                cls.__annotations__[inherited.name] = ClassVar[Any]
                setattr(cls, inherited.name, default_of(inherited))
            elif not isinstance(value, Field):
                cls.__annotations__[inherited.name] = hints[inherited.name]
                setattr(cls, inherited.name, setting(value, **{"help": "", **inherited.metadata}))

    def stages(self, job: Any) -> Sequence[Any]:
        """The algorithm's stages, in order, given the `Job`. No collective may happen here."""
        raise NotImplementedError
