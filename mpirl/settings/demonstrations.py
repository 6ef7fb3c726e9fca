"""The settings for learning from demonstrations: replaying them, and imitating their actions."""

from dataclasses import dataclass

from mpirl.settings import (
    Condition,
    NonNegative,
    Positive,
    PositiveCount,
    PositiveShare,
    SettingsGroup,
    setting,
)
from mpirl.settings.sampling import NOT_PRIORITIZED, PRIORITIES_DIFFER

DEMO_ROWS = 128  # baselines sums the cloning error over this many, and its weights assume that

_WITH_DEMOS = Condition("demo_file", lambda s: s.demo_file is not None)
_CLONING_LOSS = _WITH_DEMOS, Condition("bc_loss", lambda s: s.bc_loss)
_WEIGHTED = Condition("aux_loss_weight above 0", lambda s: s.aux_loss_weight > 0)


@dataclass(frozen=True, kw_only=True)
class DemonstrationSettings(SettingsGroup):
    """Settings for mixing demonstrations into the batches from the replay buffer."""

    demo_file: str | None = setting(
        None,
        "An episode file of demonstrations, from which a part of every batch is drawn.",
        path=True,
    )
    num_demo: PositiveCount | None = setting(
        None, "Number of episodes of demo_file to use. Unless given: all.", only_with=_WITH_DEMOS
    )
    demo_share: PositiveShare = setting(
        0.125,
        "Fraction of each batch that is drawn from the demonstrations.",
        only_with=(_WITH_DEMOS, NOT_PRIORITIZED),
    )
    demo_priority_bonus: Positive = setting(
        1.0,
        "Added to the TD error in a demonstration's priority, in place of prioritized_replay_eps, "
        "so that demonstrations are drawn more often.",
        only_with=(_WITH_DEMOS, *PRIORITIES_DIFFER),
    )


@dataclass(frozen=True, kw_only=True)
class CloningSettings(DemonstrationSettings):
    """Settings of the actor's behaviour cloning loss on demonstrations (Nair et al. 2018)."""

    bc_loss: bool = setting(
        True,
        "Add a behaviour cloning loss to the actor's: the squared distance of its actions from the "
        "demonstrated ones.",
        only_with=_WITH_DEMOS,
    )
    q_filter: bool = setting(
        True,
        "Imitate a demonstrated action only where the critic rates it above the actor's own.",
        only_with=(*_CLONING_LOSS, _WEIGHTED),
    )
    prm_loss_weight: NonNegative = setting(
        2.0,
        "Weight of the actor's reinforcement learning loss, where a cloning loss is added to it.",
        only_with=_CLONING_LOSS,
    )
    aux_loss_weight: NonNegative = setting(
        0.0078,
        f"Weight of the behaviour cloning loss, which is scaled as a sum over {DEMO_ROWS} "
        "demonstrated samples, as in baselines.",
        only_with=_CLONING_LOSS,
    )
