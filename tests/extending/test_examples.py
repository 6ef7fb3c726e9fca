"""The examples use only the public surface, are captured, and learn."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch
from runs import assert_same_run, score, tiny

import mpirl
from mpirl.envs.making import make_env

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SMALL = {"hidden": 32, "total_batch_size": 64, "total_start_steps": 200, "total_timesteps": 1000}
# The task, the return that an untrained policy stays below, and the settings.
LEARNING = {
    "tqc:TQC": ("toy_envs:Target", -2, SMALL | {"quantiles": 8}),
    "droq:DroQ": (
        "toy_envs:Target",
        -2,
        SMALL | {"total_timesteps": 700, "updates_per_step": 4, "policy_delay": 4},
    ),
    "ppo_penalty:PPOPenalty": (
        "CartPole-v1",
        150,
        {"total_timesteps": 10_240, "total_nsteps": 1024, "noptepochs": 5, "lr": 2e-3},
    ),
}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.mark.parametrize("alg", LEARNING)
def test_an_example_imports_only_documented_names(alg):
    documented = (ROOT / "docs/api.md").read_text()
    source = (EXAMPLES / f"{alg.partition(':')[0]}.py").read_text()
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom)]
    names = [name.name for node in imports if "mpirl" in node.module for name in node.names]
    assert len(names) == 3
    assert all(re.search(rf"`(mpirl\.)?{name}`", documented) for name in names)


@pytest.mark.parametrize("alg", LEARNING)
@pytest.mark.slow
def test_an_example_learns_with_capture(alg, tmp_path):
    env, threshold, settings = LEARNING[alg]
    once = {"total_epoch_steps": settings["total_timesteps"], "total_test_rollouts": 0}
    mpirl.train(alg, env, log_path=tmp_path, policy_save_interval=1, **once, **settings)
    before, after = (
        score(mpirl.load_policy(tmp_path / name), make_env(env, {}), 20)[0]
        for name in ("policy_0.pt", "policy_latest.pt")
    )
    assert before < threshold <= after
    assert "without graph capture" not in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("alg", LEARNING)
def test_an_example_resumes_to_the_bits_of_an_eager_unbroken_run(alg, tmp_path):
    tiny(tmp_path / "whole", alg, workers=2, capture=False)
    tiny(tmp_path / "broken", alg, workers=2, callback=lambda row: row["epoch"] == 2)
    mpirl.train(log_path=tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_the_losses_of_tqc():
    tqc = runpy.run_path(str(EXAMPLES / "tqc.py"))
    quantiles = torch.tensor([[[1.0, 9]], [[5, 3]]])
    assert tqc["truncated"](quantiles, 1).tolist() == [[1, 3]]
    # The atom lies 3 above the quantile of level 1/4, and 0.5 below that of level 3/4.
    loss = tqc["quantile_huber_loss"](torch.tensor([[[0.0, 3.5]]]), torch.tensor([[3.0]]))
    assert loss.item() == pytest.approx((0.25 * 2.5 + 0.25 * 0.125) / 2)


def test_the_sampled_kl_is_exact_in_expectation():
    sampled_kl = runpy.run_path(str(EXAMPLES / "ppo_penalty.py"))["sampled_kl"]
    new = torch.tensor([0.2, 0.8])  # the old policy is uniform, so one draw of each is its mean
    assert sampled_kl((new / 0.5).log()).item() == pytest.approx(0.2231, abs=1e-4)
