"""Wraps an environment to add what a frozen model infers from the episode to each observation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.accel.backend import TORCH, computing_with
from mpirl.envs.stepping import FlatEnv, FlatWrapper, Options, Step
from mpirl.nets.policy_state import ObservationAugmenter, Transition
from mpirl.rollout.seeding import SeedDomain, seeded_rng


class AugmentedEnv(FlatWrapper):
    """An environment whose observations are extended by what a frozen model infers so far.

    What it adds depends on the episode's seed and actions alone, so a resume can rebuild it.
    """

    def __init__(self, inner: FlatEnv, policy_state: ObservationAugmenter) -> None:
        super().__init__(inner, policy_state.layout)
        self._augmenter = policy_state
        self._device = next(policy_state.parameters()).device

    def reset(self, seed: int, options: Options = None) -> None:
        """Begin an episode, and clear the hidden state of the model that extends observations."""
        self.inner.reset(seed, options)
        self._rng = seeded_rng(seed, SeedDomain.LATENT)
        self._hidden_state = self._row(np.zeros(self._augmenter.size))
        self._observe(None)

    def step(self, action: np.ndarray) -> Step:
        """Take an action, and return the transition with augmented observations."""
        before = self.obs
        step = self.inner_step(action)
        self._observe(step)
        return step._replace(obs=before, next_obs=self.obs)

    @torch.no_grad()
    def _observe(self, step: Step | None) -> None:
        """Set `obs` to the observation extended by the model, after showing it `step`, if any."""
        with computing_with(TORCH):
            if step is not None:  # never done: the last observation needs its state too
                parts = step.obs, step.action, step.reward, step.next_obs, False
                transition = Transition(*map(self._row, parts))
                self._hidden_state = self._augmenter.after(self._hidden_state, transition, None)
            noise = self._row(self._rng.standard_normal(self._augmenter.noise_size))
            seen = self._augmenter.augmented(self._hidden_state, self._row(self.inner.obs), noise)
        self.obs = seen[0].cpu().numpy()

    def _row(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32).reshape(1, -1)).to(self._device)
