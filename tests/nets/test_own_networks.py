"""The user's own networks in training. `tests/policy` has the tests of their files."""

from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from own_networks import Residual, RunningMean, batch_norm, learner_with
from runs import assert_same_run, last_stage, params, rows, score, tiny, weights
from torch import nn

import mpirl
from mpirl import UsageError, extend
from mpirl.algorithms.sac import SAC, SACLearner
from mpirl.commands import export
from mpirl.nets.dropout import BatchRows, WorkerDropout, current_rows

RESIDUAL = "own_networks:Residual"
BRIEF = {"total_test_rollouts": 1, "total_timesteps": 96}
UNTRAINED = {"total_test_rollouts": 0, "total_timesteps": 0}


def stop_at_first_epoch(row):
    return row["epoch"] == 1


@pytest.mark.parametrize(
    "alg",
    [
        *("sac", "dqn", "ppo"),
        *(
            pytest.param(alg, marks=pytest.mark.exhaustive)
            for alg in [
                "td3",
                "ddpg",
                "her",
                "sac_v",
                "dqfd",
                "trpo",
                "icm",
                "ddpg_bd",
                "ppo_bd",
                "follow_object",
                "np_rl",
            ]
        ),
    ],
)
def test_an_own_network_resumes_to_the_same_bits_and_its_file_acts_alike(alg, tmp_path):
    settings = {"network": RESIDUAL, "network_kwargs": {"width": 6}, "total_test_rollouts": 1}
    whole = tiny(tmp_path / "whole", alg, **settings)
    tiny(tmp_path / "parts", alg, callback=lambda row: row["epoch"] == 2, **settings)
    mpirl.train(log_path=tmp_path / "parts", resume=True)
    np.testing.assert_array_equal(weights(tmp_path / "whole"), weights(tmp_path / "parts"))
    assert rows(tmp_path / "whole") == rows(tmp_path / "parts")
    loaded = mpirl.load_policy(tmp_path / "parts" / "policy_latest.pt", allow_import=True)
    assert loaded.actor.mlp.members[0].last.in_features == 6
    obs = np.random.default_rng(0).standard_normal((50, loaded.layout.size), np.float32)
    np.testing.assert_array_equal(loaded.act(obs), whole.policy.act(obs))


@pytest.mark.parametrize("alg", ["bc", "maddpg", "pearl"])
def test_an_algorithm_that_cannot_take_a_network_refuses_it(alg, tmp_path):
    with pytest.raises(UsageError, match="network=layer_norm is not supported"):
        tiny(tmp_path / "run", alg, network="layer_norm")


def test_each_flag_reaches_its_own_networks_and_the_seed_decides_their_weights(tmp_path):
    def learner(name, **settings):
        networks = {"actor_network": "layer_norm", "critic_network": Residual, "hidden": "7,5"}
        return last_stage(tmp_path / name, "sac", **networks, **UNTRAINED, **settings).learner

    torch.manual_seed(1)
    first = learner("first")
    torch.manual_seed(2)
    again, other = learner("again"), learner("other", seed=1)
    assert [layer.gain.numel() for layer in first.actor.mlp.layers()] == [7, 5, 0]
    assert params(tmp_path / "first")["critic_network"] == RESIDUAL
    drawn = [[critic.gain for critic in each.critics.mlp.members] for each in (first, again, other)]
    assert not torch.equal(*drawn[0])
    assert torch.equal(drawn[0][1], drawn[1][1])
    assert not torch.equal(drawn[0][1], drawn[2][1])


def test_a_list_of_widths_sizes_the_built_in_mlp_and_passes_on_by_load_path(tmp_path):
    run = tiny(tmp_path / "first", "td3", hidden="[7,5]", **UNTRAINED)
    assert run.policy.actor.sizes[1:-1] == [7, 5]
    settings = {"env": "toy_envs:PointGoal-v0", "save_plot": False, **UNTRAINED}
    mpirl.train("td3", load_path=run.path, log_path=tmp_path / "second", **settings)
    assert params(tmp_path / "second")["hidden"] == [7, 5]
    with pytest.raises(UsageError, match="layers has an effect only with one number for hidden"):
        tiny(tmp_path / "third", "td3", hidden=[7, 5], layers=4)


