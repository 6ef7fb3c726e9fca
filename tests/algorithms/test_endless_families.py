"""Task families without a `TimeLimit` wrapper."""

from unittest.mock import patch

import pytest
import toy_envs
from runs import last_stage, tiny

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
def test_training_visits_every_task_of_an_endless_family(alg, tmp_path):
    visited = set()

    class Watched(OwnEnding):
        def reset(self, **arguments):
            visited.add((arguments["options"] or {}).get("task"))
            return super().reset(**arguments)

    tiny(tmp_path, alg, env=Watched)
    assert visited >= {*range(6)}
    assert "in training each is cut after" in (tmp_path / "log.txt").read_text()


def test_a_family_that_ends_its_own_episodes_trains_on_all_tasks(tmp_path):
    stage = last_stage(tmp_path, "pearl", env=OwnEnding, env_kwargs={"length": 8})
    assert sorted(stage.workers[0].experience.buffers.tasks) == [*range(6)]


def test_a_run_that_has_begun_on_an_endless_family_resumes(tmp_path):
    uncut = patch("mpirl.algorithms.meta.pearl.with_ending_episodes", lambda job, *_: job)
    with uncut:  # as in the first release
        stage = last_stage(tmp_path, "pearl", env=OwnEnding, total_timesteps=96)
    assert list(stage.workers[0].experience.buffers.tasks) == [0]
    stage = last_stage(tmp_path, "pearl", env=OwnEnding, resume=True)
    assert len(stage.workers[0].experience.buffers.tasks) > 1
