"""Each kind of space is learned, on a task that cannot be solved without it."""

import pytest
import torch
from runs import last_stage, rows
from space_envs import CameraReach, Clocks, Copy, Mimics, Recall, highest, point

import mpirl
from mpirl import extend
from mpirl.algorithms.a2c import a2c_losses

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
ON_POLICY = {"total_nsteps": 256, "lr": 3e-3}
SMALL = {"hidden": 32, "total_batch_size": 64, "total_start_steps": 200, "lr": 3e-3}
GOALS = SMALL | {"updates_per_step": 1, "gamma": 0.9, "tau": 0.05}


def case(name, alg, env, steps, threshold, marks=SLOW, **settings):
    return pytest.param(alg, env, steps, threshold, settings, id=name, marks=marks)


@pytest.mark.parametrize(
    ("alg", "env", "steps", "threshold", "settings"),
    [
        case("masked ppo", "ppo", highest, 2048, 8.3, (), **ON_POLICY),
        case("masked dqn", "dqn", highest, 1500, 8.3, gamma=0.5, **SMALL),
        case("masked sac", "sac", highest, 800, 8.3, (), gamma=0.5, **SMALL),
        case("masked a2c", "a2c", highest, 4000, 8.3, (), gamma=0.5, lr=3e-3),
        case("MultiDiscrete", "ppo", Copy, 2048, 0.95, (), **ON_POLICY),
        case("MultiBinary", "trpo", lambda: Copy(True), 4096, 0.95, total_nsteps=256),
        case("lstm", "ppo", Recall, 3072, 0.95, (), network="lstm", **ON_POLICY),
        case("gru", "a2c", Recall, 8000, 0.95, EXHAUSTIVE, network="gru", lr=3e-3),
        case("camera sac", "sac", lambda: CameraReach(8), 2500, -4, **SMALL | {"lr": 1e-3}),
        case("camera ppo", "ppo", lambda: CameraReach(8), 8192, -4, gamma=0.8, **ON_POLICY),
        case(
            "team ppo",
            "ppo",
            lambda: Mimics(True),
            3072,
            -0.3,
            gamma=0.1,
            minibatch_size=64,
            **ON_POLICY,
        ),
        case("team maddpg", "maddpg", Mimics, 1500, -1, **GOALS | {"gamma": 0.1}),
        case("vector", "ppo", Clocks, 4096, 6.5, (), workers=64, lr=3e-3),
        case("nested goals", "her", lambda: point("nested"), 2200, -9, **GOALS),
        case("stacked goals", "her", lambda: point(frames=2), 2200, -9, **GOALS),
    ],
)
def test_it_learns(alg, env, steps, threshold, settings, tmp_path):
    budget = {"total_timesteps": steps, "total_epoch_steps": steps, "total_test_rollouts": 40}
    mpirl.train(alg, env, log_path=tmp_path, save_plot=False, **budget, **settings)
    before, after = (row["test/return"] for row in rows(tmp_path))
    assert before < threshold <= after


def test_the_losses_of_a2c():
    zeros, target = torch.zeros(2), torch.tensor([3.0, 0])
    batch = extend.RolloutBatch(zeros, zeros, zeros, torch.ones(2), zeros, target)
    losses = a2c_losses(torch.tensor([-1.0, -4]), torch.tensor([1.0, 4]), batch)
    assert losses == {"loss/policy_loss": -(-1 * 2 + -4 * -1) / 2, "loss/value_loss": (4 + 16) / 2}


def test_the_losses_of_discrete_sac_are_expectations_over_the_allowed_actions(tmp_path):
    stage = last_stage(tmp_path, "sac", env=highest, gamma=0.5, alpha=2.0, total_timesteps=0)
    learner, values = stage.learner, torch.tensor([[1.0, 5, 9, 9, 9, 9], [3, 2, 9, 9, 9, 9]])
    learner.actor.mlp.flat.detach().zero_()  # so the policy is uniform
    for critics in (learner.critics, learner.target_critics):
        critics.mlp.flat.detach().zero_()[:, -6:] = values
    obs = torch.tensor([[0.0, 1, 1, 0, 0, 0, 0]])
    batch = extend.Batch(obs, torch.eye(6)[:1], torch.tensor([1.0]), obs, torch.tensor([False]))
    entropy = torch.tensor(2.0).log().item()
    soft_value = (1 + 2) / 2 + 2 * entropy
    target = 1 + 0.5 * soft_value
    assert learner.wanted_entropy(obs) == pytest.approx(0.3 * entropy)
    assert {key: value.item() for key, value in learner.update(batch).items()} == pytest.approx(
        {
            "loss/critic": ((1 - target) ** 2 + (3 - target) ** 2) / 2,
            "loss/actor": -soft_value,
            "alpha": 2,
            "entropy": entropy,
        }
    )
