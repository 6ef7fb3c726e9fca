"""Known answers of GAE, PPO, TRPO, curiosity, the gate and CEM."""

import numpy as np
import pytest
import torch
import toy_envs
from hypothesis import given
from hypothesis import strategies as st
from runs import (
    CHOICE,
    DATA,
    TINY_CURIOSITY,
    as_vector,
    episodes,
    params,
    record,
    rows,
    saved,
    tiny,
)
from torch.distributions import Categorical as TorchCategorical
from torch.distributions import Independent, Normal, kl_divergence

import mpirl
from mpirl.algorithms import cem, ppo, trpo
from mpirl.algorithms.curiosity import bonus as curious
from mpirl.algorithms.curiosity import models as curiosity
from mpirl.algorithms.curiosity.novelty import Gate
from mpirl.algorithms.objects.object_model import load_object_models
from mpirl.commands import convert
from mpirl.datasets.files import load_episodes
from mpirl.engine.on_policy.learner import Rollout, RolloutBatch
from mpirl.engine.on_policy.store import advantages
from mpirl.logger.events import read_events
from mpirl.mpi.world import World, get_world
from mpirl.nets.stochastic import Categorical, Gaussian
from mpirl.optim import MpiOptimizer


def learner(folder):
    return as_vector(saved(folder)["stages"][-1]["learner"])


def test_gae_bootstraps_through_a_time_limit_and_stops_at_every_ending():
    steps = {"reward": np.ones(5), "terminated": np.array([0, 0, 0, 1, 0], bool)}
    steps["last"] = np.array([0, 1, 0, 1, 0], bool)
    got = advantages(steps, np.full(5, 2.0), np.full(5, 10.0), gamma=0.5, lam=0.5)
    assert got.tolist() == [4 + 0.25 * 4, 4, 4 - 0.25, -1, 4]


@pytest.mark.parametrize("kind", [Gaussian, Categorical])
def test_a_distribution_agrees_with_torchs_and_with_its_samples(kind):
    rng, actor = np.random.default_rng(0), kind([1, 2, 3])
    for part in actor.parameters():
        part.detach().copy_(torch.from_numpy(rng.normal(size=part.shape)))
    obs = torch.tensor([[-1.0], [3]])
    head = actor.head(obs).detach()

    def reference(head):
        if kind is Categorical:
            return TorchCategorical(logits=head)
        return Independent(Normal(head[:, :3], head[:, 3:].exp()), 1)

    other = head.flip(0) if kind is Categorical else head.flip(0) * 0.5
    drawn = torch.tensor(
        actor.draw(actor.outputs(obs[:1]).detach().numpy(), actor.noise(rng, 20_000))
    ).float()
    taken = drawn[:2].argmax(dim=1) if kind is Categorical else drawn[:2]
    torch.testing.assert_close(actor.log_prob(head, drawn[:2]), reference(head).log_prob(taken))
    torch.testing.assert_close(actor.entropy(head), reference(head).entropy())
    torch.testing.assert_close(
        actor.kl(head, other), kl_divergence(reference(head), reference(other))
    )
    surprise = -actor.log_prob(head[:1], drawn).mean()
    assert surprise.item() == pytest.approx(actor.entropy(head)[0].item(), abs=0.03)


COLUMNS = "obs", "action", "log_prob", "value", "advantage", "target"


@given(st.integers(1, 4), st.integers(1, 9), st.integers(1, 9))
def test_minibatches_hold_every_step_once_and_as_many_of_each_worker(workers, steps, count):
    tags = torch.arange(workers * steps).view(workers, steps)
    rngs = [np.random.default_rng(i) for i in range(workers)]
    batches = Rollout(dict.fromkeys(COLUMNS, tags), rngs).minibatches(min(count, steps))
    assert (
        torch.cat([batch.obs for batch in batches]).sort().values.tolist() == tags.ravel().tolist()
    )
    for batch in batches:
        assert len(set((batch.obs // steps).bincount().tolist())) == 1
        assert batch.obs.equal(batch.target)


def test_the_ppo_losses():
    zero, advantage = torch.zeros(4), torch.tensor([1.0, -1, 1, -1])
    batch = RolloutBatch(zero, zero, zero, zero, advantage, target=torch.ones(4))
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 1.1]).log()
    losses = ppo.ppo_losses(log_ratio, torch.tensor([1, -1, 0, 0.1]), batch, 0.2)
    assert losses["loss/policy_loss"].item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 1.1) / 4)
    assert losses["loss/value_loss"].item() == pytest.approx(0.5 * (0.64 + 4 + 1 + 0.81) / 4)
    assert losses["loss/clipfrac"].item() == 0.75


