import numpy as np
import pytest
import torch

from mpirl.accel.backend import ComputeBackend, computing_with
from mpirl.envs.images import ImageAxes
from mpirl.nets.conv import ImageEncoder


@pytest.mark.parametrize("axes", [(2, 33, 40, 3), (1, 32, 32, 1), (3, 48, 48, 1)])
@pytest.mark.parametrize(("bfloat16", "least", "most"), [(False, 0, 1e-5), (True, 1e-4, 0.15)])
def test_a_large_image_gets_the_features_and_gradients_of_plain_layers(axes, bfloat16, least, most):
    encoder = ImageEncoder(ImageAxes(*axes), np.random.default_rng(0))
    images = torch.randn(5, *axes, generator=torch.Generator().manual_seed(0))
    with computing_with(ComputeBackend(bfloat16=bfloat16)):
        found = encoder(images.flatten(1))
    expected = encoder.layers(images.permute(0, 1, 4, 2, 3).flatten(1, 2)).flatten(1)
    assert found.dtype == torch.float32

    def with_gradient(features):
        return features, torch.autograd.grad(features.square().sum(), encoder.layers[0].weight)[0]

    for mine, exact in zip(with_gradient(found), with_gradient(expected), strict=True):
        assert least <= (mine - exact).norm() / exact.norm() < most
