"""An environment as a learner sees it from behind a frozen recall."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.accel.backend import TORCH, computing_with
from mpirl.envs.stepping import FlatEnv, FlatWrapper, Options, Step
from mpirl.nets.policy_state import ObservationAugmenter, Transition
from mpirl.rollout.seeding import SeedDomain, seeded_rng


class AugmentedEnv(FlatWrapper):
    """It depends on the episode's seed and actions alone, so a resume can rebuild it."""

    def __init__(self, inner: FlatEnv, policy_state: ObservationAugmenter) -> None:
        super().__init__(inner, policy_state.layout)
        self._recall, self._device = policy_state, next(policy_state.parameters()).device

    def reset(self, seed: int, options: Options = None) -> None:
        self.inner.reset(seed, options)
        self._rng = seeded_rng(seed, SeedDomain.LATENT)
        self._memory = self._row(np.zeros(self._recall.size))
        self._show(None)

    def step(self, action: np.ndarray) -> Step:
        before, step = self.obs, self.inner_step(action)
        self._show(step)
        return step._replace(obs=before, next_obs=self.obs)

    @torch.no_grad()
    def _show(self, step: Step | None) -> None:
        with computing_with(TORCH):
            if step is not None:  # never done: the last observation needs its memory too
                parts = step.obs, step.action, step.reward, step.next_obs, False
                transition = Transition(*map(self._row, parts))
                self._memory = self._recall.after(self._memory, transition, None)
            noise = self._row(self._rng.standard_normal(self._recall.noise_size))
            seen = self._recall.augmented(self._memory, self._row(self.inner.obs), noise)
        self.obs = seen[0].cpu().numpy()

    def _row(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32).reshape(1, -1)).to(self._device)
