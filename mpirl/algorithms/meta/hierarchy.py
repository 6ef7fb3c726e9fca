"""PEARL sets goals in the state space, and one soft actor-critic for all tasks reaches them.

Only the storage is the reference implementation's. The rest follows HIRO (Nachum et al. 2018).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from mpirl import logger
from mpirl.algorithms.meta.pearl import PEARL, BeliefStage, PEARLLearner
from mpirl.algorithms.meta.task_replay import TaskReplay
from mpirl.algorithms.sac import SAC, SACLearner
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.learner import Metrics, captured
from mpirl.engine.off_policy.batch import Batch
from mpirl.engine.off_policy.learner import Learner
from mpirl.engine.stage import Stage
from mpirl.envs.stepping import Step
from mpirl.memory import reserve
from mpirl.nets.models.task_belief import GoalSetter, goal_inputs
from mpirl.nets.policy_state import PolicyState
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.replay.transfer import merge_buffer, restored
from mpirl.rollout.exploration import Rngs
from mpirl.settings import BatchSize, Positive, PositiveCount, Share, setting
from mpirl.storage.state import State


@dataclass(frozen=True, kw_only=True)
class HierarchicalPEARL(PEARL, without=("task_data",)):
    """PEARL over a goal-reaching SAC. Settings are those of the upper level, unless they say so."""

    goal_steps: PositiveCount = setting(5, "Steps for which a goal stands.")
    goal_range: Positive = setting(0.5, "How far it may lie in each value of the observation.")
    relabel_share: Share = setting(
        0.5, "Share of goals replaced by the displacement that followed."
    )
    low_batch_size: BatchSize = setting(
        2048, "Samples in an update of the lower level.", total="total_low_batch_size"
    )
    low_gamma: Share = setting(0.8, "Its discount per step.")

    def stages(self, job: Job) -> list[Stage]:
        return [HierarchyStage(job, self)]


class HierarchyReplay(TaskReplay):
    """A task's buffer has a row for each goal, and its contexts keep single steps. One more buffer
    holds the steps of all tasks with their target state, which stays put while a goal stands.
    """

    saved = (*TaskReplay.saved, "low", "goal", "start", "gain", "taken")

    def __init__(
        self, settings: HierarchicalPEARL, tasks: list[int], weight: float, sizes: tuple[int, int]
    ) -> None:
        size = sizes[0]
        super().__init__(
            settings, tasks, weight, {}, sizes, UniformSampler().widths(size, size) | {"steps": 1}
        )
        self.low = ReplayBuffer(settings.buffer_size, self.widths | {"target": size})
        self.goal, self.start = np.zeros((2, size), np.float32)  # the goal is in units of its range
        self.gain, self.taken = 0.0, 0

    @property
    def target(self) -> np.ndarray:
        return self.start + self.settings.goal_range * self.goal

    def learn_from(self, step: Step) -> None:
        settings, error = self.settings, float(np.linalg.norm(self.target - step.next_obs))
        self.low.add(**step._asdict() | {"reward": -error, "target": self.target})
        self.gain += settings.gamma**self.taken * step.reward
        self.taken += 1
        if self.taken == settings.goal_steps:
            logger.logkv_mean("subgoal_error", error)
        # The very first goal is stored early, so that there is always a row to learn from.
        if self.taken == settings.goal_steps or step.ends_episode or not self.buffers.tasks:
            whole = step._replace(obs=self.start, action=self.goal, reward=self.gain)
            self.buffers[self.task].add(**whole._asdict(), steps=self.taken)
            self.gain, self.taken = 0.0, 0

    def merge(self, state: State) -> bool:
        fits = state.get("low", {}).get("widths") == self.low.widths
        if fits:
            merge_buffer(self.low, restored(state["low"]))
        return super().merge(state) and fits

    def minibatches(self, count: int, size: int, rng: np.random.Generator) -> Rows:
        settings, rows = self.settings, super().minibatches(count, size, rng)
        # A stored goal means less as the lower level changes, unlike the way that was really made.
        made = ((rows["next_obs"] - rows["obs"]) / settings.goal_range).clip(-1, 1)
        relabelled = rng.random(rows["reward"].shape) < settings.relabel_share
        rows["action"] = np.where(relabelled, made, rows["action"])
        shape = count, settings.low_batch_size
        low = self.low.take(rng.integers(self.low.oldest, self.low.added, shape).ravel())
        return rows | {f"low_{name}": column.reshape(*shape, -1) for name, column in low.items()}


class HierarchyLearner(Learner):
    def __init__(self, settings: HierarchicalPEARL, kit: Kit) -> None:
        self.settings, self._normalizer = settings, kit.normalizer
        self.high = PEARLLearner(settings, kit, action_size=kit.obs_size)
        rates: Any = {name: getattr(settings, name) for name in ("actor_lr", "critic_lr", "tau")}
        low = SAC(gamma=settings.low_gamma, initial_alpha=0.1, **rates)
        self.low = SACLearner(low, kit.resized(2 * kit.obs_size, kit.action_size))
        self.actor = self.low.actor

    @property
    def belief(self) -> PolicyState:
        return self.high.belief

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        settings, extras = self.settings, self.high.prepare(rows)
        for name in ("low_obs", "low_next_obs"):
            extras[name] = self.goal_inputs(rows[name], rows["low_target"])
        return extras | {
            "low_action": rows["low_action"],
            "low_reward": rows["low_reward"].squeeze(-1) / settings.goal_range,
            "low_terminated": rows["low_terminated"].squeeze(-1).bool(),
            "discount": settings.gamma ** (rows["steps"].squeeze(-1) - 1),
        }

    @captured
    def update(self, batch: Batch) -> Metrics:
        extras = batch.extras
        low: Any = {name.removeprefix("low_"): extras[name] for name in extras if "low_" in name}
        lower = self.low.update(Batch(**low, rngs=batch.rngs))
        upper = self.high.update(replace(batch, discount=extras["discount"]))
        return upper | {f"low/{name}": value for name, value in lower.items()}

    def goal_inputs(self, obs: Tensor, target: Tensor) -> Tensor:
        return goal_inputs(obs, target, self._normalizer, self.settings.goal_range)

    def policy_state(self) -> PolicyState:
        settings = self.settings
        return GoalSetter(
            self.high.belief, self.high.actor, settings.goal_steps, settings.goal_range
        )


class HierarchyStage(BeliefStage):
    def __init__(self, job: Job, settings: HierarchicalPEARL) -> None:
        super().__init__(job, HierarchyLearner)
        size = settings.buffer_size * (self.row_bytes + 4 * job.env.layout.size)  # with a target
        reserve(size, "the lower level's buffers", "lower --buffer_size", workers=settings.workers)
        reserve_batches(job, settings.low_batch_size, self.learner.low, "--low_batch_size")

    def make_experience(self, index: int) -> HierarchyReplay:
        env, settings = self.job.env, self.settings
        assert isinstance(settings, HierarchicalPEARL)
        tasks = self.family.share(index, settings.workers)
        weight = self.family.weight(index, settings.workers)
        return HierarchyReplay(settings, tasks, weight, (env.layout.size, env.actions.size))

    def act(self, rngs: Rngs) -> np.ndarray:
        """Every worker draws a goal, so that its stream does not depend on the others'."""
        obs = self.current_obs()
        goals = self.exploration(self.learner.high.actor, self.believing(obs), rngs)
        for worker, goal in zip(self.workers, goals, strict=True):
            memory: Any = worker.experience
            if memory.taken == 0:
                memory.start, memory.goal = worker.env.obs, goal
        return super().act(rngs)

    def explore(self, obs: Tensor, rngs: Rngs) -> np.ndarray:
        memories: list[Any] = [worker.experience for worker in self.workers]
        targets = self.job.tensor(np.stack([memory.target for memory in memories]))
        return self.exploration(self.learner.actor, self.learner.goal_inputs(obs, targets), rngs)
