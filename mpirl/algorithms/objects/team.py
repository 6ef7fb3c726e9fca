"""Multi-agent DDPG (Lowe et al. 2017), whose variants differ in what each critic sees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.ddpg import DDPG, ddpg_critic_loss, ddpg_target
from mpirl.algorithms.objects.object_agents import ObjectAgent
from mpirl.engine.kit import Kit
from mpirl.engine.learner import Metrics, captured
from mpirl.engine.off_policy.batch import Batch
from mpirl.engine.off_policy.learner import Learner
from mpirl.nets.actor_critic import Actor, Critics, move_towards, target_of
from mpirl.nets.models.team_actor import TeamActor
from mpirl.optim import MpiOptimizer
from mpirl.storage.state import State, Stateful

CriticInputs = Literal["all", "actions", "own"]


@dataclass(frozen=True)
class TeamMember:
    """One agent of multi-agent DDPG: its actor, and its parts of the joint input and action."""

    actor: Actor
    input_indices: Sequence[int]  # which of the team's inputs it sees
    action_indices: range  # which values of the team's action it chooses


class CriticGroup(Stateful):
    """Agents that share a critic, with the optimizers of that critic and of their actors.

    The critic has a head for each of `rewards` rewards.
    """

    saved = ("critic", "target_critic", "critic_optimizer", "actor_optimizers")

    def __init__(
        self,
        settings: DDPG,
        kit: Kit,
        agents: Sequence[TeamMember],
        inputs: CriticInputs,
        rewards: int,
        mode_index: int | None,
    ) -> None:
        """Build a critic, its target network, and the optimizers for a group of agents.

        `kit` has the sizes of the whole team. Several agents need `inputs` to be `all`. The input
        at `mode_index` says whether the manipulated object acts as an agent in this episode, and
        the critic always sees it.
        """
        self.agents = agents
        seen = list(range(kit.obs_size) if inputs == "all" else agents[0].input_indices)
        if mode_index is not None and mode_index not in seen:
            seen.append(mode_index)
        self._input_indices = None if inputs == "all" else torch.tensor(seen, device=kit.device)
        actions = agents[0].action_indices if inputs == "own" else range(kit.action_size)
        self._action_slice = slice(actions.start, actions.stop)
        self.critic = kit.resized(len(seen), len(actions)).critics(rewards)
        self.target_critic = target_of(self.critic)
        self.critic_optimizer = kit.optimizer(self.critic.parameters(), settings.critic_lr)
        self.actor_optimizers: list[MpiOptimizer] = [
            kit.optimizer(agent.actor.parameters(), settings.actor_lr) for agent in agents
        ]

    def values(self, obs: Tensor, action: Tensor, critic: Critics | None = None) -> Tensor:
        """Return the critic's Q-values [rewards, B], given the joint observation and action."""
        seen = obs if self._input_indices is None else obs.index_select(1, self._input_indices)
        return (critic or self.critic)(seen, action[:, self._action_slice])

    def load_state_dict(self, state: State) -> None:
        """Restore the critic and the optimizers from a checkpoint.

        If the stored critic lacks the input that says whether the manipulated object acts as an
        agent, that input gets weights of 0.
        """
        mlp, stored = self.critic.mlp, state["critic"]["mlp.flat"]
        inputs, width = mlp.sizes[:2]
        if stored.shape[1] == mlp.flat.shape[1] - width:
            # The mode is the last input before the actions.
            first = (inputs - (self._action_slice.stop - self._action_slice.start) - 1) * width

            def widened(flat: Tensor) -> Tensor:
                rows = flat.view(len(stored), -1)
                return torch.cat(
                    [rows[:, :first], rows.new_zeros(len(rows), width), rows[:, first:]], dim=1
                )

            state = dict(state)
            adam = state["critic_optimizer"]
            for name in ("critic", "target_critic"):
                state[name] = {"mlp.flat": widened(state[name]["mlp.flat"])}
            moments = {name: widened(adam[name]).ravel() for name in ("_mean", "_mean_square")}
            state["critic_optimizer"] = adam | moments
        super().load_state_dict(state)


