"""No action is imitated for a goal that it was not taken for, and did not lead up to."""

import pytest
import torch
from runs import batch_of, last_stage, record

FOREIGN_GOALS = {"other_goal_share": 0.5, "goal_noise": 0.1, "replay_strategy": "episode"}


def served(obs):
    episode, t, goal_episode, goal_t = obs.T
    return (goal_episode == episode) & (goal_t > t) & (goal_t == goal_t.round())


def stage_with(folder, alg, data_flag, **options):
    env, kwargs = "replays:OwnGoals", {"discrete": alg == "dqfd"}
    options |= {data_flag: record(folder / "shown.npz", env, **kwargs), "env_kwargs": kwargs}
    options |= {"normalize_observations": False, "total_batch_size": 400, "total_timesteps": 56}
    return last_stage(folder / "run", alg, env=env, preset="none", **FOREIGN_GOALS, **options)


@pytest.mark.parametrize(
    ("alg", "options"), [("her", {}), ("sac", {"n_step": 3}), ("dqfd", {"total_start_steps": 48})]
)
def test_demonstrations_get_only_goals_that_they_served(alg, options, tmp_path):
    batch = batch_of(stage_with(tmp_path, alg, "demo_file", **options))
    shown = batch.obs[batch.demo > 0]
    assert served(shown).all()
    assert 0.6 < (shown[:, 3] != 99).float().mean() < 0.95
    assert served(batch.obs[batch.demo == 0]).float().mean() < 0.5


def test_offline_the_actor_imitates_for_served_goals_and_the_critics_learn_all(tmp_path):
    stage = stage_with(tmp_path, "td3", "dataset")
    batch, learner, inputs = batch_of(stage), stage.learner, []
    learner.actor.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    learner.actor_loss(batch)
    (obs,) = inputs
    assert served(obs).all() and 0.3 < (obs[:, 3] != 99).float().mean() < 0.6
    assert torch.equal(obs[:, :2], batch.obs[:, :2])
    assert served(batch.obs).float().mean() < 0.5
