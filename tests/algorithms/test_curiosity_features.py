"""ICM learns its features unless it is told otherwise."""

from itertools import pairwise

import pytest
from runs import rows, tiny

import mpirl
from mpirl.algorithms.curiosity.models import CURIOSITY_FILE, stored_encoding

BRIEF = {"total_test_rollouts": 0}


@pytest.mark.parametrize(
    ("alg", "settings", "encoding"),
    [
        ("ppo", {"curiosity": "icm"}, "dense"),
        ("icm", {"env": "toy_envs:Catch"}, "conv"),
        ("ppo", {"curiosity": "rnd"}, "identity"),
    ],
)
def test_the_default_encoder(alg, settings, encoding, tmp_path):
    tiny(tmp_path, alg, total_timesteps=48, **BRIEF, **settings)
    assert stored_encoding(tmp_path) == encoding


def test_each_pixel_has_its_own_statistics_unless_a_loaded_model_had_none(tmp_path):
    def means(name, **settings):
        tiny(tmp_path / name, "icm", env="toy_envs:Catch", total_timesteps=48, **BRIEF, **settings)
        weights = CURIOSITY_FILE.read(tmp_path / name / "curiosity_model.pt")["weights"]
        return len(weights["encoder.normalizer.shift"].unique())

    assert means("usual") > 3
    assert means("raw", curiosity_standardize_pixels=False) == 1
    assert means("loaded", curiosity_model=tmp_path / "raw") == 1


def test_the_inverse_model_shapes_the_bonus_by_default(tmp_path):
    for weight in (0.8, 0.01):
        tiny(tmp_path / str(weight), "icm", curiosity_forward_weight=weight, **BRIEF)
    usual, other = (rows(tmp_path / name)[-1]["curiosity/bonus"] for name in ("0.8", "0.01"))
    assert other != pytest.approx(usual, rel=1e-3)


def test_a_loaded_model_brings_its_kind_of_encoder_also_when_its_file_is_gone(tmp_path):
    source = tiny(tmp_path / "source", "icm", curiosity_encoder="identity", **BRIEF).path
    tiny(tmp_path / "run", "icm", curiosity_model=source, total_timesteps=48, **BRIEF)
    (source / "curiosity_model.pt").unlink()
    assert mpirl.train(log_path=tmp_path / "run", resume=True, total_timesteps=96).finished
    assert stored_encoding(tmp_path / "run") == "identity"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"curiosity_forward_weight": 0}, "must be above 0"),
        ({"curiosity_forward_weight": 0.5, "curiosity_encoder": "identity"}, "encoder that learns"),
    ],
)
def test_a_forward_weight_without_meaning_is_refused(settings, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path, "icm", **settings)


def test_each_of_icms_networks_has_its_own_width(tmp_path):
    tiny(
        tmp_path,
        "icm",
        curiosity_encoder_hidden=5,
        curiosity_inverse_hidden=7,
        curiosity_features=3,
    )
    stored = CURIOSITY_FILE.read(tmp_path / "curiosity_model.pt")["weights"]

    def weights_of(*sizes):
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))

    observed, actions = len(stored["encoder.normalizer.shift"]), 2
    assert stored["encoder.mlp.flat"].numel() == weights_of(observed, 5, 5, 3)
    assert stored["forward_model.flat"].numel() == weights_of(3 + actions, 8, 8, 3)
    assert stored["inverse_model.flat"].numel() == weights_of(6, 7, 7, actions)
