"""The settings that every run has, whatever its algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Ge, Interval

from mpirl.settings.conditions import Condition
from mpirl.settings.declaration import SettingsGroup, setting
from mpirl.settings.ranges import Count, NonNegative, Positive, PositiveCount

# The `env` of a run that has no environment, and takes its spaces from a dataset.
STAND_IN = "mpirl.datasets.matching:StandIn"

STEPPING = Condition("online training (no dataset)", lambda s: getattr(s, "dataset", None) is None)
_ENVIRONMENT = Condition("an environment (--env)", lambda s: s.env != STAND_IN)
_POLICY = Condition("an algorithm that learns a policy", lambda s: s.has_policy)
_PLAYABLE = _POLICY, _ENVIRONMENT


@dataclass(frozen=True, kw_only=True)
class ExperimentSettings(SettingsGroup):
    """Settings of which algorithm trains on which environment, and for how long."""

    alg: str = setting("her", "The algorithm: a built-in name, or module:Class for your own.")
    env: str | Callable[..., Any] = setting(
        "Pendulum-v1",
        "The environment: a gymnasium id, module:Id-v0 or module:factory. A run on a dataset "
        "defaults to the dataset's environment, and with `none` uses no environment.",
    )
    env_kwargs: dict[str, Any] = setting(
        {},
        "Keyword arguments for the environment's constructor, as a JSON object.",
        only_with=_ENVIRONMENT,
    )
    action_masks: bool = setting(
        True,
        "Take only the discrete actions that the environment's mask allows, if it has one: in "
        "info['action_mask'], in observation['action_mask'], or from a method action_masks().",
    )
    seed: Annotated[int, Ge(0)] = setting(
        0, "The seed from which all random number generators of the run derive."
    )
    workers: Annotated[int, Interval(ge=1, le=4096)] = setting(
        1,
        "Number of workers over all ranks. A worker is one copy of the environment with its own "
        "buffer and random numbers. Unless given: one per MPI rank.",
    )
    num_timesteps: Count = setting(
        1_000_000,
        "The training budget, in environment steps.",
        total="total_timesteps",
        may_change_on_resume=True,
    )
    preset: str | None = setting(
        None,
        "A named set of tuned settings that replace the defaults, or `none` for no preset. "
        "Unless given: the preset that was made for the environment, if there is one.",
    )
    grow_preset: bool = setting(
        True,
        "Let a preset take fewer and larger gradient updates when there are more than two workers, "
        "so that many ranks finish sooner. Turn it off to get the same totals with any workers.",
    )
    config: str | None = setting(
        None,
        "A file to read settings from: TOML, JSON, or the params.json of a run. Flags override it.",
        may_change_on_resume=True,
        path=True,
    )


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(SettingsGroup):
    """Settings of how the policy is tested during training, and of what is logged."""

    epoch_steps: PositiveCount = setting(
        5000,
        "Environment steps in an epoch. After each, the policy is tested and a row is logged.",
        total="total_epoch_steps",
    )
    n_test_rollouts: Count = setting(
        10,
        "Test episodes after each epoch, played without exploration noise.",
        total="total_test_rollouts",
        only_with=_PLAYABLE,
    )
    most_test_rollouts: PositiveCount | None = setting(
        None,
        "A cap on the test episodes after each epoch, which are otherwise rounded up to the same "
        "number for each worker. Unless given: for a vector environment, the total that was asked.",
        only_with=_PLAYABLE,
    )
    max_test_steps: PositiveCount | None = setting(
        None,
        "The most steps in a test episode. Unless given: an episode runs to its own end, or for "
        "1000 steps in an environment whose episodes are found never to end.",
        only_with=_PLAYABLE,
    )
    eval_env_kwargs: dict[str, Any] = setting(
        {},
        "Keyword arguments of the environment that replace those of env_kwargs in test episodes, "
        "as a JSON object.",
        only_with=_PLAYABLE,
    )
    info_keywords: tuple[str, ...] = setting(
        (),
        "Keys of the environment's `info` dictionary to log for each training episode, separated "
        "by commas.",
        only_with=STEPPING,
    )
    track: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = setting(
        (),
        "Experiment trackers that get the log too, separated by commas: tensorboard, wandb "
        "(Weights & Biases) or mlflow. Each needs the extra of its name.",
        may_change_on_resume=True,
    )


@dataclass(frozen=True, kw_only=True)
class SavingAndResumingSettings(SettingsGroup):
    """Settings of where a run writes, what it starts from, and when it saves and stops."""

    log_path: str | None = setting(
        None,
        "The run folder, which gets the logs, policies and checkpoints. Unless given: "
        "$OPENAI_LOGDIR, or a new temporary folder.",
        may_change_on_resume=True,
        path=True,
    )
    resume: bool = setting(
        False,
        "Continue the run in log_path from its last checkpoint, or start it if there is none yet.",
        may_change_on_resume=True,
    )
    init_from: str | None = setting(
        None,
        "The folder of an earlier run to fork: the new run starts with its settings, and with "
        "those of its networks and replay buffers that fit.",
        may_change_on_resume=True,
        path=True,
    )
    load_path: str | None = setting(
        None,
        "A policy file from which the actor takes its first weights.",
        may_change_on_resume=True,
        path=True,
        only_with=_POLICY,
    )
    save_path: str | None = setting(
        None,
        "A file to write the final policy to, in addition to the policies in the run folder.",
        may_change_on_resume=True,
        path=True,
        only_with=_POLICY,
    )
    policy_save_interval: Count = setting(
        0,
        "Epochs between numbered copies of the policy, policy_<epoch>.pt. With 0, only the latest "
        "and the best policy are kept.",
        may_change_on_resume=True,
        only_with=_POLICY,
    )
    checkpoint_seconds: NonNegative = setting(
        300.0,
        "Seconds between checkpoints. With 0, one is saved only when the run stops or ends.",
        may_change_on_resume=True,
    )
    stall_seconds: NonNegative = setting(
        600.0,
        "End the job with an error if no rank makes progress for this many seconds. With 0, wait "
        "forever.",
        may_change_on_resume=True,
    )
    max_seconds: Positive | None = setting(
        None,
        "After this many seconds, save a checkpoint and exit with status 75, to be resumed later.",
        may_change_on_resume=True,
    )


@dataclass(frozen=True, kw_only=True)
class PlotAndVideoSettings(SettingsGroup):
    """Settings of a run's learning-curve plot, its videos, and showing the final policy."""

    save_plot: bool = setting(
        True,
        "Draw the learning curves into progress.png when the run ends.",
        may_change_on_resume=True,
    )
    save_video_interval: Count = setting(
        0,
        "Environment steps per worker between videos of the policy, which go to videos/ in the run "
        "folder. With 0, none is recorded.",
        may_change_on_resume=True,
        only_with=_PLAYABLE,
    )
    save_video_length: Annotated[int, Interval(ge=1, le=100_000)] = setting(
        200,
        "Environment steps in each video that is recorded during training.",
        may_change_on_resume=True,
        only_with=Condition("save_video_interval", lambda s: s.save_video_interval > 0),
    )
    play: bool = setting(
        False,
        "After training, show the policy in some episodes and print their returns.",
        may_change_on_resume=True,
        only_with=_PLAYABLE,
    )
    play_episodes: PositiveCount = setting(
        10,
        "Number of episodes that --play shows after training.",
        may_change_on_resume=True,
        only_with=Condition("play", lambda s: s.play),
    )


