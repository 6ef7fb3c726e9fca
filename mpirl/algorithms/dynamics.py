"""Fits a model of the next state and the reward to a dataset, and perhaps bounds on that state."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, ClassVar

from annotated_types import Interval
from torch import Tensor

from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import DatasetStage
from mpirl.engine.supervised_data import Columns, SupervisedDataset, SupervisedSettings
from mpirl.errors import UsageError
from mpirl.nets.models.dynamics import DYNAMICS_MODEL, DynamicsForm, DynamicsModel, TaskMode
from mpirl.settings import Condition, Count, setting
from mpirl.settings.networks import NetworkSettings

_HAS_TASK = Condition("task_parameters", lambda s: s.task_parameters > 0)


@dataclass(frozen=True, kw_only=True)
class Dynamics(SupervisedSettings, NetworkSettings):
    """A model of the next state and the reward, from a dataset. It has no policy."""

    has_policy: ClassVar[bool] = False
    n_test_rollouts = 0
    hidden = 128
    residual: bool = setting(True, "Predict the change of the state, and add it.")
    task_parameters: Count = setting(0, "Leading values of an observation that are not predicted.")
    task_mode: TaskMode = setting(
        "keep", "Those as inputs. scale maps task_range to [-1, 1].", only_with=_HAS_TASK
    )
    task_range: tuple[float, float] = setting(
        (-1.0, 1.0),
        "Their low and high, separated by a comma.",
        only_with=Condition("task_mode=scale", lambda s: s.task_mode == "scale"),
    )
    learn_bounds: bool = setting(False, "Learn a low and a high for the next state too.")
    bound_quantile: Annotated[float, Interval(gt=0, lt=0.5)] = setting(
        0.05,
        "Share of the outcomes to lie beyond each bound.",
        only_with=Condition("learn_bounds", lambda s: s.learn_bounds),
    )

    def stages(self, job: Job) -> list[Stage]:
        examples = SupervisedDataset(job, self.dataset, self.validation_share, rewards=True)
        if self.task_parameters >= job.env.layout.size:
            raise UsageError(
                f"task_parameters must be below the {job.env.layout.size} observed values"
            )
        if self.task_range[0] >= self.task_range[1]:
            raise UsageError("task_range must be a low and then a greater high")
        kit = Kit(job)
        form = DynamicsForm(*(getattr(self, part.name) for part in fields(DynamicsForm)))
        model = DynamicsModel(job.env.layout, job.env.actions, form, kit.rng).to(job.device)
        reserve_batches(job, self.batch_size, model, "--batch_size")
        rows = examples.spread_over(examples.training_steps)
        model.standardize_by(rows["obs"], rows["action"], rows["next_obs"], rows["reward"])
        optimizer = kit.optimizer(model.parameters(), self.lr)
        return [
            DynamicsStage(job, model, optimizer, DynamicsObjective(model, examples, self), examples)
        ]


class DynamicsStage(DatasetStage):
    network: DynamicsModel

    def write_files(self, folder: Path) -> None:
        self.network.save(folder / DYNAMICS_MODEL)


def bound_terms(low: Tensor, high: Tensor, state: Tensor, quantile: float) -> dict[str, Tensor]:
    """Their sum is least where the bounds are the `quantile` and its opposite."""
    return {
        "below": (low - state).relu(),
        "above": (state - high).relu(),
        "width": quantile * (high - low).abs(),
    }


def _mean_sum(values: Tensor) -> Tensor:
    return values.sum(dim=-1).mean()


class DynamicsObjective:
    """It learns in standardized units, and tests in the environment's."""

    def __init__(
        self, model: DynamicsModel, examples: SupervisedDataset, settings: Dynamics
    ) -> None:
        self._model, self._examples, self._settings = model, examples, settings

    def loss(self) -> Tensor:
        return self.loss_on(self._examples.batch(self._settings.batch_size))

    def loss_on(self, rows: Columns) -> Tensor:
        model, scale = self._model, self._model.output_scale
        (guess, reward, low, high), state = (
            model(rows["obs"], rows["action"]),
            model.state(rows["next_obs"]),
        )
        loss = _mean_sum(((guess - state) / scale[:-1]).square())
        loss = loss + ((reward - rows["reward"][:, 0]) / scale[-1]).square().mean()
        terms = {} if low is None else bound_terms(low, high, state, self._settings.bound_quantile)
        return sum((_mean_sum(term / scale[:-1]) for term in terms.values()), loss)

    def test(self) -> dict[str, Tensor]:
        model, rows = self._model, self._examples.spread_over(self._examples.held_out_steps)
        (guess, reward, low, high), state = (
            model(rows["obs"], rows["action"]),
            model.state(rows["next_obs"]),
        )
        scores = {
            "state_error": _mean_sum((guess - state).square()),
            "reward_error": (reward - rows["reward"][:, 0]).square().mean(),
        }
        if low is None:
            return scores
        terms = bound_terms(low, high, state, self._settings.bound_quantile)
        terms |= {
            "guess_below": (low - guess).relu(),
            "guess_above": (guess - high).relu(),
            "clamped_error": (guess.clamp(low, high) - state).square(),
            "midpoint_error": ((low + high) / 2 - state).square(),
        }
        return scores | {
            "coverage": ((low <= state) & (state <= high)).float().mean(),
            "half_width": (high - low).mean() / 2,
            **{f"bounds/{name}": _mean_sum(term) for name, term in terms.items()},
        }
