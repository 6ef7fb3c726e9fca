"""For known answers: networks whose weights are set by hand, a batch, and a plain forward pass."""

import math
from itertools import pairwise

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


def dense(mlp, *inputs):
    """Compute an MLP from its flat weights alone. The result is [members, B, outputs]."""
    outputs = []
    for weights in mlp.flat.detach():
        x = torch.cat(inputs, dim=-1)
        for layer, (fan_in, fan_out) in enumerate(pairwise(mlp.sizes)):
            matrix, bias, weights = weights.tensor_split([fan_in * fan_out, (fan_in + 1) * fan_out])
            x = (x.relu() if layer else x) @ matrix.view(fan_in, fan_out) + bias
        outputs.append(x)
    return torch.stack(outputs)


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
