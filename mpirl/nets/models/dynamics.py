"""A model of the next state and the reward, and its file."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from mpirl.envs.actions import Actions, described_actions
from mpirl.envs.process_state import default_dtype
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError
from mpirl.nets.mlp import MLP
from mpirl.storage.file_format import FileFormat

DYNAMICS_FILE = FileFormat("mpirl dynamics model", version=1)
DYNAMICS_MODEL = "dynamics_model.pt"
TaskMode = Literal["keep", "remove", "scale"]
_LEAST_STD = 1e-6


@dataclass(frozen=True)
class DynamicsForm:
    """The settings of the same names. A model's file holds them."""

    hidden: int
    layers: int
    residual: bool
    learn_bounds: bool
    task_parameters: int
    task_mode: TaskMode
    task_range: Sequence[float]


class Prediction(NamedTuple):
    """States are flat observations without their task parameters. Bounds are None if unlearned."""

    next_state: Any
    reward: Any
    low: Any
    high: Any


class DynamicsModel(nn.Module):
    """Its networks see and give standardized values."""

    input_shift: Tensor
    input_scale: Tensor
    output_shift: Tensor
    output_scale: Tensor

    def __init__(
        self,
        layout: ObservationLayout,
        actions: Actions,
        form: DynamicsForm,
        rng: np.random.Generator | None = None,
    ) -> None:
        super().__init__()
        self.layout, self.actions, self.form = layout, actions, form
        state = layout.size - form.task_parameters
        inputs = (state if form.task_mode == "remove" else layout.size) + actions.size
        sizes = [inputs, *[form.hidden] * form.layers]
        self.point = MLP([*sizes, state + 1], rng=rng)
        self.bounds = MLP([*sizes, 2 * state], rng=rng) if form.learn_bounds else None
        for name, size in (("input", inputs), ("output", state + 1)):
            self.register_buffer(f"{name}_shift", torch.zeros(size))
            self.register_buffer(f"{name}_scale", torch.ones(size))

    def state(self, obs: Tensor) -> Tensor:
        return obs[:, self.form.task_parameters :]

    def standardize_by(self, obs: Tensor, action: Tensor, next_obs: Tensor, reward: Tensor) -> None:
        """A residual keeps its zero, so that a network that gives 0 predicts no change."""
        form, inputs = self.form, self._inputs(obs, action).double()
        outputs = torch.cat([self.state(next_obs) - self._origin(obs), reward], dim=1).double()
        self.input_shift.copy_(inputs.mean(dim=0))
        self.input_scale.copy_(inputs.std(dim=0, correction=0))
        self.input_scale[self.input_scale < _LEAST_STD] = 1
        self.output_shift.copy_(outputs.mean(dim=0))
        self.output_shift[:-1] *= not form.residual
        spread = (outputs - self.output_shift).square().mean(dim=0).sqrt()
        self.output_scale.copy_(spread.clamp(min=_LEAST_STD))
        if form.task_mode == "scale":
            low, high = form.task_range
            self.input_shift[: form.task_parameters] = (low + high) / 2
            self.input_scale[: form.task_parameters] = (high - low) / 2

    def forward(self, obs: Tensor, action: Tensor) -> Prediction:
        inputs = (self._inputs(obs, action) - self.input_shift) / self.input_scale
        outputs = self.point(inputs).squeeze(0) * self.output_scale + self.output_shift
        origin, low, high = self._origin(obs), None, None
        if self.bounds is not None:  # as a centre and a width, so that they cannot cross
            centre, width = self.bounds(inputs).squeeze(0).chunk(2, dim=1)
            low, high = (
                origin + bound * self.output_scale[:-1] + self.output_shift[:-1]
                for bound in (centre - softplus(width), centre + softplus(width))
            )
        return Prediction(origin + outputs[:, :-1], outputs[:, -1], low, high)

    @torch.no_grad()
    def predict(self, observation: Any, action: Any) -> Prediction:
        """From an observation and an action as the environment has them, or batches, to arrays."""
        obs = self.layout.encode(observation)
        unit = self.actions.from_env(np.reshape(action, (-1, *self.actions.shape)))
        parts = self(torch.from_numpy(obs.reshape(len(unit), -1)), torch.from_numpy(unit))
        batch = obs.shape[:-1]
        return Prediction(
            *(x if x is None else x.numpy().reshape(batch + x.shape[1:]) for x in parts)
        )

    def save(self, path: Path) -> None:
        content = {"observations": self.layout.describe(), "actions": self.actions.describe()}
        weights = {name: value.cpu() for name, value in self.state_dict().items()}
        DYNAMICS_FILE.write(path, content | {"form": asdict(self.form), "weights": weights})

    def _inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.state(obs) if self.form.task_mode == "remove" else obs, action], 1)

    def _origin(self, obs: Tensor) -> Tensor | float:
        return self.state(obs) if self.form.residual else 0.0


@default_dtype(torch.float32)
def load_dynamics(path: str | os.PathLike[str]) -> DynamicsModel:
    """Read a dynamics model, or that of a run folder. Needs no MPI."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= DYNAMICS_MODEL
    content = DYNAMICS_FILE.read(file)
    try:
        layout = ObservationLayout.from_description(content["observations"])
        actions = described_actions(content["actions"])
        model = DynamicsModel(layout, actions, DynamicsForm(**content["form"]))
        model.load_state_dict(content["weights"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise UsageError(f"the parts of the dynamics model {file} do not fit together") from error
    return model