def test_ppo_leaves_the_users_initialization_alone_and_dropout_leaves_its_ratio_at_1(tmp_path):
    def ones(inputs, outputs):
        network = Residual(inputs, outputs, dropout=0.5)
        nn.init.ones_(network.last.weight)
        return network

    actor = tiny(tmp_path / "new", "ppo", network=ones, **UNTRAINED).policy.actor
    assert (actor.mlp.members[0].last.weight == 1).all()
    run = tiny(tmp_path / "run", "ppo", network=ones, noptepochs=1, nminibatches=1, **BRIEF)
    assert run.metrics["loss/approxkl"] < 1e-10


@pytest.mark.parametrize("network", [None, Residual])
def test_critics_have_as_many_outputs_as_asked_for(network, tmp_path):
    def make_actor(kit):
        inputs = torch.ones(4, kit.obs_size), torch.ones(4, kit.action_size)
        for outputs, shape in ((None, (4,)), (1, (4, 1)), (25, (4, 25))):
            critics = kit.critics(3, outputs=outputs, network=network).eval()
            assert critics(*inputs).shape == (3, *shape)
            torch.testing.assert_close(critics.first(*inputs), critics(*inputs)[0])
        return kit.actor()

    tiny(tmp_path, learner_with(make_actor), **UNTRAINED)


def test_only_updates_run_in_train_mode_and_targets_keep_the_learners_mode(tmp_path):
    seen = set()

    def watch(name):
        return lambda module, _: seen.add((name, updating[0], module.training))

    class Watching(SACLearner):
        def __init__(self, settings, kit):
            super().__init__(settings, kit)
            self.target_critics.mlp.members[1].train()
            self.actor.mlp.register_forward_pre_hook(watch("actor"))
            self.critics.mlp.register_forward_pre_hook(watch("critics"))
            for index, member in enumerate(self.target_critics.mlp.members):
                member.register_forward_pre_hook(watch(f"target {index}"))

        def update(self, batch):
            updating[0] = True
            metrics = super().update(batch)
            updating[0] = False
            return metrics

    @dataclass(frozen=True, kw_only=True)
    class Watched(SAC):
        def stages(self, job):
            return [extend.OffPolicyStage(job, Watching, extend.sample_policy)]

    updating = [False]
    tiny(tmp_path, Watched, network=RESIDUAL, **BRIEF)
    assert seen == {
        *((name, mode, mode) for name in ("actor", "critics") for mode in (False, True)),
        ("target 0", True, False),
        ("target 1", True, True),
    }


def test_a_target_follows_the_buffers():
    online = batch_norm(2, 1)
    target = extend.target_of(online)
    online(torch.tensor([[0.0, 1.0], [5.0, 9.0]]))
    extend.move_towards(target, online, 0.1)
    assert torch.equal(target[1].running_mean, online[1].running_mean)
    assert (target.training, target[1].num_batches_tracked) == (False, 1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_dropout_gives_each_workers_rows_the_mask_that_they_would_get_alone(interleaved):
    def mask(*seeds):
        rngs = [np.random.default_rng(seed) for seed in seeds]
        token = current_rows.set(BatchRows(101 * len(seeds), rngs, interleaved))
        try:
            return WorkerDropout(0.25)(torch.ones(3, 101 * len(seeds), 33))
        finally:
            current_rows.reset(token)

    both = mask(0, 1)
    assert torch.equal(both[:, 1::2] if interleaved else both[:, 101:], mask(1))
    assert both.unique().tolist() == pytest.approx([0, 4 / 3])
    assert both.mean().item() == pytest.approx(1, abs=0.02)


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze(0)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (
            {"network": "resnet"},
            "unknown network resnet; use mlp, layer_norm, batch_norm or module",
        ),
        ({"network": "batch_norm"}, "batch_norm is for critics alone"),
        ({"network": "layer_norm", "network_kwargs": {"width": 3}}, "layer_norm.*width"),
        ({"network": "cnn"}, "cnn needs an image"),
        ({"network": "own_networks:absent"}, "cannot load the network own_networks:absent: Attr"),
        ({"network": RESIDUAL, "network_kwargs": {"depth": 3}}, r"depth=3\) failed: TypeError"),
        ({"network_kwargs": {"depth": 3}}, "only with a network other than mlp"),
        ({"network": lambda inputs, outputs: None}, "returned a NoneType, and not a torch.nn"),
        (
            {"network": lambda i, o: nn.Linear(i, o + 1)},
            r"to float32 \[3, 4\], .* float32 \[3, 5\]",
        ),
        (
            {"network": lambda i, o: nn.Linear(i + 1, o)},
            "failed on inputs of shape .* RuntimeError",
        ),
        ({"network": Squeezing}, r"to float32 \[1, 4\], but it gives float32 \[4\]"),
        ({"network": Noisy}, "different actions for the same inputs in eval mode"),
        (
            {"network": "own_networks:Forgetful"},
            "acts differently .* in a parameter or in a buffer",
        ),
        ({"network": nn.Linear(1, 1)}, "must be a function or a class that makes a module"),
        ({"alg": learner_with(lambda kit: nn.Linear(kit.obs_size, 7))}, "the actor must map"),
        (
            {"alg": learner_with(lambda kit: kit.actor()), "critic_network": "layer_norm"},
            "critic_network has no effect, since the learner",
        ),
    ],
)
def test_a_network_that_cannot_work_is_refused_in_one_line(settings, line, tmp_path):
    with pytest.raises(UsageError, match=line) as refusal:
        tiny(tmp_path / "run", **{"alg": "sac"} | settings)
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_batch_norm_trains_on_one_rank(tmp_path):
    learner = last_stage(tmp_path, "td3", network=batch_norm, workers=2, **BRIEF).learner
    assert learner.target_actor.mlp.members[0][1].running_mean.abs().min() > 0


