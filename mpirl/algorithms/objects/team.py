"""DDPG for several agents (Lowe et al. 2017). They differ in what their critics see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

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
class Agent:
    actor: Actor
    sees: Sequence[int]  # its places in the team's inputs
    moves: range  # and in the team's action


class CriticGroup(Stateful):
    """Agents that share a critic, which has a head for each of the `rewards`."""

    saved = ("critic", "target_critic", "critic_optimizer", "actor_optimizers")

    def __init__(
        self,
        settings: DDPG,
        kit: Kit,
        agents: Sequence[Agent],
        inputs: CriticInputs,
        rewards: int,
        mode_place: int | None,
    ) -> None:
        """`kit` has the sizes of the whole team. Only with `all` may there be several agents.

        The critic sees the input at `mode_place`, whatever its agent's view.
        """
        sees = list(range(kit.obs_size) if inputs == "all" else agents[0].sees)
        if mode_place is not None and mode_place not in sees:
            sees.append(mode_place)
        judges = agents[0].moves if inputs == "own" else range(kit.action_size)
        self._sees = None if inputs == "all" else torch.tensor(sees, device=kit.device)
        self.agents, self._judges = agents, slice(judges.start, judges.stop)
        self.critic = kit.resized(len(sees), len(judges)).critics(rewards)
        self.target_critic = target_of(self.critic)
        self.critic_optimizer = kit.optimizer(self.critic.parameters(), settings.critic_lr)
        self.actor_optimizers: list[MpiOptimizer] = [
            kit.optimizer(agent.actor.parameters(), settings.actor_lr) for agent in agents
        ]

    def values(self, obs: Tensor, action: Tensor, critic: Critics | None = None) -> Tensor:
        """[rewards, B], from the team's inputs and action."""
        seen = obs if self._sees is None else obs.index_select(1, self._sees)
        return (critic or self.critic)(seen, action[:, self._judges])

    def load_state_dict(self, state: State) -> None:
        """A critic that was stored without the mode's input gets weights of 0 for it."""
        mlp, stored = self.critic.mlp, state["critic"]["mlp.flat"]
        inputs, width = mlp.sizes[:2]
        if stored.shape[1] == mlp.flat.shape[1] - width:
            # The mode is the last input before the actions.
            first = (inputs - (self._judges.stop - self._judges.start) - 1) * width

            def widened(flat: Tensor) -> Tensor:
                rows = flat.view(len(stored), -1)
                return torch.cat(
                    [rows[:, :first], rows.new_zeros(len(rows), width), rows[:, first:]], dim=1
                )

            state, adam = dict(state), state["critic_optimizer"]
            for name in ("critic", "target_critic"):
                state[name] = {"mlp.flat": widened(state[name]["mlp.flat"])}
            moments = {name: widened(adam[name]).ravel() for name in ("_mean", "_mean_square")}
            state["critic_optimizer"] = adam | moments
        super().load_state_dict(state)


def _robots(kit: Kit, views: Sequence[Sequence[int]]) -> tuple[Actor, list[Agent]]:
    """Each sees its view, and the goals."""
    goals = range(kit.normalizer.layout.own_size, kit.obs_size)
    seen, each = [[*view, *goals] for view in views], kit.action_size // len(views)
    actor = kit.actor_of(TeamActor, views=seen) if views[1:] else kit.actor()
    members: Any = actor.members if views[1:] else [actor]
    moves = (range(first, first + each) for first in range(0, kit.action_size, each))
    return actor, [*map(Agent, members, seen, moves)]


class TeamLearner(Learner):
    """The robots step in turn, and then the object, if it learns."""

    def __init__(
        self,
        settings: DDPG,
        kit: Kit,
        views: Sequence[Sequence[int]],
        object_agent: ObjectAgent,
        inputs: CriticInputs = "all",
        critics: int = 1,
        lowest_reward: float = -1,
    ) -> None:
        self.settings, self.object_agent = settings, object_agent
        self._target = partial(ddpg_target, settings=settings, lowest_reward=lowest_reward)
        self.sample_contents = object_agent.sample_contents
        own_actions = kit.action_size - object_agent.action_size
        self.actor, robots = _robots(kit.resized(kit.obs_size, own_actions), views)
        self.target_actor = target_of(self.actor)
        object_agent.build(kit)
        team = kit.resized(kit.obs_size + object_agent.obs_size, kit.action_size)
        groups = [robots] if inputs == "all" else [[robot] for robot in robots]
        if object_agent.actor is not None:
            places = range(kit.obs_size, team.obs_size), range(own_actions, team.action_size)
            groups.append([Agent(object_agent.actor, *places)])
        self.critic_groups = [
            CriticGroup(settings, team, agents, inputs, critics, object_agent.mode_place)
            for agents in groups
        ]

    @captured
    def update(self, batch: Batch) -> Metrics:
        settings, object_agent = self.settings, self.object_agent
        metrics, joint = object_agent.fit(batch), object_agent.joined(batch)
        with torch.no_grad():
            next_action = object_agent.complete_next(joint, self.target_actor(batch.next_obs))
        for side in self.critic_groups:
            prefix = "object_" if side.agents[0].actor is object_agent.actor else ""
            target_values = partial(side.values, critic=side.target_critic)
            target = self._target(lambda _: next_action, target_values, joint)
            metrics[f"loss/{prefix}critic"] = loss = ddpg_critic_loss(side.values, joint, target)
            side.critic_optimizer.minimize(loss)
            joint = replace(joint, report_errors=None)  # the robots' critic sets the priorities
            for agent, optimizer in zip(side.agents, side.actor_optimizers, strict=True):
                action = object_agent.complete(joint, self.actor(batch.obs))
                own = slice(agent.moves.start, agent.moves.stop)
                penalty = settings.action_l2 * action[:, own].square().mean()  # on its own part
                loss = penalty - side.values(joint.obs, action).sum() / len(action)
                metrics[f"loss/{prefix}actor"] = loss
                optimizer.minimize(loss)

        if batch.every(settings.target_interval):
            pairs = [(side.target_critic, side.critic) for side in self.critic_groups]
            for kept, learned in (*pairs, (self.target_actor, self.actor), *object_agent.targets()):
                move_towards(kept, learned, settings.tau)
        return metrics

    def observe(self, obs: np.ndarray) -> None:
        self.object_agent.observe(obs)

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.object_agent.prepare(rows)

    def tested_actor(self) -> Actor:
        return self.target_actor if self.settings.test_with_polyak else self.actor
