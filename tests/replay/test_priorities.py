import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import tiny

import mpirl
from mpirl.algorithms.trainer import Trainer
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.priorities import Priorities, PriorityRule, SumTree

PAPER = PriorityRule(alpha=0.4, bonus=0.001, demo_bonus=1.0)


def buffer_of(capacity, rows):
    buffer = ReplayBuffer(capacity, {"x": 1})
    buffer.extend({"x": np.arange(rows)[:, None]}, np.zeros(rows, bool))
    return buffer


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
    chance = np.unique(priorities.draw(10, rng)[2])
    assert chance / 2 == pytest.approx([0.3921, 0.6079], abs=1e-4)
    assert (chance.min() / chance) ** 0.6 == pytest.approx([1, 0.7686], abs=1e-4)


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


def test_weights_are_normalized_by_the_largest_on_any_rank_and_beta_rises(tmp_path):
    def weights():
        seen, original = [], Trainer._weights

        def noting(self, chance, updates):
            seen.append((chance.numpy(), original(self, chance, updates)))
            return seen[-1][1]

        Trainer._weights = noting
        tiny(tmp_path, "td3", prioritized_replay=True, prioritized_replay_beta_iters=20)
        return [(chance, weight.numpy()) for chance, weight in seen]

    for number, parts in enumerate(zip(*mpirl.launch(weights, 2), strict=True), start=1):
        chance, weight = (np.hstack(column) for column in zip(*parts, strict=True))
        expected = chance ** -(0.4 + 0.6 * min(number / 20, 1))
        np.testing.assert_allclose(weight, expected / expected.max(), rtol=1e-5)
    assert weight.min() < 0.99
