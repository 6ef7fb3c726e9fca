"""Known answers for the built-in normalized networks, in their torch form and on the kernels."""

import numpy as np
import pytest
import torch
from runs import tiny
from torch import nn
from torch.testing import assert_close

from mpirl import UsageError, accel
from mpirl.accel.backend import TORCH, ComputeBackend, computing_with
from mpirl.nets.batch_rows import BatchRows, current_rows
from mpirl.nets.mlp import MLP
from mpirl.nets.normalized_mlp import BatchNormMLP, LayerNormMLP, make_unit_length

COLUMN = torch.tensor([[1.0], [2], [3], [6]])
STANDARDIZED = [-1.06889, -0.53445, 0, 1.60334]
SHIFT = 10  # keeps the ReLU open


@pytest.fixture(autouse=True, params=["torch", *accel.usable_isas()[:1]])
def backend(request):
    with computing_with(TORCH if request.param == "torch" else ComputeBackend(request.param)):
        yield


def batch_norm_alone():
    network = BatchNormMLP([1, 1, 1])
    network.flat.data[0] = torch.tensor([1, 1, SHIFT, 1, -SHIFT])
    return network


def on_batch(network, x, workers=1, batches=1):
    token = current_rows.set(BatchRows(len(x) // batches, [None] * workers, interleaved=False))
    try:
        return network(x).flatten()
    finally:
        current_rows.reset(token)


def test_batch_norm_its_gradient_and_its_running_moments():
    network, x = batch_norm_alone(), COLUMN.clone().requires_grad_()
    y = on_batch(network, x)
    assert y.tolist() == pytest.approx(STANDARDIZED, abs=1e-5)
    (gradient,) = torch.autograd.grad(y[0], x)
    expected = [0.24818, -0.20994, -0.13361, 0.09537]
    assert gradient.flatten().tolist() == pytest.approx(expected, abs=1e-5)
    assert network.running_moments.flatten().tolist() == pytest.approx([0.03, 0.99 + 0.035])
    expected = (COLUMN.flatten() - 0.03) / 1.026**0.5
    assert_close(on_batch(network.eval(), COLUMN), expected, atol=1e-5, rtol=0)


def test_a_workers_rows_of_joined_batches_are_normalized_together():
    first, second = COLUMN.view(2, 2), 100 - 100 * COLUMN.view(2, 2)
    x = torch.stack([first, second], dim=1).view(-1, 1)  # by batch, then by worker
    y = on_batch(batch_norm_alone(), x, workers=2, batches=2).view(2, 2, 2)
    assert y[:, 0].flatten().tolist() == pytest.approx(STANDARDIZED, abs=1e-5)
    assert (-y[:, 1]).flatten().tolist() == pytest.approx(STANDARDIZED, abs=1e-3)


def test_layer_norm_is_torchs():
    network = LayerNormMLP([3, 5, 2], 1, np.random.default_rng(0))
    network.flat.data += torch.linspace(-1, 1, network.flat.numel())
    (weights, bias, gain, shift), last = ([part[0] for part in each] for each in network.layers())
    x = torch.linspace(-2, 3, 12).view(4, 3)
    hidden = nn.functional.layer_norm(x @ weights + bias, [5], gain[0], shift[0]).relu()
    assert_close(network(x)[0], hidden @ last[0] + last[1])


def test_unit_length_concerns_only_the_weights_of_normalized_networks():
    network, plain = LayerNormMLP([2, 1, 1]), MLP([2, 1, 1])
    network.flat.data[0] = torch.tensor([3.0, 4, 5, 6, 7, -8, 9])
    plain.flat.data.fill_(2)
    make_unit_length(nn.ModuleList([network, plain]))
    assert network.flat[0].tolist() == pytest.approx([0.6, 0.8, 5, 6, 7, -1, 9])
    assert (plain.flat == 2).all()


def test_an_on_policy_critic_cannot_be_batch_norm(tmp_path):
    with pytest.raises(UsageError, match="batch_norm trains only on whole replay batches"):
        tiny(tmp_path, "ppo", critic_network="batch_norm")
