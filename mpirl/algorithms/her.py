"""Hindsight experience replay (Andrychowicz et al. 2017): DDPG on transitions with new goals.

A failed episode is a success for the goals that it did reach. So when a transition is sampled, its
goal is replaced, with probability k/(k+1), by one that was achieved later in its episode, and the
environment's `compute_reward` gives the reward for that goal. The replay does this for every
off-policy algorithm whose `replay_strategy` asks for it.
"""

from dataclasses import dataclass

from mpirl import extend
from mpirl.algorithms.ddpg import DDPG


@dataclass(frozen=True, kw_only=True)
class HER(DDPG):
    """DDPG with hindsight experience replay, for environments with goals."""

    env = "FetchReach-v4"
    replay_strategy = "future"
    layers: int = 3
    gamma = 0.98
    updates_per_step = 0.5
    tau = 0.05
    target_interval = 10
    noise_eps = 0.2
    random_eps = 0.3
    action_l2 = 1.0
    norm_clip = 5.0
    n_test_rollouts = 24

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        job.require_goals()
        return super().stages(job)