def test_max_grad_norm_acts_after_the_average():
    def first_moment():
        weight = torch.zeros(2, requires_grad=True)
        optimizer = MpiOptimizer([weight], max_grad_norm=1, betas=(0, 0.9))
        slope = [[6.0, 100], [0.0, -92]][get_world().rank]
        optimizer.minimize(weight @ torch.tensor(slope))
        return optimizer.state_dict()["_mean"].tolist()

    assert mpirl.launch(first_moment, 2) == [pytest.approx([0.6, 0.8])] * 2


def test_the_natural_step():
    step = trpo.natural_step(np.ones(2), lambda v: np.array([1, 4]) * v, 0.01, 10)
    assert step == pytest.approx([0.12649, 0.03162], abs=1e-5)


@pytest.mark.parametrize("kind", [Gaussian, Categorical])
def test_the_fisher_product_equals_the_explicit_hessians(kind):
    rng = np.random.default_rng(0)
    actor, obs = kind([2, 3, 2]), torch.from_numpy(rng.normal(size=(7, 2))).float()
    for part in actor.parameters():
        part.detach().copy_(torch.from_numpy(rng.normal(size=part.shape) / 2))
    named, old = dict(actor.named_parameters()), actor.head(obs).detach()
    actor.forward = actor.head

    def kl(flat):
        parts = flat.split([part.numel() for part in named.values()])
        weights = {k: p.view_as(named[k]) for k, p in zip(named, parts, strict=True)}
        return actor.kl(old, torch.func.functional_call(actor, weights, obs)).mean()

    flat = torch.nn.utils.parameters_to_vector(named.values()).detach()
    vector, hessian = (
        rng.normal(size=len(flat)),
        torch.autograd.functional.hessian(kl, flat).numpy(),
    )
    assert np.abs(hessian).max() > 0.1
    np.testing.assert_allclose(trpo.fisher_product(actor, obs)(vector), hessian @ vector, atol=1e-5)


def test_trpo_stays_in_its_trust_region(tmp_path):
    for row in rows(tiny(tmp_path, "trpo", max_kl=0.3, cg_damping=1e-3).path)[1:]:
        assert 0 < row["meankl"] <= 0.45 and row["surrgain"] > 0
    assert min(row["step_share"] for row in rows(tmp_path)[1:]) < 1


@pytest.mark.parametrize(
    ("name", "steps", "keys"),
    [
        ("ppo2", 96, ["eprewmean", "misc/nupdates", "loss/approxkl"]),
        ("trpo_mpi", 48, ["EpRewMean", "EpThisIter"]),
    ],
)
def test_baselines_names_flags_and_keys(name, steps, keys, tmp_path):
    flags = {"nsteps": 24} if name == "ppo2" else {"timesteps_per_batch": 24}
    flags |= {
        "num_timesteps": 48,
        "workers": 2,
        "num_hidden": 8,
        "log_interval": 1,
        "network": "mlp",
    }
    for _ in range(2):
        row = mpirl.train(
            name, CHOICE, log_path=tmp_path, resume=True, save_plot=False, **flags
        ).metrics
    assert row["total/steps"] == steps and row.keys() >= set(keys)
    assert -20 <= row[keys[0]] < 0 and params(tmp_path)["alg"] == name[:4].strip("2")


def test_a_budget_below_one_rollout_is_rounded_up_aloud(tmp_path):
    assert tiny(tmp_path, "ppo", total_timesteps=5).metrics["total/steps"] == 48
    assert "num_timesteps is rounded up from 5 to 48" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(
    ("alg", "settings", "message"),
    [
        ("ppo", {"nminibatches": 49}, "nminibatches=49 is more than the 48 steps"),
        ("cem", {"elite_share": 0.1}, "at least 2 elites"),
        ("icm", {"external_weight": 1.5}, "external_weight=1.5 is not valid"),
        ("icm", {"curiosity_encoder": "conv"}, "one uint8 image"),
        ("icm", {"curiosity_freeze": "all"}, "curiosity that cannot learn"),
        ("trpo", {"external_weight": 0.5}, "only with curiosity"),
    ],
)
def test_what_cannot_work_is_refused(alg, settings, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path, alg, **settings)


