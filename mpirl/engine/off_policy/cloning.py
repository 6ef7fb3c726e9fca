"""The cloning loss on demonstrations, with its Q-filter (Nair et al. 2018)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl.engine.off_policy.batch import Batch
from mpirl.settings import Condition, NonNegative, setting
from mpirl.settings.replay import DEMOS, WITH_DEMOS, OffPolicySettings

DEMO_ROWS = 128  # baselines sums over as many, and its weights are made for that
_CLONING_LOSS = WITH_DEMOS, Condition("bc_loss", lambda s: s.bc_loss)
_WEIGHTED = Condition("aux_loss_weight above 0", lambda s: s.aux_loss_weight > 0)

Value = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class CloningSettings(OffPolicySettings):
    """Settings of the actors that can imitate demonstrations."""

    bc_loss: bool = setting(
        True, "Add the cloning error to the actor's loss.", only_with=WITH_DEMOS
    )
    q_filter: bool = setting(
        True,
        "Clone only where the critic prefers the demonstration.",
        only_with=(*_CLONING_LOSS, _WEIGHTED),
    )
    prm_loss_weight: NonNegative = setting(
        2.0, "Weight of the actor's own loss, beside cloning.", only_with=_CLONING_LOSS
    )
    aux_loss_weight: NonNegative = setting(
        0.0078,
        f"Weight of the cloning error, summed as over {DEMO_ROWS} rows.",
        only_with=_CLONING_LOSS,
    )


CLONING = (*DEMOS, "bc_loss", "q_filter", "prm_loss_weight", "aux_loss_weight")


def cloning_error(action: Tensor, batch: Batch, value: Value | None) -> Tensor:
    """The sum of |action - demonstrated|^2. With `value`, only where it prefers the latter."""
    assert batch.demo is not None
    counts = batch.demo
    if value is not None:
        with torch.no_grad():
            counts = counts * (value(batch.obs, batch.action) > value(batch.obs, action))
    return (counts * (action - batch.action).square().sum(dim=-1)).sum()


def with_cloning(
    loss: Tensor, action: Tensor, batch: Batch, value: Value, settings: CloningSettings
) -> Tensor:
    """The actor's `loss`, whose `action` it is, and what demonstrations add to it."""
    if batch.demo is None or not settings.bc_loss:
        return loss
    rows = len(action) * settings.demo_share  # on average, so that ranks weigh a row alike
    error = cloning_error(action, batch, value if settings.q_filter else None)
    return settings.prm_loss_weight * loss + settings.aux_loss_weight * DEMO_ROWS / rows * error
