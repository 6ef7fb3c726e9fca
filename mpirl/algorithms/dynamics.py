"""Learns a dynamics model from a dataset: the next state, the reward, and optionally bounds on the
next state.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from annotated_types import Interval
from torch import Tensor

from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import DatasetStage
from mpirl.engine.supervised_data import SupervisedDataset, SupervisedSettings, TensorRows
from mpirl.errors import UsageError
from mpirl.nets.models.dynamics import DYNAMICS_MODEL, DynamicsForm, DynamicsModel, TaskMode
from mpirl.settings import Condition, Count, setting
from mpirl.settings.networks import NetworkSettings
from mpirl.settings.ranges import Width

_HAS_TASK = Condition("task_parameters", lambda s: s.task_parameters > 0)


@dataclass(frozen=True, kw_only=True)
class Dynamics(SupervisedSettings, NetworkSettings):
    """Supervised learning of the next state and the reward from a dataset. It has no policy."""

    has_policy: ClassVar[bool] = False
    n_test_rollouts = 0
    hidden: Width = setting(128, "Width of the dynamics model's hidden layers.")
    residual: bool = setting(
        True, "Predict the change of the state in a step, instead of the next state itself."
    )
    task_parameters: Count = setting(
        0,
        "Number of leading values of an observation that describe the task, and that the dynamics "
        "model therefore does not predict.",
    )
    task_mode: TaskMode = setting(
        "keep",
        "How the observed values that describe the task enter the dynamics model: keep "
        "standardizes them, remove leaves them out, and scale maps task_range to [-1, 1].",
        only_with=_HAS_TASK,
    )
    task_range: tuple[float, float] = setting(
        (-1.0, 1.0),
        "The lowest and the highest of the observed values that describe the task, separated by a "
        "comma. The dynamics model scales this range to [-1, 1].",
        only_with=Condition("task_mode=scale", lambda s: s.task_mode == "scale"),
    )
    learn_bounds: bool = setting(
        False, "Also learn a lower and an upper bound on each value of the next state."
    )
    bound_quantile: Annotated[float, Interval(gt=0, lt=0.5)] = setting(
        0.05,
        "Fraction of the next states that should lie below the dynamics model's learned lower "
        "bound, and likewise above its upper bound.",
        only_with=Condition("learn_bounds", lambda s: s.learn_bounds),
    )

    def stages(self, job: Job) -> list[Stage]:
        dataset = SupervisedDataset(
            job, self.dataset, self.validation_share, needs_rewards=True, choose=self.chosen_amount
        )
        if self.task_parameters >= job.env.layout.size:
            raise UsageError(
                f"task_parameters must be below the {job.env.layout.size} observed values"
            )
        if self.task_range[0] >= self.task_range[1]:
            raise UsageError("task_range must be a low and then a greater high")
        kit = Kit(job)
        form = DynamicsForm(
            hidden=self.hidden,
            layers=self.layers,
            residual=self.residual,
            learn_bounds=self.learn_bounds,
            task_parameters=self.task_parameters,
            task_mode=self.task_mode,
            task_range=self.task_range,
        )
        model = DynamicsModel(job.env.layout, job.env.actions, form, kit.rng).to(job.device)
        reserve_batches(job, self.batch_size, model, "--batch_size")
        rows = dataset.spread_over(dataset.training_steps)
        model.standardize_by(rows["obs"], rows["action"], rows["next_obs"], rows["reward"])
        optimizer = kit.optimizer(model.parameters(), self.lr)
        objective = DynamicsObjective(model, dataset, self)
        return [DynamicsStage(job, model, optimizer, objective, dataset)]


class DynamicsStage(DatasetStage):
    """The stage that fits a dynamics model, and writes it to the run folder at each epoch."""

    network: DynamicsModel

    def write_files(self, folder: Path) -> None:
        self.network.save(folder / DYNAMICS_MODEL)


def bound_terms(low: Tensor, high: Tensor, state: Tensor, quantile: float) -> dict[str, Tensor]:
    """Return the three terms of the quantile loss of a lower and an upper bound on `state`.

    Their sum is least in expectation where the bounds are the quantiles q and 1 - q.
    """
    return {
        "below": (low - state).relu(),
        "above": (state - high).relu(),
        "width": quantile * (high - low).abs(),
    }


def _mean_sum(values: Tensor) -> Tensor:
    """Sum over the values of a state, and average over the batch."""
    return values.sum(dim=-1).mean()


class DynamicsObjective:
    """A dynamics model's training loss, in standardized units, and its test errors in raw units."""

    def __init__(
        self, model: DynamicsModel, dataset: SupervisedDataset, settings: Dynamics
    ) -> None:
        self._model, self._dataset, self._settings = model, dataset, settings

    def loss(self) -> Tensor:
        return self.loss_on(self._dataset.batch(self._settings.batch_size))

    def loss_on(self, rows: TensorRows) -> Tensor:
        """Return a dynamics model's loss on a batch: the squared errors of the next state and the
        reward, plus the quantile loss of any learned bounds on that state.
        """
        model = self._model
        state_scale, reward_scale = model.output_scale[:-1], model.output_scale[-1]
        predicted, reward, low, high = model(rows["obs"], rows["action"])
        state = model.state(rows["next_obs"])
        loss = _mean_sum(((predicted - state) / state_scale).square())
        loss = loss + ((reward - rows["reward"][:, 0]) / reward_scale).square().mean()
        if low is not None:
            for term in bound_terms(low, high, state, self._settings.bound_quantile).values():
                loss = loss + _mean_sum(term / state_scale)
        return loss

    def test(self) -> dict[str, Tensor]:
        rows = self._dataset.spread_over(self._dataset.held_out_steps)
        predicted, reward, low, high = self._model(rows["obs"], rows["action"])
        state = self._model.state(rows["next_obs"])
        scores = {
            "state_error": _mean_sum((predicted - state).square()),
            "reward_error": (reward - rows["reward"][:, 0]).square().mean(),
        }
        if low is None:
            return scores
        terms = bound_terms(low, high, state, self._settings.bound_quantile)
        terms |= {
            "guess_below": (low - predicted).relu(),
            "guess_above": (predicted - high).relu(),
            "clamped_error": (predicted.clamp(low, high) - state).square(),
            "midpoint_error": ((low + high) / 2 - state).square(),
        }
        return scores | {
            "coverage": ((low <= state) & (state <= high)).float().mean(),
            "half_width": (high - low).mean() / 2,
            **{f"bounds/{name}": _mean_sum(term) for name, term in terms.items()},
        }
