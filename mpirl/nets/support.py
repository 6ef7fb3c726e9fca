"""The arithmetic of categorical critics, which predict a distribution of returns and not a mean."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl.accel import categorical
from mpirl.accel.backend import current_backend


@dataclass(frozen=True)
class Support:
    """The `atoms` evenly spaced returns from `low` to `high`, to which a critic gives logits.

    See Bellemare et al. 2017, "A distributional perspective on reinforcement learning".
    """

    low: float
    high: float
    atoms: int

    def __post_init__(self) -> None:
        if not (self.low < self.high and 2 <= self.atoms <= categorical.MAX_ATOMS):
            raise ValueError(f"a Support needs low < high, and 2 to {categorical.MAX_ATOMS} atoms")

    @property
    def spacing(self) -> float:
        """The distance between two neighbouring atoms."""
        return (self.high - self.low) / (self.atoms - 1)

    def mean(self, logits: Tensor) -> Tensor:
        """Return the expected returns, or Q-values, of distributions with `logits` [..., atoms]."""
        if self._uses_kernels(logits):
            return categorical.mean(logits, self.low, self.spacing)
        return logits.softmax(dim=-1) @ self._values(logits)

    def cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return -sum(target log p) for each row of `logits`: [B, atoms] or [critics, B, atoms].

        `target` holds probabilities [B, atoms], and gets no gradient.
        """
        if self._uses_kernels(logits) and target.shape == logits.shape[-2:] and target.ndim == 2:
            return categorical.cross_entropy(logits, target)
        return -(target.detach() * logits.log_softmax(dim=-1)).sum(dim=-1)

    @torch.no_grad()
    def project(self, logits: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        """Return the probabilities [B, atoms] of shift + scale Z, where Z has `logits` [B, atoms].

        `shift` and `scale` are [B]. A moved atom is clipped to the support, and its probability is
        split between the two atoms around it, the nearer getting more.
        """
        if self._uses_kernels(logits):
            return categorical.project(logits, shift, scale, self.low, self.spacing)
        moved = shift[:, None] + scale[:, None] * self._values(logits)
        place = ((moved - self.low) / self.spacing).clamp(0, self.atoms - 1)
        below = place.nan_to_num().floor().clamp(max=self.atoms - 2).long()
        rows = torch.arange(len(logits), device=logits.device)[:, None]
        probability, projected = logits.softmax(dim=-1), torch.zeros_like(logits)
        # Unlike scatter_add, this sums in a fixed order on a GPU too.
        projected.index_put_((rows, below), probability * (below + 1 - place), accumulate=True)
        projected.index_put_((rows, below + 1), probability * (place - below), accumulate=True)
        return projected

    def _values(self, like: Tensor) -> Tensor:
        return torch.linspace(self.low, self.high, self.atoms, dtype=like.dtype, device=like.device)

    def _uses_kernels(self, logits: Tensor) -> bool:
        if logits.shape[-1] != self.atoms:
            raise ValueError(f"logits of shape {list(logits.shape)} do not fit {self.atoms} atoms")
        return bool(current_backend().isa) and logits.dtype == torch.float32