@pytest.mark.slow
def test_two_ranks_agree_with_one_and_refuse_buffers_that_follow_the_data(tmp_path):
    def train(folder):
        for alg in ("sac", "ppo"):
            tiny(folder / alg, alg, network=RESIDUAL, workers=2)

    def on_two_ranks():
        train(tmp_path / "two")
        critic_in_learner = learner_with(lambda kit: kit.actor(), RunningMean)
        refused = [{"network": batch_norm}, {"critic_network": RunningMean}]
        lines = []
        for number, settings in enumerate([*refused, {"alg": critic_in_learner}]):
            with pytest.raises(UsageError) as refusal:
                tiny(tmp_path / str(number), **{"alg": "sac"} | settings)
            lines.append(str(refusal.value))
        return lines

    lines = mpirl.launch(on_two_ranks, 2, timeout=300)[0]
    assert lines[0].startswith("BatchNorm1d cannot train on several ranks")
    assert all("the buffer RunningMean.mean changes with the data" in line for line in lines[1:])
    train(tmp_path / "one")
    for alg in ("sac", "ppo"):
        one, two = (weights(tmp_path / ranks / alg) for ranks in ("one", "two"))
        np.testing.assert_allclose(one, two, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_an_own_actor_and_critic_learn_on_two_ranks_and_resume_and_export(tmp_path):
    train = partial(
        mpirl.train,
        "sac",
        "Pendulum-v1",
        network=RESIDUAL,
        network_kwargs={"width": 64, "dropout": 0.01},
        total_timesteps=7000,
        total_epoch_steps=1000,
        total_test_rollouts=2,
        save_plot=False,
        resume=True,
    )

    def on_two_ranks():
        train(log_path=tmp_path / "whole", total_timesteps=2000)
        train(log_path=tmp_path / "parts", total_timesteps=2000, callback=stop_at_first_epoch)
        train(log_path=tmp_path / "parts", total_timesteps=2000)
        assert_same_run(tmp_path / "whole", tmp_path / "parts")
        train(log_path=tmp_path / "parts")

    mpirl.launch(on_two_ranks, 2, timeout=600)
    file = tmp_path / "parts" / "policy_latest.pt"
    policy = mpirl.load_policy(file, allow_import=True)
    assert score(policy, gymnasium.make("Pendulum-v1"), 10)[0] > -400  # untrained: below -1000

    export.main([str(file), "-o", str(tmp_path / "a.onnx"), "--allow_import"])
    obs = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32) * [1, 1, 8]
    inputs = {"observation": obs.astype(np.float32)}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, inputs)
    np.testing.assert_allclose(actions, policy(inputs["observation"]), rtol=0, atol=1e-5)
