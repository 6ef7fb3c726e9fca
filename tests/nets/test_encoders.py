"""Images in observations: how they are found, stored, shifted and encoded, and who trains that."""

import inspect

import numpy as np
import pytest
import torch
from gymnasium import Env, spaces, wrappers
from hypothesis import given
from hypothesis import strategies as st
from runs import batch_of, last_stage, params, tiny
from space_envs import point
from torch import nn

import mpirl
from mpirl import UsageError
from mpirl.commands import eval as eval_command
from mpirl.commands import export
from mpirl.envs.images import Image, ImageAxes, find_images
from mpirl.envs.spaces import ObservationLayout
from mpirl.nets.encoders import ConvEncoder, remembering_features
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.frames import FrameBuffer
from mpirl.replay.shifts import RandomShift

CAMERA = {"env": "space_envs:point", "env_kwargs": {"camera": 8}}


class Observing(Env):
    action_space = spaces.Discrete(2)

    def __init__(self, shape, dtype):
        self.observation_space = spaces.Box(0, 1, shape, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "frames", "axes"),
    [
        ((84, 84, 3), np.uint8, 0, (1, 84, 84, 3)),
        ((3, 48, 64), np.uint8, 0, (3, 48, 64, 1)),
        ((8, 8), np.uint8, 8, (8, 8, 8, 1)),
        ((10, 10, 6), np.bool_, 0, (1, 10, 10, 6)),
        ((12, 8, 8), np.int8, 0, (12, 8, 8, 1)),
        ((6, 7), np.int64, 0, (1, 6, 7, 1)),
        ((64, 64), np.float32, 2, (2, 64, 64, 1)),
        ((128,), np.uint8, 4, None),  # a console's memory
        ((5, 17), np.float32, 0, None),  # a table of vehicles
    ],
)
def test_what_counts_as_an_image(shape, dtype, frames, axes):
    env = Observing(shape, dtype)
    env = wrappers.FrameStackObservation(env, frames) if frames else env
    found = find_images(env, ObservationLayout.of(env.observation_space))
    assert [image.axes for image in found] == ([axes] if axes else [])
    assert all(image.is_bytes == (dtype != np.float32) for image in found)


@given(st.integers(1, 3), st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(6, 30))
def test_a_buffer_of_frames_gives_back_what_a_plain_one_does(depth, lengths, capacity):
    rng, size = np.random.default_rng(0), 5 * depth + 3
    images, widths = (
        [(1, 1 + 2 * depth), (2 + 2 * depth, size - 1)],
        {"obs": size, "next_obs": size},
    )
    frames, plain = FrameBuffer(capacity, widths, images, depth), ReplayBuffer(capacity, widths)
    for length in lengths:
        first, second = (rng.integers(256, size=(length + depth, n)) for n in (2, 3))
        a, b, c = rng.normal(size=(3, length + 1, 1))
        seen = [
            np.hstack([a[t], *first[t : t + depth], b[t], *second[t : t + depth], c[t]])
            for t in range(length + 1)
        ]
        for buffer in (frames, plain):
            for t in range(length):
                buffer.add(obs=seen[t], next_obs=seen[t + 1])
            buffer.end_episode()
    ids = np.arange(frames.oldest, frames.added)
    np.testing.assert_equal(frames.take(ids), plain.take(ids))
    for part in (slice(size - 1, size), slice(None)):
        np.testing.assert_equal(*(each.take_part(ids, "obs", part) for each in (frames, plain)))


def test_pixels_are_stored_once_as_bytes(tmp_path):
    camera = {"env": "space_envs:point", "env_kwargs": {"camera": 32, "frames": 3}}
    stage = last_stage(tmp_path, "her", **camera, total_timesteps=48)
    stored = stage.workers[0].experience.buffer.state_dict()
    assert stored["frames"].dtype == torch.uint8 and stored["frames"].shape == (48 + 3 * 3, 32 * 32)
    assert stage.replays.row_bytes < 32 * 32 + 200
    assert [shift.pixels for shift in stage.workers[0].experience.shifts] == [2]


def test_a_shift_moves_all_channels_alike_and_repeats_the_edges():
    image = np.arange(2 * 5 * 6 * 3).reshape(2, 5, 6, 3)
    rows = {name: np.tile([-1.0, *image.ravel(), -2], (200, 1)) for name in ("obs", "next_obs")}
    RandomShift(Image("", 1, ImageAxes(2, 5, 6, 3), True), 1).apply(rows, np.random.default_rng(0))
    possible = {
        (
            -1,
            *image[:, (np.arange(5) + down).clip(0, 4)][
                :, :, (np.arange(6) + right).clip(0, 5)
            ].flat,
            -2,
        )
        for down in (-1, 0, 1)
        for right in (-1, 0, 1)
    }
    assert {*map(tuple, rows["obs"])} == possible
    assert (rows["obs"] != rows["next_obs"]).any()


def test_an_image_is_standardized_by_channel(tmp_path):
    normalizer = tiny(tmp_path, "ppo", **CAMERA).policy.normalizer
    assert normalizer.shift[:64].tolist() == pytest.approx([255 / 64] * 64)
    assert normalizer.scale[:64].tolist() == pytest.approx([255 * 63**0.5 / 64] * 64)


def test_off_policy_only_the_critics_train_the_encoder(tmp_path):
    stage = last_stage(tmp_path, "td3", **CAMERA)
    learner, batch = stage.learner, batch_of(stage)
    encoder = learner.actor.mlp.encoder
    assert encoder is learner.critics.mlp.encoder is not learner.target_critics.mlp.encoder
    weights = {*encoder.parameters()}
    assert weights <= {*learner.critic_optimizer.parameters}
    assert not weights & {*learner.actor_optimizer.parameters}
    gradients = torch.autograd.grad(learner.actor(batch.obs).sum(), [*weights], allow_unused=True)
    assert set(gradients) == {None}


