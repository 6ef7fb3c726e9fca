"""Task families without a `TimeLimit` wrapper."""

from unittest.mock import patch

import pytest
import toy_envs
from runs import last_stage, tiny

import mpirl
from mpirl.rollout import episodes


class OwnEnding(toy_envs.PointTasks):
    def __init__(self, length=None):
        super().__init__()
        self.length = length

    def reset(self, **arguments):
        self.steps = 0
        return super().reset(**arguments)

    def step(self, action):
        self.steps += 1
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, self.steps == self.length, info


@pytest.fixture(autouse=True)
def soon_endless(monkeypatch):
    monkeypatch.setattr(episodes, "ENDLESS_STEPS", 30)
    monkeypatch.setattr(episodes, "ENDLESS_CAP", 10)


@pytest.mark.parametrize("alg", ["pearl", "pearl_hierarchy", "np_rl"])
def test_an_endless_family_is_refused(alg, tmp_path):
    with pytest.raises(mpirl.UsageError, match=r"not ended after 30 steps.*TimeLimit"):
        tiny(tmp_path, alg, env=OwnEnding, resume=True)


def test_a_family_that_ends_its_own_episodes_trains_on_all_tasks(tmp_path):
    stage = last_stage(tmp_path, "pearl", env=OwnEnding, env_kwargs={"length": 8})
    assert sorted(stage.workers[0].experience.buffers.tasks) == [*range(6)]


def test_a_run_that_has_begun_on_an_endless_family_resumes(tmp_path):
    with patch("mpirl.algorithms.meta.tasks._require_episodes_end"):  # as in the first release
        stage = last_stage(tmp_path, "pearl", env=OwnEnding, total_timesteps=96)
    assert list(stage.workers[0].experience.buffers.tasks) == [0]
    assert tiny(tmp_path, "pearl", env=OwnEnding, resume=True).finished
    assert "changes its task only between episodes" in (tmp_path / "log.txt").read_text()