def test_the_bonuses():
    # The prediction is off by (-3, -2), and the features moved by (2, 2).
    features, after, predicted = torch.tensor([[[1.0, 2]], [[3, 4]], [[0, 2]]])
    expected = {"squared": 13, "cosine": 1 - 8 / (5 * 2), "relative": 13 / 8}
    got = {kind: curiosity.bonus_of(kind, features, after, predicted).item() for kind in expected}
    assert got == pytest.approx(expected)
    assert curiosity.bonus_of("relative", after, after, predicted).isfinite()
    assert curious.mixed(1, 2, 0.01) == pytest.approx(1.99)
    bonuses, last = np.array([1.0, 4, 2, 3, 0.1, 0.2, 0.3]), np.arange(7) == 3
    assert curiosity.keep_highest(bonuses, last, 0.5).tolist() == [0, 4, 0, 3, 0, 0.2, 0.3]


def test_the_icm_loss():
    form = curiosity.CuriosityForm("identity", None, 2, [1, 1], 1, discrete=False)
    encoder = torch.nn.Identity()
    encoder.size = 2
    model = curiosity.ICM(encoder, form, None, "squared", 0.8)
    model.forward_model.layers()[-1][1].detach()[:] = torch.tensor([0, 1])
    losses = model.losses(torch.zeros(1, 2), torch.tensor([[0.5]]), torch.tensor([[1.0, 0]]))
    assert [loss.item() for loss in losses.values()] == pytest.approx([0.8 + 0.2 * 0.25, 1, 0.25])


def test_an_external_weight_of_one_reproduces_trpo_bit_for_bit(tmp_path):
    runs = {
        "trpo": {"seek_novelty": False},
        "icm": {"external_weight": 1},
        "ppo": {"curiosity": "rnd"},
    }
    for alg, settings in runs.items():
        tiny(tmp_path / alg, alg, total_timesteps=240, **settings)
    np.testing.assert_array_equal(learner(tmp_path / "icm"), learner(tmp_path / "trpo"))
    for alg in ("icm", "ppo"):
        row = rows(tmp_path / alg)[-1]
        assert row["curiosity/bonus"] > 0
        # The task pays whole numbers, so any bonus in the logged returns would show.
        returns = [float(episode_return) for episode_return, _ in episodes(tmp_path / alg)[0]]
        assert len(returns) == 12 and set(returns) <= set(range(-20, 1))
        assert row["train/return"] == pytest.approx(np.mean(returns[-3:]))


def test_the_bonus_is_higher_where_the_model_has_seen_nothing(tmp_path, monkeypatch):
    reset = toy_envs.Drift.reset

    def start_left(env, **options):
        reset(env, **options)
        env.position = env.position / 2 - 0.5
        return env.position, {}

    monkeypatch.setattr(toy_envs.Drift, "reset", start_left)
    data = record(tmp_path / "left.npz", "toy_envs:Drift", 50)
    models = []
    monkeypatch.setattr(curiosity.ICM, "save", lambda model, _: models.append(model))
    pretrained = {
        "curiosity_dataset": data,
        "curiosity_pretrain_updates": 400,
        "curiosity_hidden": 32,
    }
    tiny(tmp_path / "run", "icm", env="toy_envs:Drift", curiosity_freeze="all", **pretrained)
    place, action = torch.from_numpy(np.random.default_rng(0).random((2, 200, 2), np.float32)) - 1
    action = 2 * action + 1
    seen, unseen = (
        models[-1].bonus(obs, action, obs + 0.1 * action).mean()
        for obs in (place, place + torch.tensor([1.5, 0]))
    )
    assert unseen > 2 * seen


