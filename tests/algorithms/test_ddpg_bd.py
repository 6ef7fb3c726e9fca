from dataclasses import replace

import numpy as np
import pytest
import torch
from nets_by_hand import BATCH, actor, critics
from runs import TINY, as_vector, assert_same_run, assert_trained_a_policy_for, rows, saved, tiny

import mpirl
from mpirl.algorithms import ddpg
from mpirl.algorithms.her import HER
from mpirl.algorithms.objects import locomotion_rewards as locomotion
from mpirl.algorithms.objects.object_model import load_object_models, locomotion_reward
from mpirl.engine.learner import UpdateFacts


def with_model(folder, model, **settings):
    return mpirl.train("ddpg_bd", **TINY | settings, log_path=folder, object_model=model)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("ddpg_bd"), "ddpg_bd").path


def test_the_auxiliary_reward_is_the_clipped_disadvantage_of_the_motion():
    reward = locomotion_reward(
        lambda z: 0.5 - z,
        lambda z, a: -(0.5 - z - a).abs(),
        lambda z, next_z: next_z - z,
        torch.zeros(3),
        torch.tensor([0.5, 0.2, -1]),
    )
    assert reward.tolist() == pytest.approx([0, -0.3, -1])


def test_the_three_forms():
    reward, auxiliary = torch.tensor([-1.0, 0]), torch.tensor([[-0.25, -0.5], [-0.5, -0.25]])
    assert locomotion.combined(reward, auxiliary, "critics").tolist()[::2] == [
        [-1, 0],
        [-0.5, -0.25],
    ]
    assert locomotion.combined(reward, auxiliary, "summed").tolist() == [-1.75, -0.75]
    assert locomotion.combined(reward, auxiliary, "masked").tolist() == [-1.75, 0]


def test_each_critic_has_its_own_clipped_target_and_the_summed_form_a_wider_clip():
    facts, her = UpdateFacts(sparse_rewards=True), HER()
    batch = replace(BATCH, terminated=torch.zeros(2).bool(), facts=facts)
    each = replace(batch, reward=torch.tensor([[-1.0, -1], [-0.3, 0]]))
    target = ddpg.ddpg_target(actor(0), critics(-60.0, -10.0), each, her)
    np.testing.assert_allclose(target, [[-50, -50], [-10.1, -9.8]], rtol=1e-6)
    summed = replace(batch, reward=torch.tensor([-1.3, -1.3]))
    target = ddpg.ddpg_target(actor(0), critics(-60.0), summed, her, lowest_reward=-2)
    assert target.tolist() == pytest.approx([-60.1, -60.1])


def test_the_losses_sum_over_the_critics():
    pair = critics(1.0, 3.0, slope=2)  # on BATCH: (2, 0) and (4, 2)
    assert ddpg.ddpg_critic_loss(pair, BATCH, torch.ones(2, 2)).item() == pytest.approx(1 + 5)
    assert ddpg.ddpg_actor_loss(pair, BATCH.obs, actor(0.5)(BATCH.obs), 1).item() == pytest.approx(
        0.25 - 6
    )


def test_without_an_auxiliary_reward_the_robot_learns_as_her(run, tmp_path, monkeypatch):
    monkeypatch.setattr(locomotion, "combined", lambda reward, *_: reward)
    with_model(tmp_path / "bd", run, aux_form="summed", clip_Q_neg=-50)
    tiny(tmp_path / "her", clip_Q_neg=-50)
    ours, hers = (saved(tmp_path / name)["stages"][-1]["learner"] for name in ("bd", "her"))
    np.testing.assert_array_equal(as_vector(ours), as_vector(hers))


def test_each_stage_logs_under_its_own_name(run):
    last = {row["stage"]: row for row in rows(run)}
    assert "object/test/success_rate" in last[1] and "inverse/test/error" in last[2]
    assert -1 <= last[3]["aux_reward"] < 0
    assert [stage for stage, row in last.items() if "test/success_rate" in row] == [3]
    assert [row["total/steps"] for row in last.values()] == [96, 96, 96 + 144]


def test_the_file_replaces_the_first_stages_and_the_model_stays_frozen(run, tmp_path):
    with_model(tmp_path, run / "object_model.pt")
    assert rows(tmp_path)[-1]["total/steps"] == 144
    robots = [saved(folder)["stages"][-1] for folder in (run, tmp_path)]
    np.testing.assert_array_equal(*map(as_vector, robots))
    (model,) = load_object_models(run)  # written before the robot's first step
    assert model.normalizer.moments.count == 96
    np.testing.assert_array_equal(as_vector(model.state_dict()), as_vector(robots[0]["shapers"]))


def test_a_run_resumes_when_its_object_model_is_gone(run, tmp_path):
    (model := tmp_path / "model.pt").write_bytes((run / "object_model.pt").read_bytes())
    with_model(tmp_path / "whole", model)
    with_model(tmp_path / "broken", model, callback=lambda row: row["epoch"] == 2)
    model.unlink()
    assert mpirl.train(log_path=tmp_path / "broken", resume=True).finished
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_her_forks_from_the_robots_stage(run, tmp_path):
    mpirl.train("her", init_from=run, log_path=tmp_path, total_timesteps=0)
    ours, theirs = (saved(folder)["stages"][-1]["learner"]["actor"] for folder in (tmp_path, run))
    np.testing.assert_array_equal(as_vector(ours), as_vector(theirs))


@pytest.mark.parametrize(
    ("env", "critic_count", "models"),
    [
        pytest.param("FetchSlide-v4", 2, 1, marks=pytest.mark.exhaustive),
        ("mpirl/FetchStack2-v0", 3, 1),
        ("HandManipulatePenFull-v1", 3, 2),
    ],
)
def test_robots_run_end_to_end(env, critic_count, models, tmp_path):
    short = {"total_test_rollouts": 1, "max_test_steps": 3, "preset": "none"}
    tiny(tmp_path, "ddpg_bd", env=env, policy_save_interval=100, **short)
    assert len(saved(tmp_path)["stages"][-1]["learner"]["critic"]["mlp.flat"]) == critic_count
    assert len(load_object_models(tmp_path)) == models
    assert_trained_a_policy_for(env, tmp_path)


def test_an_object_model_of_other_shapes_is_refused(run, tmp_path):
    with pytest.raises(mpirl.UsageError, match="2 view values.*needs a model of 25 view values"):
        with_model(tmp_path, run, env="FetchPush-v4")
    with pytest.raises(mpirl.UsageError, match="is no mpirl object model"):
        with_model(tmp_path, run / "policy_best.pt")


def test_an_environment_without_an_object_is_refused(tmp_path):
    with pytest.raises(mpirl.UsageError, match="(?=.*has no object view).*object_views"):
        tiny(tmp_path, "ddpg_bd", env="FetchReach-v4")


@pytest.mark.exhaustive
def test_an_environment_without_an_object_gets_one_line(refusal):
    line = refusal("--alg=ddpg_bd", "--env=FetchReach-v4")
    assert "has no object view" in line and "object_views" in line
