"""Known answers for XQC's losses, and how it scales a task's rewards to its critics' support."""

import math
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from nets_by_hand import BATCH
from runs import batch_of, last_stage, policy_weights, rows, tiny

from mpirl import accel
from mpirl.accel.backend import TORCH, ComputeBackend, computing_with
from mpirl.algorithms.td3 import TD3Learner
from mpirl.algorithms.xqc import XQC, temperature_loss, xqc_target
from mpirl.engine.off_policy.return_range import ReturnRange
from mpirl.mpi.world import World
from mpirl.nets.support import Support

THREE_ATOMS = Support(-1, 1, 3)
LOWER, HIGHER = torch.tensor([0.2, 0.5, 0.3]).log(), torch.tensor([0.1, 0.1, 0.8]).log()


@pytest.fixture(params=["torch", *accel.usable_isas()[:1]])
def backend(request):
    with computing_with(TORCH if request.param == "torch" else ComputeBackend(request.param)):
        yield


@pytest.mark.parametrize(
    ("bonus", "discount", "expected"),
    [
        (0, None, [0.08, 0.37, 0.55]),
        (0.1, None, [0.062, 0.343, 0.595]),
        (0, 5 / 9, [0, 0.45, 0.55]),  # two of the moved atoms fall exactly on an atom
    ],
)
def test_the_target_is_the_lower_critics_distribution_moved(backend, bonus, discount, expected):
    """The batch's second row is terminal."""
    discount = discount and torch.full([2], discount)
    batch = replace(BATCH, reward=torch.tensor([0.5, 0.25]), discount=discount)
    for critics in ([LOWER, HIGHER], [HIGHER, LOWER]):
        logits = torch.stack(critics)[:, None].repeat(1, 2, 1)
        target = xqc_target(THREE_ATOMS, logits, torch.full([2], float(bonus)), batch, 0.9)
        np.testing.assert_allclose(target, [expected, [0, 0.75, 0.25]], atol=1e-6)


def test_the_value_the_cross_entropy_and_its_gradient(backend):
    support, logits = Support(-5, 5, 101), torch.zeros(1, 101, requires_grad=True)
    target = torch.eye(101)[[7]]
    loss = support.cross_entropy(logits, target)
    assert (support.mean(logits).item(), loss.item()) == pytest.approx((0, 4.61512), abs=1e-5)
    np.testing.assert_allclose(torch.autograd.grad(loss, logits)[0], 1 / 101 - target, atol=1e-6)
    assert THREE_ATOMS.mean(LOWER).item() == pytest.approx(0.1)


def test_the_temperature_rises_while_the_entropy_is_too_low():
    log_alpha = torch.tensor(math.log(0.01), requires_grad=True)
    temperature_loss(log_alpha, torch.tensor(-5.0), -3).backward()
    assert log_alpha.grad.item() == pytest.approx(-0.02)


def test_the_actors_loss_and_that_weights_keep_their_length(tmp_path):
    stage = last_stage(tmp_path, "xqc", atoms=3)
    learner, batch = stage.learner, batch_of(stage)
    for layer in (*learner.actor.mlp.layers(), *learner.critics.mlp.layers()):
        np.testing.assert_allclose(layer.weights.detach().norm(dim=1), 1, atol=1e-6)
    last = learner.critics.mlp.layers()[-1]
    last.weights.data.zero_()
    last.bias.data[:, 0] = torch.stack([HIGHER, LOWER])  # the values 3.5 and 0.5
    metrics = learner.update_actor(batch, torch.tensor(0.2))
    assert metrics["loss/actor"].item() == pytest.approx(-0.2 * metrics["entropy"].item() - 0.5)


def largest_return(*cycles, **settings):
    settings = XQC(gamma=0.5, workers=1, **settings)
    job = SimpleNamespace(settings_as=lambda _: settings, hosted=range(1), world=World(None))
    returns = ReturnRange(job)
    for rewards, terminated in cycles:
        returns.add([np.float32(rewards)], [np.float32(terminated)])
    return returns.largest


def test_the_largest_return_is_summed_across_cycles_until_a_termination():
    assert largest_return(([-4, -4], [0, 0]), ([-4, -6], [1, 0])) == 7


def test_with_hindsight_any_reward_may_last_unless_it_ends_the_episode():
    assert largest_return(([0, -1, 0], [0, 0, 0]), replay_strategy="future") == 2
    assert largest_return(([0, 1, 0], [0, 1, 0]), replay_strategy="future") == 1


def test_the_units_of_the_rewards_do_not_matter(tmp_path):
    def trained(factor):
        def make():
            return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), factor.__mul__)

        run = tiny(tmp_path / str(factor), "xqc", env=make, total_test_rollouts=0)
        return policy_weights(run.path / "policy_latest.pt")

    usual = trained(1.0)
    for factor in (2.0**-20, 2.0**20):
        np.testing.assert_array_equal(trained(factor), usual)


def test_a_learners_own_statistic_named_largest_return_scales_no_rewards(tmp_path, monkeypatch):
    tiny(tmp_path / "stock", "td3")
    construct = TD3Learner.__init__

    def keep_a_statistic(self, *arguments):
        construct(self, *arguments)
        self.largest_return = -1e9

    monkeypatch.setattr(TD3Learner, "__init__", keep_a_statistic)
    tiny(tmp_path / "own", "td3")
    assert rows(tmp_path / "own")[-1]["loss/critic"] == rows(tmp_path / "stock")[-1]["loss/critic"]
