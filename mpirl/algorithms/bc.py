"""Behaviour cloning (Pomerleau 1989): the policy is fitted to the actions of a dataset."""

from dataclasses import dataclass

from torch import Tensor

from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.stage import Stage
from mpirl.engine.supervised import DatasetStage
from mpirl.engine.supervised_data import SupervisedDataset, SupervisedSettings, TensorRows
from mpirl.mpi.world import World
from mpirl.nets.actor_critic import Actor
from mpirl.nets.stochastic import Categorical
from mpirl.policy.policy import Policy
from mpirl.settings.networks import InputSettings, NetworkSettings


@dataclass(frozen=True, kw_only=True)
class BC(SupervisedSettings, NetworkSettings, InputSettings):
    """Behaviour cloning: supervised learning of a policy from the actions in a dataset."""

    def stages(self, job: Job) -> list[Stage]:
        dataset = SupervisedDataset(
            job,
            self.dataset,
            self.validation_share,
            needs_rewards=False,
            needs_next_obs=False,
            choose=self.chosen_amount,
        )
        kit = Kit(job)
        normalizer = kit.normalizer
        obs = dataset.spread_over(dataset.training_steps)["obs"]
        normalizer.add(obs.cpu().numpy(), World(None))  # every rank has the same rows
        actor = kit.actor_of(Categorical) if job.is_discrete else kit.actor()
        policy = Policy(normalizer, actor, job.env.actions)
        optimizer = kit.optimizer(actor.parameters(), self.lr)
        reserve_batches(job, self.batch_size, actor, "--batch_size")
        objective = CloningObjective(policy, dataset, self.batch_size)
        return [DatasetStage(job, policy.networks, optimizer, objective, dataset, policy)]


def bc_loss(actor: Actor, inputs: Tensor, action: Tensor) -> Tensor:
    """Return the cross-entropy of discrete actions, or the squared error of continuous ones."""
    if isinstance(actor, Categorical):
        return -actor.log_prob(actor.head(inputs), action).mean()
    return (actor(inputs) - action).square().sum(dim=-1).mean()


class CloningObjective:
    """The behaviour cloning loss of a policy, on a dataset's training and held-out transitions."""

    def __init__(self, policy: Policy, dataset: SupervisedDataset, batch_size: int) -> None:
        self._policy, self._dataset, self._batch_size = policy, dataset, batch_size

    def loss(self) -> Tensor:
        return self._loss(self._dataset.batch(self._batch_size))

    def test(self) -> dict[str, Tensor]:
        return {"error": self._loss(self._dataset.spread_over(self._dataset.held_out_steps))}

    def _loss(self, rows: TensorRows) -> Tensor:
        return bc_loss(self._policy.actor, self._policy.normalizer(rows["obs"]), rows["action"])
