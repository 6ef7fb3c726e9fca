"""Behaviour cloning (Pomerleau 1989): the policy is fitted to the actions of a dataset."""

from dataclasses import dataclass

from torch import Tensor

from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import DatasetStage
from mpirl.engine.supervised_data import Columns, SupervisedDataset, SupervisedSettings
from mpirl.mpi.world import World
from mpirl.nets.actor_critic import Actor
from mpirl.nets.stochastic import Categorical
from mpirl.policy.policy import Policy
from mpirl.settings.networks import InputSettings, NetworkSettings


@dataclass(frozen=True, kw_only=True)
class BC(SupervisedSettings, NetworkSettings, InputSettings):
    """Behaviour cloning of a dataset."""

    def stages(self, job: Job) -> list[Stage]:
        examples = SupervisedDataset(
            job, self.dataset, self.validation_share, rewards=False, outcomes=False
        )
        kit = Kit(job)
        normalizer = kit.normalizer
        seen = examples.spread_over(examples.training_steps)["obs"]
        normalizer.add(seen.cpu().numpy(), World(None))
        actor = kit.actor_of(Categorical) if job.is_discrete else kit.actor()
        policy = Policy(normalizer, actor, job.env.actions)
        optimizer = kit.optimizer(actor.parameters(), self.lr)
        reserve_batches(job, self.batch_size, actor, "--batch_size")
        objective = CloningObjective(policy, examples, self.batch_size)
        return [DatasetStage(job, policy.networks, optimizer, objective, examples, policy)]


def bc_loss(actor: Actor, inputs: Tensor, action: Tensor) -> Tensor:
    """The cross-entropy of a choice, or else the squared distance to the action."""
    if isinstance(actor, Categorical):
        return -actor.log_prob(actor.head(inputs), action).mean()
    return (actor(inputs) - action).square().sum(dim=-1).mean()


class CloningObjective:
    def __init__(self, policy: Policy, examples: SupervisedDataset, batch_size: int) -> None:
        self._policy, self._examples, self._batch_size = policy, examples, batch_size

    def loss(self) -> Tensor:
        return self._loss(self._examples.batch(self._batch_size))

    def test(self) -> dict[str, Tensor]:
        return {"error": self._loss(self._examples.spread_over(self._examples.held_out_steps))}

    def _loss(self, rows: Columns) -> Tensor:
        return bc_loss(self._policy.actor, self._policy.normalizer(rows["obs"]), rows["action"])