@dataclass(frozen=True, kw_only=True)
class HardwareSettings(SettingsGroup):
    """Settings of the hardware and the code that compute the networks and the simulation."""

    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "The floating-point format of the hidden layers in updates. auto is bf16 if the hardware "
        "of every rank supports it.",
        may_change_on_resume=True,
    )
    kernels: Literal["auto", "avx512", "avx2", "neon", "torch"] = setting(
        "auto",
        "The code that computes the networks: mpirl's C kernels for an instruction set, or plain "
        "torch. auto is the fastest that every rank can run.",
        may_change_on_resume=True,
    )
    capture: bool = setting(
        True,
        "Record a gradient update's tensor operations once and replay them, which is faster and "
        "gives the same bits. It needs the C kernels. Turn it off to use a debugger in updates.",
        may_change_on_resume=True,
    )
    fast_simulator: bool = setting(
        True,
        "Run the Fetch and Hand tasks of gymnasium-robotics in mpirl's faster subclasses, which "
        "give the same bits. Turn it off to run the library's own code.",
        may_change_on_resume=True,
    )
    device: Literal["cpu", "cuda"] = setting(
        "cpu",
        "The device that holds the networks. With cuda, the ranks of a machine are spread over its "
        "GPUs.",
        may_change_on_resume=True,
    )


@dataclass(frozen=True, kw_only=True)
class Settings(
    HardwareSettings,
    PlotAndVideoSettings,
    SavingAndResumingSettings,
    EvaluationSettings,
    ExperimentSettings,
):
    """The base class of every algorithm: the settings that all runs have, and `stages`."""

    has_policy: ClassVar[bool] = True  # if not, the algorithm needs no environment either
    # The built-in algorithm whose presets a user's class gets. A subclass of one need not say.
    based_on: ClassVar[str | None] = None

    @property
    def test_episodes(self) -> int:
        """The number of test episodes after each epoch, over all workers."""
        rounded_up = self.n_test_rollouts * self.workers
        return min(rounded_up, self.most_test_rollouts or rounded_up)

    def stages(self, job: Any) -> Sequence[Any]:
        """Return the algorithm's phases of training, such as pre-training, in order.

        `job` is the run's `Job`. This method must call no collective.
        """
        raise NotImplementedError
