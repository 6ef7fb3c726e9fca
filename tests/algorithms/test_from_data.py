"""Known answers of cloning, DQN, DQfD and the dynamics model, and runs without an environment."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nets_by_hand import BATCH
from runs import DATA, last_stage, record, rows, saved, tiny
from toy_envs import Drift

import mpirl
from mpirl.algorithms import bc, dqfd, dqn, dynamics, td3
from mpirl.algorithms.ddpg import DDPGLearner
from mpirl.algorithms.her import HER
from mpirl.commands import compare
from mpirl.datasets.files import load_episodes, save_episodes
from mpirl.engine.off_policy import cloning
from mpirl.engine.rewards import TRANSFORMS
from mpirl.envs.stepping import FlatEnv
from mpirl.nets.actor_critic import Actor
from mpirl.nets.models.dynamics import DynamicsForm, DynamicsModel
from mpirl.nets.q_network import QNetwork
from mpirl.nets.stochastic import Categorical

SHOWN = replace(
    BATCH,
    obs=torch.zeros(3, 1),
    action=torch.tensor([[1, 0], [0.5, 0.5], [1, 1]]),
    demo=torch.tensor([1.0, 1, 0]),
)


@torch.no_grad()
def q_network(*outputs, dueling=False):
    network = QNetwork([1, 1, len(outputs) - dueling], dueling=dueling)
    network.mlp.layers()[-1][1][:] = torch.tensor(outputs)
    return network


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, 1.5), (lambda _, a: a[:, 0] - a[:, 1], 1.0), (lambda _, a: -a[:, 0], 0.0)],
)
def test_the_cloning_error_sums_over_the_rows_that_pass_the_filter(value, expected):
    action = torch.zeros(3, 2, requires_grad=True)
    error = cloning.cloning_error(action, SHOWN, value)
    assert error.item() == expected
    assert torch.autograd.grad(error, action)[0].isfinite().all()


def test_the_cloning_loss_has_baselines_weights_at_128_rows():
    settings = HER(
        demo_file="a", batch_size=3, demo_share=2 / 3, q_filter=False, prm_loss_weight=0.001
    )
    loss = cloning.with_cloning(torch.tensor(10.0), torch.zeros(3, 2), SHOWN, None, settings)
    assert loss.item() == pytest.approx(0.001 * 10 + 0.0078 * 64 * 1.5)


def test_each_batch_has_its_share_of_relabelled_demonstrations(tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(DDPGLearner, "update", lambda _, batch: batches.append(batch) or {})
    path = record(tmp_path / "a.npz", "toy_envs:PointGoal-v0", driver=lambda _: np.float32([1, 0]))
    raw = {"preset": "none", "normalize_observations": False, "kernels": "torch", "workers": 2}
    tiny(tmp_path / "run", demo_file=path, demo_batch_size=3, **raw)
    for batch in batches:
        assert batch.demo.tolist() == ([0] * 9 + [1] * 3) * 2
        assert (batch.action[batch.demo > 0] == torch.tensor([1, 0])).all()
    obs = torch.cat([batch.obs[batch.demo > 0] for batch in batches])
    assert (obs[:, 5] == obs[:, 1]).float().mean().item() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_normalizer_counts_the_demonstrations_once(workers, tmp_path):
    run = tiny(tmp_path / "run", demo_file=DATA, workers=workers)
    assert run.policy.normalizer.moments.count == 144 + 120


def test_the_weight_on_q_lets_the_actor_stray_as_far_as_the_data_vary():
    """Data with a std of 0.3 in each of two dimensions, and a Q whose slope is 4 in each."""
    weight = td3.largest_weight(cloning_error=2 * 0.3**2, squared_slope=16, action_size=2)
    action = torch.full((3, 2), 0.3, requires_grad=True)
    centred = replace(SHOWN, action=torch.zeros(3, 2))
    td3.td3_bc_loss(4 * action.sum(dim=1), action, centred, weight).backward()
    assert action.grad.abs().max() < 1e-6 and td3.largest_weight(0, 16, 2) == 0


def test_the_td3_bc_loss():
    loss = td3.td3_bc_loss(torch.tensor([2.0, 4, 6]), torch.zeros(3, 2), SHOWN, 2.5 / 4)
    assert loss.item() == pytest.approx(3.5 / 6 - 2.5)


def test_the_bc_losses():
    assert bc.bc_loss(Actor([1, 1, 2]), SHOWN.obs, SHOWN.action).item() == pytest.approx(3.5 / 3)
    assert bc.bc_loss(Categorical([1, 1, 4]), SHOWN.obs, torch.eye(4)[:3]).item() == pytest.approx(
        np.log(4)
    )


@pytest.mark.parametrize(("double_q", "best"), [(True, 3), (False, 5)])
def test_the_dqn_target(double_q, best):
    settings = dqn.DQN(double_q=double_q, gamma=0.9)
    target = dqn.dqn_target(q_network(1.0, 2), q_network(5.0, 3), BATCH, settings)
    assert target.tolist() == pytest.approx([1 + 0.9 * best, 1])


def test_dueling_huber_weights_and_transforms():
    assert q_network(10.0, 1, 2, 6, dueling=True).values(torch.zeros(1, 1)).tolist() == [[8, 9, 13]]
    errors = []
    weighted = replace(BATCH, weight=torch.tensor([1, 0.5]), report_errors=errors.append)
    assert weighted.mean_loss(torch.tensor([0.5, -3]), dqn.huber).item() == (0.125 + 1.25) / 2
    assert errors[0].tolist() == [0.5, 3]
    rewards = torch.tensor([1 - np.e, 0.5, 3])
    assert TRANSFORMS["clip"](rewards).tolist() == [-1, 0.5, 1]
    assert TRANSFORMS["log"](rewards).tolist() == pytest.approx([-1, np.log(1.5), np.log(4)])


def test_the_dqfd_loss_has_three_terms_and_a_margin_on_demonstrations_alone():
    values, action = torch.tensor([[1, 2, 0.5]] * 2), torch.eye(3)[:2]
    assert dqfd.margin_loss(values, action, 0.8).tolist() == pytest.approx([1.8, 0])
    learner = object.__new__(dqfd.DQfDLearner)
    learner.settings, learner.actor = dqfd.DQfD(gamma=0.5), q_network(1, 2, 0.5)
    learner.target, minimized = learner.actor, []
    learner.optimizer = SimpleNamespace(minimize=minimized.append)
    batch = replace(BATCH, action=action[[0, 0]], demo=torch.tensor([1.0, 0]))
    two_steps = {"reward": torch.full((2,), 3.0), "discount": torch.full((2,), 0.5)}
    losses = learner.update(replace(batch, one_step=batch, **two_steps))
    # Q is 1. The 1-step targets are 2 and 1, and the 2-step ones 3.5 and 3.
    assert [loss.item() for loss in losses.values()] == pytest.approx([0.25, 1.75, 0.9])
    assert [loss.item() for loss in minimized] == pytest.approx([2.9])


@pytest.mark.parametrize(
    ("alg", "settings", "message"),
    [
        ("dqn", {"env": "Pendulum-v1"}, "needs a Discrete action space"),
        ("td3", {"env": "CartPole-v1"}, "needs continuous actions"),
        ("dqn", {"network": "cnn"}, "cnn needs an image"),
        ("dqfd", {"demo_file": None}, "dqfd needs --demo_file"),
        ("bc", {"dataset": None}, "bc needs --dataset"),
        ("her", {"demo_file": DATA, "num_demo": 7}, "more than the 6 episodes"),
        ("dynamics", {"save_path": "model.pt"}, "only with an algorithm that learns a policy"),
        ("dynamics", {"task_parameters": 6}, "must be below the 6 observed"),
        ("ddpg_bd", {"n_step": 2}, "n_step must be 1"),
    ],
)
def test_what_cannot_work_is_refused(alg, settings, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path / "run", alg, **settings)


@pytest.mark.parametrize("alg", ["bc", "td3"])
def test_offline_training_takes_no_steps_and_needs_no_environment(alg, tmp_path):
    episodes = load_episodes(record(tmp_path / "a.npz", "toy_envs:PointGoal-v0"))
    save_episodes(tmp_path / "b.npz", replace(episodes, env="lost_module:Robot-v0"))
    brief = {"total_timesteps": 12, "hidden": 8, "workers": 3, "save_plot": False, "preset": "none"}
    named = mpirl.train(alg, dataset=tmp_path / "a.npz", log_path=tmp_path / "a", **brief)
    alone = mpirl.train(alg, "none", dataset=tmp_path / "b.npz", log_path=tmp_path / "b", **brief)
    assert (named.metrics["total/steps"], named.metrics["total/updates"]) == (0, 12)
    assert "test/return" in named.metrics and "test/return" not in alone.metrics
    torch.testing.assert_close(
        named.policy.snapshot()["weights"], alone.policy.snapshot()["weights"]
    )
    assert "buffer" not in (saved(named.path, "worker-2.pt")["0"]["experience"] or {})


@pytest.mark.parametrize("mode", ["keep", "remove", "scale"])
def test_a_residual_of_zero_predicts_no_change_in_every_mode(mode):
    env, obs = FlatEnv(Drift(task=True), "test"), torch.rand(9, 3)
    model = DynamicsModel(env.layout, env.actions, DynamicsForm(4, 1, True, False, 1, mode, (0, 4)))
    model.standardize_by(obs, torch.rand(9, 2), obs + 1, torch.rand(9, 1))
    np.testing.assert_array_equal(
        model.predict(obs.numpy(), np.zeros((9, 2))).next_state, obs[:, 1:]
    )
    assert len(model.input_shift) == (4 if mode == "remove" else 5)
    assert (model.input_shift[0] == model.input_scale[0] == 2) == (mode == "scale")


def test_the_loss_of_bounds():
    terms = dynamics.bound_terms(*torch.tensor([0, 1, 1.5]), 0.1)
    assert sum(terms.values()).item() == pytest.approx(0.6)


def fit_drift(folder, noise, **settings):
    data = record(folder / "drift.npz", "toy_envs:Drift", 1000, noise=noise)
    budget = {"total_timesteps": 2000, "total_epoch_steps": 2000, "hidden": 64}
    return rows(
        mpirl.train("dynamics", dataset=data, log_path=folder / "run", **budget, **settings).path
    )


@pytest.mark.slow
@pytest.mark.parametrize("residual", [True, False])
def test_the_dynamics_model_learns_and_predicts(residual, tmp_path):
    before, after = fit_drift(tmp_path, 0, residual=residual)
    assert after["test/state_error"] < 3e-4 < 0.005 < before["test/state_error"]
    state, reward, *bounds = mpirl.load_dynamics(tmp_path / "run").predict([0.2, 0.5], [0.1, -0.1])
    assert [*state, reward] == pytest.approx([0.3, 0.4, -0.5], abs=0.03) and bounds == [None, None]


@pytest.mark.slow
def test_learned_bounds_cover_what_they_promise(tmp_path):
    before, after = fit_drift(tmp_path, 0.05, learn_bounds=True)
    assert before["test/coverage"] < 0.8
    assert after["test/coverage"] == pytest.approx(0.9, abs=0.03)
    assert after["test/half_width"] == pytest.approx(0.082, abs=0.006)


def test_an_offline_run_is_tabulated_by_its_updates_and_forks_into_an_online_one(tmp_path, capsys):
    source = tiny(tmp_path / "offline", "td3", dataset=DATA).path
    compare.main([str(source), "--format=csv"])
    assert '"td3",1,144,' in capsys.readouterr().out
    for name, old in {"td3": source, "her": tiny(tmp_path / "bc", "bc").path}.items():
        options = {"dataset": "none"} if name == "td3" else {}
        fork = mpirl.train(
            name, init_from=old, log_path=tmp_path / name, save_plot=False, **options
        )
        assert fork.metrics["total/steps"] == 144


def test_a_chosen_amount_of_data_is_nested_and_leaves_the_held_out_part_alone(tmp_path):
    def split(name, **flags):
        dataset = last_stage(tmp_path / name, "dynamics", **flags).objective._dataset
        return dataset.training_steps.tolist(), dataset.held_out_steps.tolist()

    everything, held_out = split("all")
    assert split("first", training_transitions=30, training_subset="first") == (
        everything[:30],
        held_out,
    )
    (few, same), (more, _) = (split(str(n), training_transitions=n) for n in (30, 60))
    assert len(few) == 30 and few != everything[:30] and same == held_out
    assert set(few) < set(more) < set(everything)
    with pytest.raises(
        mpirl.UsageError, match=f"more than the {len(everything)} that are not held"
    ):
        split("too many", training_transitions=10**6)