@pytest.mark.parametrize(("alg", "is_shared"), [("ppo", True), ("trpo", False)])
def test_on_policy_the_policy_trains_its_encoder(alg, is_shared, tmp_path):
    learner = last_stage(tmp_path, alg, **CAMERA, policy_save_interval=1).learner
    assert (learner.actor.mlp.encoder is learner.critic.mlp.encoder) == is_shared
    first = mpirl.load_policy(tmp_path / "policy_0.pt").actor.mlp.encoder
    pairs = zip(first.parameters(), learner.actor.mlp.encoder.parameters(), strict=True)
    assert not any(torch.equal(*pair) for pair in pairs)


def test_features_are_computed_again_only_when_something_has_changed():
    image = {"start": 0, "axes": [1, 3, 3, 1], "is_raw": False}
    encoder, obs = ConvEncoder(9, [image], rng=np.random.default_rng(0)), torch.ones(2, 9)
    with remembering_features():
        with torch.no_grad():
            constant = encoder(obs)
        first = encoder(obs)
        assert first.requires_grad and not constant.requires_grad and encoder(obs) is first
        next(encoder.parameters()).detach().add_(1)
        second = encoder(obs)
        assert not torch.equal(first, second) and not torch.equal(second, encoder(obs.mul_(2)))


class Own(nn.Module):
    def __init__(self, observation_space, width=5):
        super().__init__()
        assert observation_space["camera"].shape == (8, 8, 1)
        self.layer = nn.Linear(66, width)

    def forward(self, seen):
        return self.layer(torch.cat([seen["camera"].flatten(1), seen["desired_goal"]], dim=1))


@pytest.mark.parametrize(("alg", "more"), [("sac", {}), ("ppo", {"network": "gru"})])
def test_an_encoder_of_ones_own_is_trained_saved_and_needs_consent(alg, more, tmp_path):
    (tmp_path / "own_eyes.py").write_text(
        "import torch\nfrom torch import nn\n" + inspect.getsource(Own)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        own = {"encoder": "own_eyes:Own", "encoder_kwargs": {"width": 3}, "policy_save_interval": 1}
        run = tiny(tmp_path / "run", alg, **CAMERA, **own, **more)
    with pytest.raises(UsageError, match="needs own_eyes:Own"):
        mpirl.load_policy(run.path)
    first, last = (
        mpirl.load_policy(run.path / f"policy_{which}.pt", allow_import=True)
        for which in (0, "latest")
    )
    seen = point(camera=8).reset(seed=0)[0]
    np.testing.assert_array_equal(last(seen), run.policy(seen))
    (before,), (after,) = (
        [w for w in p.actor.parameters() if w.shape == (3, 66)] for p in (first, last)
    )
    assert not torch.equal(before, after)


def test_an_encoder_from_a_lambda_is_saved_as_its_structure(tmp_path):
    run = tiny(
        tmp_path,
        "dqn",
        env="toy_envs:Catch",
        encoder=lambda _: nn.Sequential(nn.Flatten(), nn.Linear(64, 4)),
    )
    seen = np.random.default_rng(0).integers(256, size=(20, 8, 8))
    np.testing.assert_array_equal(
        mpirl.load_policy(tmp_path / "policy_latest.pt")(seen), run.policy(seen)
    )


@pytest.mark.parametrize(
    ("alg", "settings", "message"),
    [
        ("ppo", {"encoder": "cnn"}, "cnn needs an image"),
        ("sac", {"encoder": "resnet"}, "unknown encoder resnet"),
        ("sac", {"encoder": lambda _: nn.Linear(1, 1)}, "the encoder <lambda> failed"),
        ("sac", {"network": "lstm"}, "is for ppo and a2c"),
        ("trpo", {"network": "gru"}, "is for ppo and a2c"),
        ("ppo", {"actor_network": "lstm"}, "give it as --network"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(alg, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny(tmp_path, alg, **settings)


@pytest.mark.parametrize(
    ("settings", "preset"),
    [({}, "images"), ({"network": "mlp"}, "none"), ({"encoder": "flat"}, "none")],
)
def test_an_image_brings_convolutions_and_their_recipe(settings, preset, tmp_path):
    actor = tiny(tmp_path, "dqn", env="toy_envs:Catch", **settings).policy.actor
    assert params(tmp_path)["preset"] == preset
    assert any(isinstance(part, nn.Conv2d) for part in actor.modules()) == (preset == "images")


@pytest.mark.parametrize(
    ("alg", "task", "settings"),
    [
        ("her", {"moves": "nested"}, {}),
        pytest.param("her", {"camera": 8, "frames": 2}, {}, marks=pytest.mark.slow),
        (
            "ppo",
            {"moves": "parts", "camera": 8, "dtype": "bool", "masks": "info"},
            {"network": "cnn_lstm"},
        ),
    ],
)
def test_such_a_policy_is_scored_exported_and_loaded_into_a_run(alg, task, settings, tmp_path):
    task = {"env": "space_envs:point", "env_kwargs": task}
    run = tiny(tmp_path / "run", alg, **task, **settings)
    assert eval_command.main([str(run.path), "--episodes=2"]) == 0
    assert export.main([str(run.path), f"--output={tmp_path}/policy.pt2"]) == 0  # which compares
    start = {"load_path": run.path / "policy_latest.pt", "total_timesteps": 0}
    loaded = tiny(tmp_path / "next", alg, **task, **start).policy
    torch.testing.assert_close(loaded.actor.state_dict(), run.policy.actor.state_dict())
