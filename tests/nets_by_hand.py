"""Real networks whose weights are set by hand, and a batch for known answers."""

import math

import numpy as np
import torch

from mpirl.engine.off_policy.batch import Batch
from mpirl.nets.actor_critic import Actor, Critics

# The second row terminates.
BATCH = Batch(
    obs=torch.zeros(2, 1),
    action=torch.tensor([[0.5], [-0.5]]),
    reward=torch.ones(2),
    next_obs=torch.ones(2, 1),
    terminated=torch.tensor([False, True]),
    rngs=[np.random.default_rng(0)],
)


@torch.no_grad()
def critics(*values, slope=0.0, inputs=2):
    """Member i gives values[i] + slope * its last input, for inputs above -10."""
    network = Critics([inputs, 1], len(values))
    (weight, bias), (last_weight, last_bias) = network.mlp.layers()
    weight[:, -1], bias[:], last_weight[:] = 1, 10, slope
    last_bias[:, 0, 0] = torch.tensor(values) - 10 * slope
    return network


@torch.no_grad()
def actor(action):
    network = Actor([1, 1, 1])
    network.mlp.layers()[-1][1][:] = math.atanh(action)
    return network