def _robots(kit: Kit, views: Sequence[Sequence[int]]) -> tuple[Actor, list[TeamMember]]:
    """Build the robots' joint actor, and return it with one agent record for each robot.

    A robot's actor sees its own part of the observation, and the goals.
    """
    goal_indices = range(kit.normalizer.layout.own_size, kit.obs_size)
    inputs = [[*view, *goal_indices] for view in views]
    if len(views) == 1:
        actor = kit.actor()
        return actor, [TeamMember(actor, inputs[0], range(kit.action_size))]
    team_actor = kit.actor_of(TeamActor, views=inputs)
    size = kit.action_size // len(views)
    members = [
        TeamMember(cast(Actor, actor), inputs[robot], range(robot * size, (robot + 1) * size))
        for robot, actor in enumerate(team_actor.members)
    ]
    return team_actor, members


class TeamLearner(Learner):
    """The networks and update of multi-agent DDPG: an actor for each robot, optionally one for the
    manipulated object, and their critics.
    """

    def __init__(
        self,
        settings: DDPG,
        kit: Kit,
        views: Sequence[Sequence[int]],
        make_object_agent: Callable[[Kit], ObjectAgent] = lambda _: ObjectAgent(),
        object_action_size: int = 0,
        inputs: CriticInputs = "all",
        critics: int = 1,
        lowest_reward: float = -1,
    ) -> None:
        """Build the actors and critics of all agents.

        `views` holds each robot's indices in the observation. The manipulated object's actions come
        last in the joint action.
        """
        self.settings = settings
        self._target = partial(ddpg_target, settings=settings, lowest_reward=lowest_reward)
        robot_action_size = kit.action_size - object_action_size
        self.actor, robots = _robots(kit.resized(kit.obs_size, robot_action_size), views)
        self.target_actor = target_of(self.actor)
        self.object_agent = object_agent = make_object_agent(kit)
        self.sample_contents = object_agent.sample_contents
        team = kit.resized(kit.obs_size + object_agent.obs_size, kit.action_size)
        groups = [robots] if inputs == "all" else [[robot] for robot in robots]
        if object_agent.actor is not None:
            input_indices = range(kit.obs_size, team.obs_size)
            action_indices = range(robot_action_size, team.action_size)
            groups.append([TeamMember(object_agent.actor, input_indices, action_indices)])
        self.critic_groups = [
            CriticGroup(settings, team, agents, inputs, critics, object_agent.mode_index)
            for agents in groups
        ]

    @captured
    def update(self, batch: Batch) -> Metrics:
        """Take one multi-agent DDPG update: step each critic and then its agents' actors, first for
        the robots and then for the manipulated object.
        """
        settings, object_agent = self.settings, self.object_agent
        metrics = object_agent.fit(batch)
        joint = object_agent.joined(batch)
        with torch.no_grad():
            next_action = object_agent.complete_next(joint, self.target_actor(batch.next_obs))
        for group in self.critic_groups:
            prefix = "object_" if group.agents[0].actor is object_agent.actor else ""
            target_values = partial(group.values, critic=group.target_critic)
            target = self._target(lambda _: next_action, target_values, joint)
            metrics[f"loss/{prefix}critic"] = loss = ddpg_critic_loss(group.values, joint, target)
            group.critic_optimizer.minimize(loss)
            joint = replace(joint, report_errors=None)  # the robots' critic sets the priorities
            for agent, optimizer in zip(group.agents, group.actor_optimizers, strict=True):
                action = object_agent.complete(joint, self.actor(batch.obs))
                own = slice(agent.action_indices.start, agent.action_indices.stop)
                penalty = settings.action_l2 * action[:, own].square().mean()  # on its own part
                loss = penalty - group.values(joint.obs, action).sum() / len(action)
                metrics[f"loss/{prefix}actor"] = loss
                optimizer.minimize(loss)

        if batch.every(settings.target_interval):
            pairs = [(group.target_critic, group.critic) for group in self.critic_groups]
            pairs_of_actors = [(self.target_actor, self.actor), *object_agent.targets()]
            for target_network, network in (*pairs, *pairs_of_actors):
                move_towards(target_network, network, settings.tau)
        return metrics

    def observe(self, obs: np.ndarray) -> None:
        self.object_agent.observe(obs)

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.object_agent.prepare(rows)

    def tested_actor(self) -> Actor:
        return self.target_actor if self.settings.test_with_polyak else self.actor
