"""The object as an agent in the robots' team: where its part of the joint action comes from.

In an *actuated* episode, the object takes actions of its own. In a *passive* one only the robots
move it, and the critics get a stand-in for its action.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.algorithms.objects.locomotion_rewards import LocomotionRewards
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.learner import Metrics
from mpirl.engine.off_policy.batch import Batch
from mpirl.envs.objects.views import ObjectViews
from mpirl.envs.spaces import ObservationLayout
from mpirl.nets.actor_critic import Actor, target_of
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.replay.samplers import SampleContents
from mpirl.settings.replay import ReplaySettings
from mpirl.storage.state import Declaration, Stateful

_THREE_STATES = "obs", "next_obs", "third_obs"


class ObjectAgent(Stateful):
    """The object's part in a team's update. This base class adds nothing, for robots alone."""

    obs_size = action_size = 0  # the values that it adds to the team's inputs and action
    actor: Actor | None = None  # if it learns
    sample_contents = SampleContents()
    mode_index: int | None = None  # of the input that says whether the episode is actuated

    def act(self, obs: Tensor) -> Tensor:
        """Return the object's action [B, action_size], given the robots' raw observations."""
        return obs.new_zeros(len(obs), 0)

    def observe(self, obs: np.ndarray) -> None:
        """Update the object's own statistics from a cycle's raw observations. Collective."""

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Compute the `extras` that the object needs in batches, from the raw sampled columns."""
        return {}

    def fit(self, batch: Batch) -> Metrics:
        """Step any other model that the object learns, and return metrics. Collective."""
        return {}

    def joined(self, batch: Batch) -> Batch:
        """Return the batch with the whole team's inputs and action, as the critics see them."""
        return batch

    def complete(self, joint: Batch, robots: Tensor) -> Tensor:
        """Append the object's action to the robots', for an actor's loss."""
        return robots

    def complete_next(self, joint: Batch, robots: Tensor) -> Tensor:
        """Append the object's next action to the robots', for a critic's target."""
        return robots

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return the object's pairs of a target network and the network that it follows."""
        return []


class ActuatedObject(ObjectAgent):
    """The base class of objects that act when actuated, and have a stand-in action when passive."""

    sample_contents = SampleContents(info_keys=("actuated",))

    def __init__(self, action_size: int) -> None:
        self.action_size = action_size

    def act(self, obs: Tensor) -> Tensor:
        raise NotImplementedError

    def stand_ins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the actions that stand in for a passive object's, in this step and in the next."""
        still = torch.zeros_like(batch.action[:, -self.action_size :])
        return still, still

    def joined(self, batch: Batch) -> Batch:
        with torch.no_grad():
            now, following = self.stand_ins(batch)
        joint = replace(batch, extras={**batch.extras, "stand_in": now, "next_stand_in": following})
        robots, stored = batch.action[:, : -self.action_size], batch.action[:, -self.action_size :]
        return replace(joint, action=_team_action(joint, robots, stored, "stand_in"))

    def complete(self, joint: Batch, robots: Tensor) -> Tensor:
        return _team_action(joint, robots, self.chosen(joint), "stand_in")

    def complete_next(self, joint: Batch, robots: Tensor) -> Tensor:
        return _team_action(joint, robots, self.chosen_next(joint), "next_stand_in")

    def chosen(self, joint: Batch) -> Tensor:
        """Return the action that the object's policy chooses in the batch's states."""
        raise NotImplementedError

    def chosen_next(self, joint: Batch) -> Tensor:
        """Return the action that the object's target policy chooses in the batch's next states."""
        raise NotImplementedError


def _team_action(joint: Batch, robots: Tensor, own: Tensor, stand_in: str) -> Tensor:
    """Append to the robots' action the object's `own` if actuated, or else the extra `stand_in`."""
    actuated = joint.extras["actuated"] > 0
    return torch.cat([robots, torch.where(actuated, own, joint.extras[stand_in])], dim=1)


