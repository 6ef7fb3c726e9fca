"""Each share of a batch holds beside the others, and at any number of workers."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replays import PAPER, buffer_of, filled
from runs import DATA, last_stage, sample_of, tiny
from toy_envs import Counter

import mpirl
from mpirl.algorithms.ddpg import DDPGLearner
from mpirl.engine.off_policy.replay_factory import ReplayFactory
from mpirl.replay.priorities import Priorities
from mpirl.replay.replay import demo_rows


@given(st.floats(0.001, 1), st.integers(1, 50), st.integers(1, 64))
def test_each_batch_and_each_worker_has_the_share_of_demonstrations(share, size, workers):
    mean = share * size
    rows = np.stack([demo_rows(mean, worker, range(1, 501)) for worker in range(workers)])
    assert rows.min() >= 0 and rows.max() <= size
    assert np.abs(rows.sum(axis=0) - mean * workers).max() < 1
    np.testing.assert_allclose(rows.mean(axis=1), mean, atol=0.01)


def test_workers_with_one_row_each_take_turns_to_draw_demonstrations(tmp_path, monkeypatch):
    marks = []
    monkeypatch.setattr(DDPGLearner, "update", lambda _, batch: marks.append(batch.demo) or {})
    options = {"workers": 8, "total_batch_size": 8, "demo_share": 0.25, "kernels": "torch"}
    tiny(tmp_path / "run", demo_file=DATA, **options)
    marks = np.stack(marks)
    assert (marks.sum(axis=1) == 2).all()
    np.testing.assert_allclose(marks.mean(axis=0), 0.25, atol=0.1)


@pytest.mark.parametrize("workers", [1, 4, 50])
def test_under_priorities_all_workers_together_count_a_demonstration_once(workers):
    priorities = Priorities(buffer_of(300, 300 // workers), 100, PAPER, workers=workers)
    _, shown, chance = priorities.draw(1000, np.random.default_rng(0))
    assert len(shown) == pytest.approx(250, abs=1)
    np.testing.assert_allclose(chance, 1)
    priorities.update(np.zeros(1000))
    mass = 100 * 1.0**0.4, 300 * 0.001**0.4
    _, shown, _ = priorities.draw(1000, np.random.default_rng(0))
    assert len(shown) == pytest.approx(1000 * mass[0] / sum(mass), abs=1)


def test_stored_priorities_with_the_whole_mass_of_demonstrations_are_divided():
    stored = Priorities(buffer_of(75, 75), 100, PAPER).state_dict()
    del stored["demo_part"]
    priorities = Priorities(buffer_of(75, 75), 100, PAPER, workers=4)
    priorities.load_state_dict(stored)
    assert len(priorities.draw(1000, np.random.default_rng(0))[1]) == pytest.approx(250, abs=1)


def test_a_run_divides_the_mass_of_demonstrations_among_its_workers(tmp_path):
    options = {"workers": 4, "prioritized_replay": True, "prioritized_replay_alpha": 0}
    worker = last_stage(tmp_path / "run", "her", demo_file=DATA, **options).workers[0]
    share = sample_of(worker.experience, 1000, worker.rng)["demo"].mean()
    assert share == pytest.approx(120 / (120 + 96), abs=0.002)


class MovesRarely(Counter):
    """The last of 50 episodes moves in its second step. The first lies nearest to the goal."""

    def observe(self):
        achieved = np.float32([self.episode, self.episode == 49 and self.t == 2])
        return {"achieved_goal": achieved, "desired_goal": -np.ones(2)}


def episodes_drawn(size, times, **shares):
    replay = filled(lambda: MovesRarely([(2, False)]), 100, 100, k=0, **shares)
    rng = np.random.default_rng(1)
    return np.concatenate([sample_of(replay, size, rng)["obs"][:, 0] for _ in range(times)])


@pytest.mark.parametrize(("moving", "frontier"), [(0.4, 0.35), (0.1, 0.9), (0.5, 0)])
def test_the_moving_and_the_frontier_share_both_hold(moving, frontier):
    episode = episodes_drawn(20_000, 1, moving_share=moving, frontier_share=frontier)
    by_chance = (1 - moving - frontier) / 50
    assert (episode == 49).mean() == pytest.approx(moving + by_chance, abs=0.01)
    assert (episode == 0).mean() == pytest.approx(frontier + by_chance, abs=0.01)


def test_the_moving_share_holds_in_a_minibatch_of_two():
    assert (episodes_drawn(2, 300, moving_share=0.5) == 49).mean() == pytest.approx(0.51, abs=0.07)


def test_shares_that_exceed_the_batch_are_refused_unless_the_run_has_begun(tmp_path):
    shares = {"moving_share": 0.7, "frontier_share": 0.4}
    for resume in (False, True):
        with pytest.raises(mpirl.UsageError, match="their sum must be at most 1"):
            tiny(tmp_path / "new", resume=resume, **shares)
    with patch.object(ReplayFactory, "_refuse"):  # the first release accepted these shares
        tiny(tmp_path / "old", total_timesteps=96, **shares)
    assert tiny(tmp_path / "old", resume=True, **shares).finished
    assert "take what the frontier leaves" in (tmp_path / "old" / "log.txt").read_text()
