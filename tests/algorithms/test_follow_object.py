from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs import assert_trained_a_policy_for, batch_of, last_stage, rows, saved, tiny

from mpirl.algorithms.objects.paths import PathObjective
from mpirl.engine.rewards import RawSteps
from mpirl.mpi.world import World
from mpirl.nets.models.trajectories import TrajectoryModel
from mpirl.rollout.evaluation import Tester as EpisodePlayer


def test_the_trajectory_model_fits_straight_paths():
    rng = np.random.default_rng(0)
    start, goal = rng.uniform(-0.15, 0.15, (2, 300, 1, 3))
    paths = np.float32(start + (goal - start) * np.linspace(0, 1, 11)[:, None])
    model = TrajectoryModel(3, [32, 32], 10, rng=rng)
    model.moments.add(paths.reshape(-1, 3), World(None))
    job = SimpleNamespace(tensor=torch.from_numpy)
    moving = SimpleNamespace(rngs=[rng], settings=SimpleNamespace(batch_size=128), job=job)
    objective = PathObjective(model, SimpleNamespace(paths=paths), moving, None)
    optimizer, held_out = torch.optim.Adam(model.parameters(), 5e-3), torch.from_numpy(paths[-90:])

    def error():
        imagined = [model.imagine(held_out[:, 0], held_out[:, -1], k) for k in range(1, 11)]
        return (torch.stack(imagined, dim=1) - held_out[:, 1:]).norm(dim=2).mean()

    assert error() > 0.05
    for _ in range(800):
        optimizer.zero_grad()
        objective.loss().backward()
        optimizer.step()
    assert error() < 0.01


@pytest.mark.slow
@pytest.mark.mpi(ranks=2)
def test_k_max_rises_at_a_quarter_and_not_below_on_every_rank(comm, tmp_path, monkeypatch):
    """Only the first rank's episodes succeed."""
    for successes, k_max in ((24, 1), (25, 1 + 144 // 36)):

        def trial(self, policy, number, score, successes=successes):
            return {"success_rate": float(number < successes), "return": 0.0, "length": 1}

        monkeypatch.setattr(EpisodePlayer, "trial", trial)
        probes = {"probe_episodes": 100, "probe_success": 0.25}
        folder = tmp_path / str(successes)
        assert last_stage(folder, "follow_object", **probes).k_max == k_max
        assert rows(folder)[-1]["k_max"] == saved(folder)["stages"][-1]["k_max"] == k_max


def test_an_episode_keeps_its_imagined_goal_and_is_paid_for_it(tmp_path):
    stage = last_stage(tmp_path, "follow_object", probe_success=0)
    worker, layout = stage.workers[0], stage.job.env.layout
    options = [stage.episode_options(worker) for _ in range(1000)]
    assert options.count(None) == pytest.approx(200, abs=40)
    assert {each["ahead"] for each in options if each} == set(range(1, stage.k_max + 1))
    stage.k_max = 12  # the object's time limit
    assert not any(stage.episode_options(worker) for _ in range(50))

    worker.env.reset(0)
    real = torch.from_numpy(worker.env.obs[None])
    worker.env.reset(0, {"ahead": 2})
    goal = worker.env._model.imagine(real[:, layout.achieved], real[:, layout.desired], 2)
    goal, rewards = goal[0].detach().numpy(), []
    for away in (0, 0, 1, 1):
        action = (goal + away - worker.env.obs[layout.achieved]) / 0.2
        step = worker.env.step(action.clip(-1, 1))
        np.testing.assert_array_equal([step.obs, step.next_obs][away][layout.desired], goal)
        rewards.append(step.reward)
    assert rewards == [0, 0, -1, -1]


def test_the_fixed_form_has_a_critic_for_each_goal_and_relabels_both_alike(tmp_path):
    stage = last_stage(
        tmp_path, "follow_object", subgoals="fixed", total_buffer_size=200, preset="none"
    )
    memory, layout = stage.workers[0].experience, stage.job.env.layout
    episode = memory.buffer.take(np.arange(20))["obs"][:, layout.desired]
    assert len(np.unique(episode[:, :2], axis=0)) == 1
    assert (np.diff(episode[:, 2:], axis=0).any(axis=1).nonzero()[0] + 1).tolist() == [5, 10, 15]
    goals = memory.minibatches(1, 1000, stage.rngs[0])["obs"][0][:, layout.desired]
    assert (goals[:, :2] == goals[:, 2:]).all(axis=1).mean() == pytest.approx(0.8, abs=0.05)
    assert batch_of(stage).reward.shape == (2, 24)


def test_each_objects_critic_is_paid_for_its_own_goal(tmp_path):
    short = {"total_test_rollouts": 0, "max_test_steps": 3, "preset": "none"}
    env = "mpirl/FetchStack2-v0"
    stage = last_stage(tmp_path, "follow_object", env=env, critic_per_object=True, **short)
    obs, layout = torch.zeros(3, stage.job.env.layout.size), stage.job.env.layout
    obs[:, layout.achieved] = torch.eye(6)[[0, 3, 5]] * torch.tensor([[1], [1], [0.04]])
    steps = RawSteps(obs=obs, action=torch.zeros(3, 4), reward=torch.zeros(3), next_obs=obs)
    assert stage.shapers[0].shape(steps).tolist() == [[-1, 0, 0], [0, -1, 0]]
    assert len(stage.learner.critic.mlp.flat) == 2


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        pytest.param("HandManipulatePenFull-v1", {}, marks=pytest.mark.exhaustive),
        ("mpirl/FetchLongBar-v0", {"actors": "per_robot"}),
        pytest.param(
            "mpirl/FetchHandOver-v0",
            {"subgoals": "fixed", "actors": "per_robot"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_robots_run_end_to_end(env, settings, tmp_path):
    short = {"total_test_rollouts": 1, "max_test_steps": 3, "preset": "none"}
    tiny(tmp_path, "follow_object", env=env, policy_save_interval=100, **short | settings)
    assert rows(tmp_path)[-1]["loss/critic"] > 0
    assert_trained_a_policy_for(env, tmp_path)