class LearningObject(ActuatedObject):
    """An object that learns an actor on its own view z. Its stand-in is the action 0."""

    saved: ClassVar[Declaration] = ("normalizer", "actor", "target_actor")
    actor: Actor

    def __init__(self, job: Job, views: ObjectViews, action_size: int, kit: Kit) -> None:
        super().__init__(action_size)
        self._job, self._views = job, views
        self.mode_index = views.mode_place
        self.obs_size = views.joined(job.env.obs[None]).shape[1]
        rules = replace(InputRules.of(job.settings), relative_goals=False)
        self.normalizer = Normalizer(ObservationLayout.flat(self.obs_size), rules).to(job.device)
        self.actor = kit.resized(self.obs_size, self.action_size).actor()
        self.target_actor = target_of(self.actor)

    def observe(self, obs: np.ndarray) -> None:
        self.normalizer.add(self._views.joined(obs), self._job.world)

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        views = {"z": self._view(rows["obs"]), "next_z": self._view(rows["next_obs"])}
        return views | {"actuated": rows["actuated"]}

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self._view(obs))

    def joined(self, batch: Batch) -> Batch:
        obs = torch.cat([batch.obs, batch.extras["z"]], dim=1)
        next_obs = torch.cat([batch.next_obs, batch.extras["next_z"]], dim=1)
        return replace(super().joined(batch), obs=obs, next_obs=next_obs)

    def chosen(self, joint: Batch) -> Tensor:
        return self.actor(joint.extras["z"])

    def chosen_next(self, joint: Batch) -> Tensor:
        return self.target_actor(joint.extras["next_z"])

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target_actor, self.actor)]

    def _view(self, obs: Tensor) -> Tensor:
        """Return the object's normalized view of the robots' raw observations."""
        views = self._job.tensor(self._views.joined(obs.flatten(0, -2).cpu().numpy()))
        return self.normalizer(views).unflatten(0, obs.shape[:-1])


class EstimatedObject(LearningObject):
    """A learning object whose stand-in is estimated from its motion.

    An inverse model J(achieved goal, next achieved goal) learns that from the actuated episodes.
    """

    saved = (*LearningObject.saved, "inverse", "optimizer")
    sample_contents = SampleContents(successor=True, info_keys=("actuated",))
    MOTION_UNIT = 0.05  # a full step of mpirl's objects, so that J's inputs have a useful scale

    def __init__(self, job: Job, views: ObjectViews, action_size: int, kit: Kit) -> None:
        super().__init__(job, views, action_size, kit)
        self.inverse = kit.network(2 * job.env.layout.goal_size, action_size)
        lr = job.settings_as(ReplaySettings).critic_lr
        self.optimizer = kit.optimizer(self.inverse.parameters(), lr)

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        achieved = self._job.env.layout.achieved
        first, second, third = (rows[name][..., achieved] for name in _THREE_STATES)
        return super().prepare(rows) | {
            "motion": torch.cat([first, (second - first) / self.MOTION_UNIT], dim=-1),
            "next_motion": torch.cat([second, (third - second) / self.MOTION_UNIT], dim=-1),
        }

    def fit(self, batch: Batch) -> Metrics:
        error = self.inverse(batch.extras["motion"])[0] - batch.action[:, -self.action_size :]
        loss = (batch.extras["actuated"] * error.square()).mean()
        self.optimizer.minimize(loss)
        return {"loss/inverse": loss}

    def stand_ins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        now, following = (self.inverse(batch.extras[name])[0] for name in ("motion", "next_motion"))
        return now, following


class FrozenObject(ActuatedObject):
    """An object that acts by a frozen object model, whose inverse model gives the stand-in."""

    sample_contents = SampleContents(successor=True, info_keys=("actuated",))

    def __init__(self, rewards: LocomotionRewards) -> None:
        super().__init__(sum(model.actor.sizes[-1] for model in rewards.by_view))
        self._models, self._seen = rewards.by_view, rewards.seen
        self.mode_index = rewards.views.mode_place

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first, second, third = (self._views(rows[name].flatten(0, 1)) for name in _THREE_STATES)
        actions = {"chosen": self._chosen(first), "next_chosen": self._chosen(second)}
        actions["inferred"] = self._inferred(first, second)
        actions["next_inferred"] = self._inferred(second, third)
        shaped = {name: part.unflatten(0, rows["obs"].shape[:2]) for name, part in actions.items()}
        return shaped | {"actuated": rows["actuated"]}

    def act(self, obs: Tensor) -> Tensor:
        return self._chosen(self._views(obs))

    def stand_ins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.extras["inferred"], batch.extras["next_inferred"]

    def chosen(self, joint: Batch) -> Tensor:
        return joint.extras["chosen"]

    def chosen_next(self, joint: Batch) -> Tensor:
        return joint.extras["next_chosen"]

    def _views(self, obs: Tensor) -> list[Tensor]:
        return [m.normalizer(view) for m, view in zip(self._models, self._seen(obs), strict=True)]

    def _chosen(self, views: list[Tensor]) -> Tensor:
        return torch.cat([m.actor(z) for m, z in zip(self._models, views, strict=True)], dim=1)

    def _inferred(self, views: list[Tensor], later: list[Tensor]) -> Tensor:
        triples = zip(self._models, views, later, strict=True)
        return torch.cat([model.infer(z, next_z) for model, z, next_z in triples], dim=1)
