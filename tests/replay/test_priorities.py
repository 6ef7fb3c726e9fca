import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replays import PAPER, buffer_of
from runs import last_stage, sample_of, tiny

import mpirl
from mpirl.engine.off_policy.batch_sampler import BatchSampler
from mpirl.replay.priorities import Priorities, PriorityRule, SumTree


@given(st.integers(1, 3000), st.integers(0, 99))
def test_the_tree_finds_what_a_running_sum_does(size, seed):
    rng, tree = np.random.default_rng(seed), SumTree(size)
    values = rng.random(size) * (rng.random(size) < 0.5)
    values[rng.integers(size)] = 1
    for places in np.array_split(rng.permutation(size), 3):
        tree.set(places, values[places])
    shares = rng.random(200)
    expected = np.searchsorted(values.cumsum(), shares * values.sum(), side="right")
    np.testing.assert_array_equal(tree.find(shares), expected)
    assert values[tree.find(np.array([0, np.nextafter(1, 0), 1]))].all()


def test_one_mass_covers_both_stores():
    priorities, rng = Priorities(buffer_of(5, 1), 1, PAPER), np.random.default_rng(0)
    priorities.draw(2, rng)
    priorities.update(np.array([0.5, -0.5]))
    probability = np.unique(priorities.draw(10, rng)[2])
    assert probability / 2 == pytest.approx([0.3921, 0.6079], abs=1e-4)
    assert (probability.min() / probability) ** 0.6 == pytest.approx([1, 0.7686], abs=1e-4)


def test_rows_are_drawn_as_often_as_their_priority_says_and_new_ones_the_most():
    buffer, rng = buffer_of(40, 100), np.random.default_rng(0)
    priorities = Priorities(buffer, 0, PriorityRule(0.5, 1.0, 1.0))
    numbers = priorities.draw(40, rng)[0]
    priorities.update(numbers - 60.0)
    buffer.add(x=100)
    drawn = np.concatenate([priorities.draw(7, rng)[0] for _ in range(8000)])
    expected = np.sqrt(np.minimum(np.arange(61, 101) - 59, 40))
    frequencies = np.bincount(drawn - 61) / len(drawn)
    np.testing.assert_allclose(frequencies, expected / expected.sum(), rtol=0.12)


@pytest.mark.slow
def test_weights_are_normalized_by_the_largest_on_any_rank_and_beta_rises(tmp_path):
    def weights():
        seen, original = [], BatchSampler._weights

        def noting(self, probability, updates):
            seen.append((probability.numpy(), original(self, probability, updates)))
            return seen[-1][1]

        BatchSampler._weights = noting
        tiny(tmp_path, "td3", prioritized_replay=True, prioritized_replay_beta_iters=20)
        return [(probability, weight.numpy()) for probability, weight in seen]

    for number, parts in enumerate(zip(*mpirl.launch(weights, 2), strict=True), start=1):
        probability, weight = (np.hstack(column) for column in zip(*parts, strict=True))
        expected = probability ** -(0.4 + 0.6 * min(number / 20, 1))
        np.testing.assert_allclose(weight, expected / expected.max(), rtol=1e-5)
    assert weight.min() < 0.99


def test_a_row_that_needs_a_successor_is_drawn_once_it_has_one():
    buffer, rng = buffer_of(10, 1), np.random.default_rng(0)
    priorities = Priorities(buffer, 0, PAPER, needs_successor=True)

    def drawn():
        numbers = priorities.draw(100, rng)[0]
        priorities.update(np.ones(100))
        return set(numbers)

    assert drawn() == {0}  # there is no other
    buffer.add(x=1)
    assert drawn() == {0}
    buffer.add(x=2)
    assert drawn() == {0, 1}
    buffer.end_episode()
    buffer.add(x=3)
    buffer.add(x=4)
    assert drawn() == {0, 1, 3}


def test_an_error_sets_the_priority_of_its_own_row_in_samples_of_three_states(tmp_path):
    worker = last_stage(tmp_path, "maddpg_rae", prioritized_replay=True).workers[0]
    memory = worker.experience
    numbers = sample_of(memory, 2000, worker.rng)["number"][:, 0]
    memory.priorities.update(numbers.astype(float))
    leaves = memory.priorities.state_dict()["leaves"].numpy()
    np.testing.assert_allclose(leaves[numbers % len(leaves)], (numbers + 1e-3) ** 0.6)
    assert (leaves > 1e-9).sum() == len(set(numbers))
