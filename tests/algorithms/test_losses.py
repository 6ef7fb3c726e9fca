"""Known answers, worked out by hand. The networks are real ones with weights set by hand."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from nets_by_hand import BATCH, actor, critics

from mpirl.algorithms import ddpg, her, sac, sac_v, td3
from mpirl.engine.learner import UpdateFacts
from mpirl.engine.off_policy.batch import Batch
from mpirl.nets.actor_critic import GaussianActor

ALPHA = torch.tensor(0.2)


class FixedSample(GaussianActor):
    """Samples the action 0, with a log-probability of -1."""

    def sample(self, obs, noise):
        zero = self(obs)
        return zero, zero.sum(dim=-1) - 1


def test_the_ddpg_target_bootstraps_unless_terminated():
    target = ddpg.ddpg_target(actor(0.5), critics(1.0, slope=2), BATCH, ddpg.DDPG())
    assert target.tolist() == pytest.approx([2.98, 1])


@pytest.mark.parametrize(
    ("settings", "sparse", "next_value", "expected"),
    [
        ({}, True, -60, -50),
        ({}, True, 5, 0),
        ({"clip_Q_neg": -55}, True, -60, -55),
        ({"clip_return": False}, True, -60, -59.8),
        ({}, False, -60, -59.8),
        ({}, False, 5, 3.9),
    ],
)
@pytest.mark.parametrize("unit", [1, 3])
def test_the_her_target_stays_within_possible_returns(settings, sparse, next_value, expected, unit):
    batch = replace(
        BATCH,
        reward=-unit * torch.ones(2),
        reward_unit=torch.tensor(unit),
        facts=UpdateFacts(sparse_rewards=sparse),
    )
    target = ddpg.ddpg_target(
        actor(0), critics(float(next_value * unit)), batch, her.HER(**settings)
    )
    assert target[0].item() == pytest.approx(expected * unit)


def test_the_ddpg_losses():
    critic = critics(1.0, slope=2)  # 2 and 0 on the batch
    assert ddpg.ddpg_critic_loss(critic, BATCH, torch.tensor([3.0, 3])).item() == pytest.approx(5)
    action = actor(0.5)(BATCH.obs)
    assert ddpg.ddpg_actor_loss(critic, BATCH.obs, action, 0.4).item() == pytest.approx(-1.9)


def test_twin_critics_sum_their_mean_squared_errors():
    assert BATCH.mean_loss(torch.tensor([[1.0, 2], [3, 6]]) - torch.tensor([1.0, 4])).item() == 6


def test_the_td3_target_and_actor_loss():
    target = td3.td3_target(actor(0), critics(3.0, 2.5), BATCH, td3.TD3())
    assert target.tolist() == pytest.approx([3.475, 1])
    loss = td3.td3_actor_loss(critics(3.0, 2.5, slope=2), BATCH.obs, actor(0.5)(BATCH.obs))
    assert loss.item() == pytest.approx(-4)


def test_td3_clips_its_noise_and_then_the_action():
    many = Batch(
        *[torch.zeros(200, 1)] * 2,
        torch.zeros(200),
        torch.zeros(200, 1),
        torch.zeros(200).bool(),
        rngs=BATCH.rngs,
    )
    settings = td3.TD3(gamma=1, target_noise=10)
    next_actions = td3.td3_target(actor(0.8), critics(0.0, 0.0, slope=1), many, settings)
    assert (next_actions.min(), next_actions.max()) == pytest.approx((0.3, 1), abs=1e-5)


def test_the_sac_target_and_temperature_loss():
    target = sac.sac_target(FixedSample([1, 1, 1]), critics(3.0, 2.5), BATCH, ALPHA, 0.99)
    assert target.tolist() == pytest.approx([3.673, 1])
    loss = sac.temperature_loss(torch.tensor(0.5), torch.tensor([-1.0, -2.0]), -1)
    assert loss.item() == pytest.approx(1.25)


def one_update(learner, settings):
    """The losses of a whole update, whose optimizers stand still."""
    kit = SimpleNamespace(
        gaussian_actor=lambda: FixedSample([1, 1, 1]),
        critics=lambda count, of_actions=True: (
            critics(3.0, 2.5) if of_actions else critics(2.0, inputs=1)
        ),
        optimizer=lambda *_: SimpleNamespace(minimize=lambda loss: None),
    )
    return {key: value.item() for key, value in learner(settings, kit).update(BATCH).items()}


def half_squares(values, targets):
    return sum((value - target) ** 2 for value in values for target in targets) / 4


def test_a_whole_sac_update():
    losses = one_update(sac.SACLearner, sac.SAC(alpha=0.2))
    assert losses["loss/critic"] == pytest.approx(half_squares((3, 2.5), (3.673, 1)))
    assert losses["loss/actor"] == pytest.approx(-2.7)


def test_a_whole_update_of_sac_with_a_value_network():
    losses = one_update(sac_v.ValueSACLearner, sac_v.ValueSAC())
    assert losses["loss/critic"] == pytest.approx(half_squares((3, 2.5), (2.98, 1)))
    assert losses["loss/value"] == pytest.approx(half_squares((2,), (2.7, 2.7)))
    assert losses["loss/actor"] == pytest.approx(-3.2)


def test_a_target_of_the_wrong_shape_does_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \(2, 1\)"):
        BATCH.bootstrap(torch.zeros(2, 1), 0.99)
