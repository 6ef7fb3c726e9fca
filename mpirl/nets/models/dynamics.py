"""Defines, saves and loads a learned model of an environment's next state and reward."""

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
_MIN_STD = 1e-6


@dataclass(frozen=True)
class DynamicsForm:
    """A record of a dynamics model's architecture, which is saved beside its weights.

    Each field copies the setting of `--alg=dynamics` that has the same name.
    """

    hidden: int
    layers: int
    residual: bool
    learn_bounds: bool
    task_parameters: int
    task_mode: TaskMode
    task_range: Sequence[float]


class Prediction(NamedTuple):
    """What a dynamics model predicts for a step, as tensors or as arrays.

    A state is a flat observation without its task parameters. `low` and `high` bound the next
    state, and are None if the model has learned no bounds.
    """

    next_state: Any
    reward: Any
    low: Any
    high: Any


class DynamicsModel(nn.Module):
    """Predicts the next state and the reward from an observation and an action.

    It takes and gives the environment's units. The networks within work on standardized values.
    """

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
        state_size = layout.size - form.task_parameters
        inputs = (state_size if form.task_mode == "remove" else layout.size) + actions.size
        outputs = state_size + 1  # the last is the reward
        sizes = [inputs, *[form.hidden] * form.layers]
        self.point = MLP([*sizes, outputs], rng=rng)
        self.bounds = MLP([*sizes, 2 * state_size], rng=rng) if form.learn_bounds else None
        self.register_buffer("input_shift", torch.zeros(inputs))
        self.register_buffer("input_scale", torch.ones(inputs))
        self.register_buffer("output_shift", torch.zeros(outputs))
        self.register_buffer("output_scale", torch.ones(outputs))

    def state(self, obs: Tensor) -> Tensor:
        """Return the part of flat observations [B, size] that the dynamics model predicts: all but
        the leading values that describe the task.
        """
        return obs[:, self.form.task_parameters :]

    def standardize_by(self, obs: Tensor, action: Tensor, next_obs: Tensor, reward: Tensor) -> None:
        """Set the shifts and scales of the inputs and outputs from a sample of transitions."""
        form = self.form
        inputs = self._inputs(obs, action).double()
        outputs = torch.cat([self.state(next_obs) - self._origin(obs), reward], dim=1).double()
        self.input_shift.copy_(inputs.mean(dim=0))
        self.input_scale.copy_(inputs.std(dim=0, correction=0))
        self.input_scale[self.input_scale < _MIN_STD] = 1
        self.output_shift.copy_(outputs.mean(dim=0))
        if form.residual:  # no shift, so that a network that gives 0 predicts no change
            self.output_shift[:-1] *= 0
        spread = (outputs - self.output_shift).square().mean(dim=0).sqrt()
        self.output_scale.copy_(spread.clamp(min=_MIN_STD))
        if form.task_mode == "scale":
            low, high = form.task_range
            self.input_shift[: form.task_parameters] = (low + high) / 2
            self.input_scale[: form.task_parameters] = (high - low) / 2

    def forward(self, obs: Tensor, action: Tensor) -> Prediction:
        """Predict the next state and the reward from flat observations and actions in [-1, 1], each
        [B, size].
        """
        inputs = (self._inputs(obs, action) - self.input_shift) / self.input_scale
        outputs = self.point(inputs).squeeze(0) * self.output_scale + self.output_shift
        origin = self._origin(obs)
        low = high = None
        if self.bounds is not None:  # as a centre and a width, so that they cannot cross
            centre, width = self.bounds(inputs).squeeze(0).chunk(2, dim=1)
            scale, shift = self.output_scale[:-1], self.output_shift[:-1]
            low, high = (
                origin + bound * scale + shift
                for bound in (centre - softplus(width), centre + softplus(width))
            )
        return Prediction(origin + outputs[:, :-1], outputs[:, -1], low, high)

    @torch.no_grad()
    def predict(self, observation: Any, action: Any) -> Prediction:
        """Predict the next state and the reward as numpy arrays, from an observation and an action
        in the environment's own format, or from batches of them.
        """
        obs = self.layout.encode(observation)
        unit_action = self.actions.from_env(np.reshape(action, (-1, *self.actions.shape)))
        parts = self(
            torch.from_numpy(obs.reshape(len(unit_action), -1)), torch.from_numpy(unit_action)
        )
        batch_shape = obs.shape[:-1]
        return Prediction(
            *(x if x is None else x.numpy().reshape(batch_shape + x.shape[1:]) for x in parts)
        )

    def save(self, path: Path) -> None:
        """Write the model to a file that `load_dynamics` reads."""
        content = {"observations": self.layout.describe(), "actions": self.actions.describe()}
        weights = {name: value.cpu() for name, value in self.state_dict().items()}
        DYNAMICS_FILE.write(path, content | {"form": asdict(self.form), "weights": weights})

    def _inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.state(obs) if self.form.task_mode == "remove" else obs, action], 1)

    def _origin(self, obs: Tensor) -> Tensor | float:
        """Return what the network's output is added to in order to give the next state: the present
        state if the model predicts changes, and otherwise 0.
        """
        return self.state(obs) if self.form.residual else 0.0


@default_dtype(torch.float32)
def load_dynamics(path: str | os.PathLike[str]) -> DynamicsModel:
    """Read a dynamics model from its file, or from a run folder. It needs no MPI."""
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