def test_a_model_or_its_encoder_is_loaded_and_frozen(tmp_path):
    def model(name):
        weights = curiosity.CURIOSITY_FILE.read(tmp_path / name / "curiosity_model.pt")["weights"]
        encoder = {key: value for key, value in weights.items() if key.startswith("encoder")}
        return as_vector(encoder).tolist(), weights["forward_model.flat"].tolist()

    image = {"env": "toy_envs:Catch", "curiosity_encoder": "conv", "total_timesteps": 96}
    tiny(tmp_path / "first", "icm", curiosity_dataset=DATA, curiosity_pretrain_updates=4, **image)
    for freeze, same in {
        "all": [True, True],
        "encoder": [True, False],
        "none": [False, False],
    }.items():
        tiny(
            tmp_path / freeze,
            "icm",
            curiosity_model=tmp_path / "first",
            curiosity_freeze=freeze,
            **image,
        )
        assert [a == b for a, b in zip(model(freeze), model("first"), strict=True)] == same
    part = {"curiosity_model": tmp_path / "first", "curiosity_load": "encoder"}
    tiny(tmp_path / "part", "icm", curiosity_freeze="encoder", **part, **image)
    assert [a == b for a, b in zip(model("part"), model("first"), strict=True)] == [True, False]
    with pytest.raises(mpirl.UsageError, match="has other shapes.*encoder.mlp.flat"):
        tiny(tmp_path / "other", "icm", curiosity_features=3, **part, **image)


def test_visited_transitions_and_histograms_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_LOG_FORMAT", "csv,tensorboard")
    tiny(tmp_path / "run", "icm", curiosity_histograms=True)
    convert.main([str(tmp_path / "run"), str(tmp_path / "seen.npz")])
    seen = load_episodes(tmp_path / "seen.npz")
    assert len(seen) == TINY_CURIOSITY["total_curiosity_buffer_size"]
    assert set(seen.rewards) <= {0, -1}
    values = [v for e in read_events(*(tmp_path / "run/tb").iterdir()) for v in e.summary.value]
    histograms = [v.histo for v in values if v.tag == "curiosity/forward_model.flat"]
    assert len(histograms) == 4 and sum(histograms[0].bucket) == histograms[0].num == 266
    assert "curiosity/forward_model.flat" not in mpirl.logger.read_tb(tmp_path / "run/tb")


def test_ppo_bd_without_its_reward_is_ppo_and_an_open_gate_is_none(tmp_path):
    tiny(tmp_path / "ppo", "ppo", gamma=0.98, seek_novelty=False)
    variants = {"zero": {"aux_weight": 0}, "plain": {}, "open": {"rnd_gate": True, "pred_th": 1e30}}
    for name, settings in variants.items():
        tiny(tmp_path / name, "ppo_bd", **settings)
    np.testing.assert_array_equal(learner(tmp_path / "zero"), learner(tmp_path / "ppo"))
    np.testing.assert_array_equal(learner(tmp_path / "open"), learner(tmp_path / "plain"))
    assert not np.array_equal(learner(tmp_path / "plain"), learner(tmp_path / "ppo"))
    assert rows(tmp_path / "open")[-1]["aux_rejected"] == 0


def test_the_gate_pays_the_mean_of_what_it_accepted():
    gate = Gate(0.5, World(None))
    reward, rejected = gate(torch.tensor([-1.0, -0.5]), torch.tensor([0.0, 1]))
    assert (reward.tolist(), rejected) == ([-1, 0], 0.5)
    assert gate(torch.tensor([-0.5, -0.1]), torch.tensor([0.5, 1]))[0].tolist() == [-0.5, -0.75]


@pytest.mark.slow
def test_the_gate_rejects_states_that_are_far_from_the_objects(tmp_path):
    mpirl.train("ppo_bd", log_path=tmp_path, rnd_gate=True, total_timesteps=0, save_plot=False)
    (model,) = load_object_models(tmp_path)
    views = saved(tmp_path, "worker-0.pt")["0"]["experience"]["buffer"]["table"][:, :6]
    seen, shifted = (model.novelty(model.normalizer(views) + by) > 2e-4 for by in (0, 5))
    assert seen.float().mean() < 0.2 and shifted.float().mean() > 0.9


def test_cem_finds_the_top_of_a_bowl():
    rng, top = np.random.default_rng(0), np.array([0.5, -0.3, 0.8])
    mean, variance = np.zeros(3), np.ones(3)
    for _ in range(20):
        population = rng.normal(mean, np.sqrt(variance), (200, 3))
        mean, variance = cem.refit(population, -np.square(population - top).sum(axis=1), 40)
    assert np.square(mean - top).sum() < 1e-3
    mean, variance = cem.refit(np.array([[1.0], [9], [3], [5]]), np.array([1, 0, 1, 1]), 2)
    assert (mean, variance) == (2, 1)
