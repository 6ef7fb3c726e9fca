import math

import mujoco
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from mpirl.accel.backend import ComputeBackend, computing_with
from mpirl.envs.spaces import ObservationLayout
from mpirl.mpi.world import get_world
from mpirl.nets.actor_critic import Critics, move_towards, tanh_gaussian, target_of
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import InputRules, Normalizer, RunningMoments


@given(st.lists(st.integers(1, 9), min_size=3, max_size=5), st.integers(1, 3), st.integers(1, 7))
def test_each_member_is_a_relu_network_of_its_own(sizes, members, rows):
    rng = np.random.default_rng(0)
    mlp, x = MLP(sizes, members, rng), rng.standard_normal((rows, sizes[0]), np.float32)
    for member, output in enumerate(mlp(torch.from_numpy(x)).detach()):
        expected, flat = x, mlp.flat[member].detach().numpy()
        for layer, width in enumerate(sizes[1:]):
            inputs = np.maximum(expected, 0) if layer else expected
            weight, bias, flat = np.split(
                flat, [inputs.shape[1] * width, (inputs.shape[1] + 1) * width]
            )
            expected = inputs @ weight.reshape(-1, width) + bias
        assert len(flat) == 0
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_bfloat16_is_close_to_float32_and_ends_with_its_block():
    mlp, x = MLP([5, 64, 64, 2], 2, np.random.default_rng(0)), torch.linspace(-2, 2, 80).view(16, 5)
    exact = mlp(x)
    with computing_with(ComputeBackend(bfloat16=True)):
        rounded = mlp(x)
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - exact).abs().max() < 0.01
    wanted, got = (torch.autograd.grad(y.square().sum(), mlp.flat)[0] for y in (exact, rounded))
    assert (got - wanted).norm() < 0.05 * wanted.norm()
    assert torch.equal(mlp(x), exact)


def test_the_first_critic_and_the_target():
    critics, x = Critics([3, 4], 2, np.random.default_rng(0)), torch.ones(5, 3)
    torch.testing.assert_close(critics.first(x), critics(x)[0])
    target = target_of(critics)
    target.mlp.flat.fill_(1.0)
    move_towards(target, critics, 0.25)
    torch.testing.assert_close(target.mlp.flat, 0.75 + 0.25 * critics.mlp.flat.detach())


def test_the_known_log_probability():
    action, log_prob = tanh_gaussian(torch.zeros(1, 1), torch.zeros(1, 1), torch.full((1, 1), 0.5))
    assert action.item() == pytest.approx(math.tanh(0.5))
    assert log_prob.item() == pytest.approx(-0.80371, abs=1e-5)


@given(st.floats(-80, 80), st.floats(-5, 2), st.floats(-4, 4))
def test_the_log_probability_matches_torch_far_into_saturation(mean, log_std, noise):
    mean, log_std, noise = (torch.tensor([[x, x / 2]]).double() for x in (mean, log_std, noise))
    squash = TanhTransform(cache_size=1)  # remembers the input, which a rounded tanh has lost
    action = squash(mean + log_std.exp() * noise)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), [squash]).log_prob(action)
    _, log_prob = tanh_gaussian(mean.float(), log_std.float(), noise.float())
    assert log_prob.item() == pytest.approx(expected.sum().item(), rel=1e-5, abs=1e-4)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.sampled_from([0, 1e7]))
def test_running_moments_count_each_row_once(lengths, offset):
    rng, moments = np.random.default_rng(1), RunningMoments(2)
    chunks = [offset + rng.normal(i, 1, (length, 2)) for i, length in enumerate(lengths)]
    for chunk in chunks:
        moments.add(chunk, get_world())
    np.testing.assert_allclose(moments.mean, np.concatenate(chunks).mean(0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, np.concatenate(chunks).var(0), atol=1e-7)


def test_the_normalizer_arranges_clips_and_standardizes():
    number = spaces.Box(-np.inf, np.inf, (1,))
    space = spaces.Dict(observation=number, achieved_goal=number, desired_goal=number)
    rules = InputRules(True, 0.5, 3, clip_obs=10, relative_goals=True, observe_achieved_goal=False)
    normalizer = Normalizer(ObservationLayout.of(space), rules)
    # The inputs are (0, 2) and (10, 2): means (5, 2), deviations 5 and the floor 0.5.
    normalizer.add(np.float32([[0, 1, 3], [99, 5, 7]]), get_world())
    seen = normalizer(torch.tensor([[50.0, 1, 4], [5, 0, 9]]))
    assert seen.tolist() == [[1, 2], [0, 3]]


def test_a_relative_goal_holds_the_rotation_between_two_quaternions():
    box = spaces.Box(-1, 1, (6,))
    keys = "observation", "achieved_goal", "desired_goal"
    layout = ObservationLayout.of(spaces.Dict(dict.fromkeys(keys, box)))
    normalizer = Normalizer(layout, InputRules(False, None, 5, None, True, True, goal_quaternion=1))
    quaternions = np.random.default_rng(0).normal(size=(2, 4))
    start, turn = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
    mujoco.mju_mulQuat(goal := np.zeros(4), turn, start)
    obs = torch.tensor([[*np.zeros(6), 1, *start, 2, 4, *goal, 7]], dtype=torch.float32)
    np.testing.assert_allclose(normalizer(obs)[0, -6:], [3, *turn, 5], atol=1e-6)
