"""Hierarchical PEARL: an upper level sets goals in the state space, and a lower level, one soft
actor-critic for all tasks, reaches them.

Only the storage is the reference implementation's. The rest follows HIRO (Nachum et al. 2018).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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
from mpirl.nets.models.task_belief import GoalSetter, TaskBelief, goal_inputs
from mpirl.nets.policy_state import PolicyState
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.replay.transfer import merge_buffer, restored
from mpirl.rollout.exploration import Rngs
from mpirl.settings import BatchSize, Positive, PositiveCount, Share, setting
from mpirl.storage.state import State


@dataclass(frozen=True, kw_only=True)
class HierarchicalPEARL(PEARL, without=("task_data", "dataset")):
    """Hierarchical meta-RL, in which an upper PEARL policy sets goals that a lower SAC policy
    reaches. Settings without `low_` are the upper level's.
    """

    goal_steps: PositiveCount = setting(
        5,
        "Environment steps after which the hierarchy's high-level policy sets a new goal for the "
        "low-level one.",
    )
    goal_range: Positive = setting(
        0.5,
        "Largest distance from the present state at which the high-level policy can set a goal, "
        "in each dimension of the observation.",
    )
    relabel_share: Share = setting(
        0.5,
        "Fraction of the high-level policy's replayed goals that is relabelled with the change of "
        "state that really followed.",
    )
    low_batch_size: BatchSize = setting(
        2048,
        "Transitions in each update of the hierarchy's low-level, goal-reaching policy.",
        total="total_low_batch_size",
    )
    low_gamma: Share = setting(
        0.8, "The discount factor of the hierarchy's low-level, goal-reaching policy."
    )

    def stages(self, job: Job) -> list[Stage]:
        return [HierarchyStage(job, self)]


class HierarchyReplay(TaskReplay):
    """One worker's replay buffers for a hierarchical policy, whose upper level sets goals and whose
    lower level reaches them.

    A task's buffer has a row for each goal of the upper level, while its contexts keep single
    steps. The buffer `low` holds the single steps of all tasks, each with its target state.
    """

    saved = (*TaskReplay.saved, "low", "goal", "start", "gain", "taken")
    settings: HierarchicalPEARL

    def __init__(
        self, settings: HierarchicalPEARL, tasks: list[int], weight: float, sizes: tuple[int, int]
    ) -> None:
        obs_size, _ = sizes
        # The upper level's action is a goal, which has the size of an observation.
        upper_widths = UniformSampler().widths(obs_size, obs_size) | {"steps": 1}
        super().__init__(settings, tasks, weight, {}, sizes, upper_widths)
        self.low = ReplayBuffer(settings.buffer_size, self.widths | {"target": obs_size})
        self.start = np.zeros(obs_size, np.float32)  # the state in which the present goal was set
        self.goal = np.zeros(obs_size, np.float32)  # an offset from there, in units of goal_range
        self.gain = 0.0  # the discounted return since then
        self.taken = 0  # the steps since then

    def offer_goal(self, obs: np.ndarray, goal: np.ndarray) -> None:
        """Give the low-level policy a new goal, relative to `obs`, if the last one has expired."""
        if self.taken == 0:
            self.start, self.goal = obs, goal

    @property
    def target(self) -> np.ndarray:
        """The state that the low-level policy is to reach. It is fixed until its goal expires."""
        return self.start + self.settings.goal_range * self.goal

    def learn_from(self, step: Step) -> None:
        """Store a step in the low-level policy's buffer. If the step ends a goal, also store one
        transition for the whole goal in the high-level policy's buffer.
        """
        settings = self.settings
        error = float(np.linalg.norm(self.target - step.next_obs))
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
        """Sample training batches for both levels of a hierarchical policy. The lower level's
        columns have the prefix `low_`.
        """
        settings = self.settings
        rows = super().minibatches(count, size, rng)
        # A stored goal loses its meaning as the lower level changes, unlike the real displacement.
        displacement = ((rows["next_obs"] - rows["obs"]) / settings.goal_range).clip(-1, 1)
        relabelled = rng.random(rows["reward"].shape) < settings.relabel_share
        rows["action"] = np.where(relabelled, displacement, rows["action"])
        shape = count, settings.low_batch_size
        low = self.low.take(rng.integers(self.low.oldest, self.low.added, shape).ravel())
        return rows | {f"low_{name}": column.reshape(*shape, -1) for name, column in low.items()}


class HierarchyLearner(Learner):
    """The learner of a two-level policy: PEARL chooses goals, and SAC learns to reach them."""

    def __init__(self, settings: HierarchicalPEARL, kit: Kit) -> None:
        self.settings, self._normalizer = settings, kit.normalizer
        self.high = PEARLLearner(settings, kit, action_size=kit.obs_size)
        low = SAC(
            gamma=settings.low_gamma,
            initial_alpha=0.1,
            actor_lr=settings.actor_lr,
            critic_lr=settings.critic_lr,
            tau=settings.tau,
        )
        self.low = SACLearner(low, kit.resized(2 * kit.obs_size, kit.action_size))
        self.actor = self.low.actor

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Compute the extra batch columns of hierarchical PEARL: the task contexts, the low-level
        policy's batches, and the discount over the duration of each goal.
        """
        settings = self.settings
        return self.high.prepare(rows) | {
            "low_obs": self.goal_inputs(rows["low_obs"], rows["low_target"]),
            "low_next_obs": self.goal_inputs(rows["low_next_obs"], rows["low_target"]),
            "low_action": rows["low_action"],
            "low_reward": rows["low_reward"].squeeze(-1) / settings.goal_range,
            "low_terminated": rows["low_terminated"].squeeze(-1).bool(),
            "discount": settings.gamma ** (rows["steps"].squeeze(-1) - 1),
        }

    @captured
    def update(self, batch: Batch) -> Metrics:
        """Take one gradient update of the low-level policy, and then one of the
        high-level policy.
        """
        extras = batch.extras
        low_batch = Batch(
            obs=extras["low_obs"],
            action=extras["low_action"],
            reward=extras["low_reward"],
            next_obs=extras["low_next_obs"],
            terminated=extras["low_terminated"],
            rngs=batch.rngs,
        )
        lower = self.low.update(low_batch)
        upper = self.high.update(replace(batch, discount=extras["discount"]))
        return upper | {f"low/{name}": value for name, value in lower.items()}

    def goal_inputs(self, obs: Tensor, target: Tensor) -> Tensor:
        """Return the low-level policy's network inputs, from raw observations and target states."""
        return goal_inputs(obs, target, self._normalizer, self.settings.goal_range)

    def policy_state(self) -> PolicyState:
        settings = self.settings
        return GoalSetter(
            self.high.belief, self.high.actor, settings.goal_steps, settings.goal_range
        )


