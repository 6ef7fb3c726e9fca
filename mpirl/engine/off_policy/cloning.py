"""The behaviour cloning loss on demonstrations, with its Q-filter (Nair et al. 2018)."""

from collections.abc import Callable

import torch
from torch import Tensor

from mpirl.engine.off_policy.batch import Batch
from mpirl.settings.demonstrations import DEMO_ROWS, CloningSettings

Value = Callable[[Tensor, Tensor], Tensor]


def cloning_error(action: Tensor, batch: Batch, value: Value | None) -> Tensor:
    """Return the sum of squared distances between the actor's and the demonstrated actions.

    With a critic `value`, only samples count in which it prefers the demonstrated action.
    """
    assert batch.demo is not None
    counts = batch.demo
    if value is not None:
        with torch.no_grad():
            counts = counts * (value(batch.obs, batch.action) > value(batch.obs, action))
    return (counts * (action - batch.action).square().sum(dim=-1)).sum()


def with_cloning(
    loss: Tensor, action: Tensor, batch: Batch, value: Value, settings: CloningSettings
) -> Tensor:
    """Return the actor's `loss`, weighted together with a behaviour cloning loss on its `action`.

    Without demonstrations or `bc_loss`, it returns `loss` as it is.
    """
    if batch.demo is None or not settings.bc_loss:
        return loss
    rows = len(action) * settings.demo_share  # on average, so that ranks weigh a row alike
    error = cloning_error(action, batch, value if settings.q_filter else None)
    return settings.prm_loss_weight * loss + settings.aux_loss_weight * DEMO_ROWS / rows * error
