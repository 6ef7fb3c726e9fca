"""Gives an on-policy learner a direction in rollouts whose rewards say nothing about its actions.

If every step has the same reward and no episode ends, the true advantages are all 0. The estimated
ones are the value network's errors, and standardizing makes them as large as any signal. A ReLU
network that is fitted to a negative constant rates unusual states lowest, so the policy would learn
to keep still and never find the goal. A bonus for unusual states turns that around.
"""

from collections.abc import Sequence

import numpy as np
import torch

from mpirl.engine.job import Job
from mpirl.engine.on_policy.store import real_steps
from mpirl.mpi import mpi_moments
from mpirl.nets.normalizer import Normalizer
from mpirl.replay.buffer import Rows

_WEIGHT = 0.7  # the bonus's standard deviation, as a share of the cost of a step
_WEIGHT_WITHOUT_COST = 0.03


def has_nothing_to_learn(
    job: Job, rollouts: Sequence[Rows], rewards: np.ndarray, *, has_seen_reward: bool
) -> bool:
    """Tell whether all workers' `rewards` are equal, and better ones must be sought. Collective.

    That is so if each step has the same cost and no episode terminates, or if no reward has ever
    been seen. A constant positive reward, or none after penalties, may be the best there is.
    """
    terminates = any(steps["terminated"].any() for steps in rollouts)
    real = rewards[real_steps(rollouts)].astype(float)
    extremes = np.array([real.max(initial=-np.inf), -real.min(initial=np.inf), terminates], float)
    highest, minus_lowest, any_terminates = job.world.allreduce(extremes, "max")
    if highest != -minus_lowest:
        return False
    return not any_terminates if highest < 0 else highest == 0 and not has_seen_reward


@torch.no_grad()
def with_novelty(
    job: Job, rollouts: Sequence[Rows], rewards: np.ndarray, normalizer: Normalizer
) -> np.ndarray:
    """Add to equal `rewards` a bonus for how far each step leads from the usual states. Collective.

    That distance is the mean square of the normalized observation.
    """
    (next_obs,) = job.columns(rollouts, "next_obs")
    distance = normalizer(next_obs).square().mean(dim=-1).cpu().numpy()
    mean, std, _ = mpi_moments(distance[real_steps(rollouts).ravel()], comm=job.world)
    weight = _WEIGHT * np.abs(rewards).max() or _WEIGHT_WITHOUT_COST
    bonus = weight * (distance - mean) / (std or 1)
    return rewards + bonus.reshape(rewards.shape).astype(rewards.dtype)
