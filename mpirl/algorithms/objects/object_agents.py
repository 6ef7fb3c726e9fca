"""Classes that make the manipulated object one of the agents in multi-agent DDPG, beside the
robots. They supply its part of the joint observation and action.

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
    """The interface through which a manipulated object takes part in multi-agent DDPG as an agent.
    This base class adds nothing, for a team of robots alone.
    """

    obs_size = action_size = 0  # the values that it adds to the team's inputs and action
    actor: Actor | None = None  # if it learns
    sample_contents = SampleContents()
    mode_index: int | None = None  # of the input that says whether the episode is actuated

    def act(self, obs: Tensor) -> Tensor:
        """Return the action [B, action_size] that the manipulated object takes as an agent, given
        the robots' raw observations.
        """
        return obs.new_zeros(len(obs), 0)

    def observe(self, obs: np.ndarray) -> None:
        """Update this agent's input normalizer from newly collected raw observations.
        Collective.
        """

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Compute the extra batch columns that this agent needs, from raw sampled transitions."""
        return {}

    def fit(self, batch: Batch) -> Metrics:
        """Take a gradient step on any auxiliary model of this agent, such as an inverse model, and
        return metrics. Collective.
        """
        return {}

    def joined(self, batch: Batch) -> Batch:
        """Return the batch with all agents' joint observation and action, for the critics."""
        return batch

    def complete(self, joint: Batch, robots: Tensor) -> Tensor:
        """Return the joint action for an actor's loss: the robots' action, followed by that of the
        manipulated object, which is an agent too.
        """
        return robots

    def complete_next(self, joint: Batch, robots: Tensor) -> Tensor:
        """Return the next joint action for a critic's target: the robots' action, followed by that
        of the manipulated object, which is an agent too.
        """
        return robots

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return this agent's (target network, online network) pairs, for Polyak averaging."""
        return []


class ActuatedObject(ObjectAgent):
    """The base class for a manipulated object that acts as an agent in some episodes. In the others
    only the robots move it, and the critics get a substitute for its action.
    """

    sample_contents = SampleContents(info_keys=("actuated",))

    def __init__(self, action_size: int) -> None:
        self.action_size = action_size

    def act(self, obs: Tensor) -> Tensor:
        raise NotImplementedError

    def stand_ins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the actions, for this step and the next, that the critics are given for the
        manipulated object in episodes where it takes none and only the robots move it.
        """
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
        """Return the action that this agent's policy chooses in the batch's states."""
        raise NotImplementedError

    def chosen_next(self, joint: Batch) -> Tensor:
        """Return the action that this agent's target policy chooses in the batch's next states."""
        raise NotImplementedError


def _team_action(joint: Batch, robots: Tensor, own: Tensor, stand_in: str) -> Tensor:
    """Return the joint action of the robots and the object that they manipulate.

    The object's part is `own` in episodes where it acts as an agent, and otherwise the substitute
    in the batch's column `stand_in`.
    """
    actuated = joint.extras["actuated"] > 0
    return torch.cat([robots, torch.where(actuated, own, joint.extras[stand_in])], dim=1)


class LearningObject(ActuatedObject):
    """A manipulated object as a learning agent of multi-agent DDPG, with its own actor and its own
    observation z. In episodes where only the robots move it, its action counts as 0.
    """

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
        """Compute the manipulated object's own normalized observation from the robots' raw one."""
        views = self._job.tensor(self._views.joined(obs.flatten(0, -2).cpu().numpy()))
        return self.normalizer(views).unflatten(0, obs.shape[:-1])


class EstimatedObject(LearningObject):
    """A manipulated object as a learning agent of multi-agent DDPG, whose action is estimated from
    its motion in episodes where only the robots move it.

    An inverse model J(achieved goal, next achieved goal) learns that from the episodes in which the
    object acts.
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
    """A manipulated object as an agent of multi-agent DDPG, with a pre-trained, frozen policy. In
    episodes where only the robots move it, an inverse model infers its action from its motion.
    """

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
