"""The kernel for LayerNorm agrees with torch's, and leaves to torch what it cannot do."""

import emulated_kernels
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from mpirl import accel
from mpirl.accel import layer_norm
from mpirl.accel.backend import ComputeBackend, computing_with
from mpirl.accel.layer_norm import layer_norm_by_kernels

pytestmark = pytest.mark.skipif(not accel.usable_isas(), reason="needs the kernels")


@pytest.fixture(
    autouse=True, scope="module", params=["neon"] if emulated_kernels.PYTHON else ["this CPU"]
)
def kernels():
    with pytest.MonkeyPatch.context() as patch:
        if emulated_kernels.PYTHON:
            patch.setattr(layer_norm, "native", emulated_kernels.start())
        yield


def by_kernels(function):
    with computing_with(ComputeBackend(accel.usable_isas()[0])), layer_norm_by_kernels():
        return function()


def random_layer(width):
    layer = nn.LayerNorm(width)
    for weights in layer.parameters():
        nn.init.normal_(weights)
    return layer


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    leading=st.lists(st.integers(1, 9), max_size=2),
    width=st.integers(1, 70),
    offset=st.sampled_from([0, 30]),
)
def test_values_and_both_orders_of_gradients_are_torchs(leading, width, offset):
    torch.manual_seed(width)
    layer, d_y = random_layer(width), torch.randn(*leading, width)
    x = (offset + torch.randn(*leading, 2 * width))[..., ::2].requires_grad_()

    def results(layer, x, d_y):
        y = layer(x)
        first = torch.autograd.grad(y, [x, *layer.parameters()], d_y, retain_graph=True)
        (d_x,) = torch.autograd.grad(y, x, d_y, create_graph=True)
        return y, *first, *torch.autograd.grad(d_x.square().sum(), [x, layer.weight])

    ours = by_kernels(lambda: results(layer, x, d_y))
    assert "_LayerNorm" in ours[0].grad_fn.name()
    exact = results(layer.double(), x.double(), d_y.double())
    for got, expected in zip(ours, exact, strict=True):
        tolerance = 2e-4 * max(expected.abs().max().item(), 1)
        assert_close(got.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "function",
    [nn.LayerNorm([3, 4]), nn.LayerNorm(4, elementwise_affine=False), torch.vmap(random_layer(4))],
)
def test_other_forms_go_to_torch(function):
    x = torch.randn(2, 3, 4)
    assert torch.equal(by_kernels(lambda: function(x)), function(x))
    assert nn.functional.layer_norm.__module__ == "torch.nn.functional"
