"""The LSTM and GRU that give an on-policy agent a memory of its episode.

Each row of their inputs is [normalized observation, memory before the step, 1 unless the episode
begins here]. So any row can be evaluated alone, as in acting. In an update the rows form sequences,
of which only the first row's memory is read, and gradients flow back through the steps.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.batch_rows import current_rows
from mpirl.nets.encoders import Encoder
from mpirl.nets.mlp import reserve_weights
from mpirl.nets.normalizer import Normalizer
from mpirl.nets.policy_state import PolicyState, Transition

_GATES = {"lstm": 4, "gru": 3}


class RecurrentEncoder(Encoder):
    """An encoder that gives an observation's features, and then the output of an LSTM or a GRU.

    `inputs` counts the values of a normalized observation, which an `inner` encoder gets first.
    """

    def __init__(
        self,
        cell: str,
        inputs: int,
        units: int,
        inner: Encoder | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        super().__init__()
        self.cell, self.inputs, self.units, self.inner = cell, inputs, units, inner
        features, gates = inner.size if inner else inputs, _GATES[cell] * units
        self.size = features + units
        self.memory_size = 2 * units if cell == "lstm" else units  # the output, and then the cell
        reserve_weights((features + units + 1) * gates, trained=rng is not None)
        self.of_input = _weights(features, gates, rng)
        self.of_output = _weights(units, gates, rng)
        # The second gate keeps the old state. It begins mostly open (Jozefowicz et al. 2015).
        self.bias = nn.Parameter((torch.arange(gates) // units == 1).float())

    def describe(self) -> dict[str, Any] | None:
        inner = self.inner and self.inner.describe()
        if self.inner and not inner:
            return None
        return {"kind": self.cell, "inputs": self.inputs, "units": self.units, "inner": inner}

    def rows(self, obs: Tensor, memory: Tensor, continues: Tensor | None = None) -> Tensor:
        """Join normalized observations, memories and the flags [B, 1] into rows of inputs."""
        flags = torch.ones_like(obs[:, :1]) if continues is None else continues
        return torch.cat([obs, memory, flags], dim=1)

    def next_memory(self, rows: Tensor) -> Tensor:
        """Return the memory after each row's step, [B, memory_size]."""
        return self(rows)[:, self.size - self.units :]

    def encode(self, obs: Tensor) -> Tensor:
        """Return each row's features and new memory. The first `size` values go to the networks."""
        seen, stored, continues = obs.split([self.inputs, self.memory_size, 1], dim=1)
        features = self.inner(seen) if self.inner else seen
        driven = torch.addmm(self.bias, features, self.of_input)
        batch = current_rows.get()
        length = 1 if batch is None or batch.total != obs.shape[0] else batch.sequence_length
        step = self._lstm if self.cell == "lstm" else self._gru
        if length == 1:
            return torch.cat([features, step(driven, stored)], dim=1)
        memories = [stored.chunk(length)[0]]
        for drive, is_kept in zip(driven.chunk(length), continues.chunk(length), strict=True):
            memories.append(step(drive, memories[-1] * is_kept))
        return torch.cat([features, torch.cat(memories[1:])], dim=1)

    def _lstm(self, driven: Tensor, memory: Tensor) -> Tensor:
        """Take a step of an LSTM (Hochreiter and Schmidhuber 1997, with a forget gate)."""
        output, cell = memory.chunk(2, dim=1)
        gates, candidate = torch.addmm(driven, output, self.of_output).split(3 * self.units, dim=1)
        write, keep, read = gates.sigmoid().chunk(3, dim=1)
        cell = keep * cell + write * candidate.tanh()
        return torch.cat([read * cell.tanh(), cell], dim=1)

    def _gru(self, driven: Tensor, memory: Tensor) -> Tensor:
        """Take a step of a gated recurrent unit (Cho et al. 2014)."""
        gates, candidate = driven.split(2 * self.units, dim=1)
        own_gates, own_candidate = (memory @ self.of_output).split(2 * self.units, dim=1)
        reset, keep = (gates + own_gates).sigmoid().chunk(2, dim=1)
        candidate = (candidate + reset * own_candidate).tanh()
        return candidate + keep * (memory - candidate)


def _weights(inputs: int, outputs: int, rng: np.random.Generator | None) -> nn.Parameter:
    """Make a matrix that keeps the variance of its inputs. Without `rng` it is yet to be loaded."""
    bound = math.sqrt(3 / inputs)
    drawn = rng.uniform(-bound, bound, (inputs, outputs)) if rng else np.zeros((inputs, outputs))
    return nn.Parameter(torch.from_numpy(drawn).float())


def recurrence_of(actor: nn.Module) -> RecurrentEncoder | None:
    """Return the LSTM or GRU within an actor, if it has one of mpirl's."""
    return next((part for part in actor.modules() if isinstance(part, RecurrentEncoder)), None)


class RecurrentState(PolicyState):
    """The memory of a policy whose actor is recurrent. It is cleared at the end of an episode."""

    kind = "recurrent"

    def __init__(self, size: int) -> None:
        super().__init__(size=size)
        self.size = size

    def use_actor(self, actor: nn.Module) -> None:
        # Not as a submodule, or files would hold its weights twice.
        vars(self)["encoder"] = recurrence_of(actor)

    def inputs(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        return vars(self)["encoder"].rows(normalizer(obs), memory)

    def after(self, memory: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        assert normalizer is not None
        rows = self.inputs(memory, step.obs, normalizer)
        return vars(self)["encoder"].next_memory(rows) * (1 - step.done)
