"""Stopped runs that the release of format 1 wrote still open, act alike and resume to their end.

`expected.json` holds what that release gave: each policy file's actions, and the last row of the
same run unbroken. Never write these fixtures anew.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import rows

import mpirl
from mpirl.commands import eval as eval_command
from mpirl.envs.making import make_env

FIXTURES = Path(__file__).parents[1] / "fixtures" / "families-format-1"
WRITTEN_IN = "/tmp/stored-runs"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
OBS = {"observation": [0.5, -0.5], "achieved_goal": [0.5, -0.5], "desired_goal": [0, 0.25]}
# A fault in how these learn was mended after format 1, so their losses now end elsewhere.
LEARN_OTHERWISE = {"follow_object", "sac", "dqfd"}


def actions(policy):
    """Before and after one step, which a policy with a memory takes in."""
    first = policy(OBS)
    policy.observe(OBS, first, -0.5, OBS, False)
    return np.array([first, policy(OBS)])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A copy of the fixtures, whose runs name their datasets where those now lie."""
    root = shutil.copytree(FIXTURES, tmp_path_factory.mktemp("stored") / "copy")
    for file in root.glob("*/params.json"):
        file.write_text(file.read_text().replace(WRITTEN_IN, str(root)))
    return root


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"dynamics"}))
def test_a_stored_policy_acts_as_it_did(name):
    assert EXPECTED[name]["actions"].keys() == {"policy_best.pt", "policy_latest.pt"}
    for file, expected in EXPECTED[name]["actions"].items():
        policy = mpirl.load_policy(FIXTURES / name / file)
        np.testing.assert_allclose(actions(policy), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["sac", "dqfd", "pearl_hierarchy", "follow_object-fixed"])
def test_a_best_policy_that_a_resume_of_that_release_wrote_is_as_good(name):
    """Those files hold lists where the others hold tuples."""
    file = FIXTURES / f"{name}-best-after-resume.pt"
    policy, sound = mpirl.load_policy(file), mpirl.load_policy(FIXTURES / name)
    assert policy.describe() == sound.describe()  # which --load_path requires
    sound.networks.load_state_dict(torch.load(file)["weights"])
    np.testing.assert_array_equal(actions(policy), actions(sound))
    env = json.loads((FIXTURES / name / "params.json").read_text())["env"]
    assert eval_command.main([str(file), f"--env={env}", "--episodes=1"]) == 0


def test_stored_networks_are_float32_whatever_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        for name in EXPECTED.keys() - {"dynamics"}:
            test_a_stored_policy_acts_as_it_did(name)
        test_a_stored_dynamics_model_predicts_as_it_did()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_stored_dynamics_model_predicts_as_it_did():
    predicted = mpirl.load_dynamics(FIXTURES / "dynamics").predict(OBS, [0.5, -0.25])[0]
    np.testing.assert_allclose(predicted, EXPECTED["dynamics"]["predicted"], atol=1e-5)


@pytest.mark.parametrize("name", sorted(EXPECTED))
def test_a_stored_run_resumes_to_its_end(name, stored):
    folder, expected = stored / name, EXPECTED[name]["last_row"]
    before = rows(folder)
    assert mpirl.train(log_path=folder, resume=True).finished
    after = rows(folder)
    assert after[: len(before)] == before and len(after) > len(before)
    for file in folder.glob("policy_*.pt"):
        assert np.isfinite(actions(mpirl.load_policy(file))).all()
    assert "not exact" not in (folder / "log.txt").read_text()
    keys = ["epoch", "total/updates"] if name in LEARN_OTHERWISE else expected
    assert {key: after[-1][key] for key in keys} == pytest.approx(
        {key: expected[key] for key in keys}, rel=1e-2, abs=1e-4
    )


SPACES = FIXTURES.with_name("spaces-format-1")  # from before encoders and action masks
OF_SPACES = json.loads((SPACES / "expected.json").read_text())


@pytest.mark.parametrize("name", sorted(OF_SPACES))
def test_a_run_on_images_or_a_masked_task_goes_on_as_it_began(name, tmp_path):
    folder, expected = shutil.copytree(SPACES / name, tmp_path / name), OF_SPACES[name]
    policy = mpirl.load_policy(folder / "policy_latest.pt")
    env = make_env(expected["env"], {}, action_masks=False)
    assert [policy(env.reset(seed=seed)[0]) for seed in range(12)] == expected["actions"]
    assert eval_command.main([str(folder), "--episodes=1"]) == 0
    start = {"load_path": folder, "total_timesteps": 0, "max_test_steps": 1, "save_plot": False}
    mpirl.train(name[:3], expected["env"], log_path=tmp_path / "loaded", **start)

    assert mpirl.train(log_path=folder, resume=True).finished
    last = rows(folder)[-1]
    assert {key: last[key] for key in expected["last_row"]} == pytest.approx(
        expected["last_row"], rel=1e-3, abs=1e-5
    )
    mpirl.load_policy(folder)  # the best, which the resume wrote anew from its checkpoint