class HierarchyStage(BeliefStage):
    """The training stage of hierarchical PEARL, in which a high-level policy sets each worker's
    goals and a low-level policy acts to reach them.
    """

    settings: HierarchicalPEARL
    learner: HierarchyLearner

    def __init__(self, job: Job, settings: HierarchicalPEARL) -> None:
        self._replays: list[HierarchyReplay] = []  # of the hosted workers
        super().__init__(job, settings, HierarchyLearner)
        size = settings.buffer_size * (self.row_bytes + 4 * job.env.layout.size)  # with a target
        reserve(size, "the lower level's buffers", "lower --buffer_size", workers=settings.workers)
        reserve_batches(job, settings.low_batch_size, self.learner.low, "--low_batch_size")

    @property
    def belief(self) -> TaskBelief:
        return self.learner.high.belief

    def make_experience(self, index: int) -> HierarchyReplay:
        env, settings = self.job.env, self.settings
        tasks = self.family.share(index, settings.workers)
        weight = self.family.weight(index, settings.workers)
        replay = HierarchyReplay(settings, tasks, weight, (env.layout.size, env.actions.size))
        self._replays.append(replay)
        return replay

    def act(self, rngs: Rngs) -> np.ndarray:
        # Every worker draws a goal at every step, so that its draws do not depend on the others.
        inputs = self.with_current_z(self.current_obs())
        goals = self.exploration(self.learner.high.actor, inputs, rngs)
        for worker, replay, goal in zip(self.workers, self._replays, goals, strict=True):
            replay.offer_goal(worker.env.obs, goal)
        return super().act(rngs)

    def explore(self, obs: Tensor, rngs: Rngs) -> np.ndarray:
        targets = self.job.tensor(np.stack([replay.target for replay in self._replays]))
        return self.exploration(self.learner.actor, self.learner.goal_inputs(obs, targets), rngs)
