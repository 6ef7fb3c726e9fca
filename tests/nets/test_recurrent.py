"""The LSTM and the GRU: their steps, their resets, and that an update sees what acting saw."""

from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import torch
from runs import tiny
from space_envs import Recall
from torch import nn

import mpirl
from mpirl.algorithms import ppo
from mpirl.commands import export
from mpirl.engine.on_policy.learner import Rollout
from mpirl.nets.batch_rows import BatchRows, current_rows
from mpirl.nets.recurrent import RecurrentEncoder
from mpirl.nets.stochastic import Categorical

both_cells = pytest.mark.parametrize("cell", ["lstm", "gru"])


@both_cells
def test_a_sequence_agrees_with_torchs_cell_and_forgets_where_an_episode_begins(cell):
    ours = RecurrentEncoder(cell, 3, 4, rng=np.random.default_rng(0))
    theirs = (nn.LSTMCell if cell == "lstm" else nn.GRUCell)(3, 4)
    order = (
        torch.arange(len(ours.bias)).view(-1, 4)[[0, 1, 3, 2] if cell == "lstm" else ...].ravel()
    )
    weights = {"weight_ih": ours.of_input.T, "weight_hh": ours.of_output.T, "bias_ih": ours.bias}
    theirs.load_state_dict({k: v[order] for k, v in (weights | {"bias_hh": 0 * ours.bias}).items()})
    obs, memory = torch.randn(5, 2, 3), torch.randn(5, 2, ours.memory_size)
    continues = torch.ones(5, 2, 1)
    continues[2, 1] = 0

    state, expected = memory[0], []
    for seen, is_kept in zip(obs, continues, strict=True):
        state = state * is_kept
        state = (
            torch.cat(theirs(seen, state.chunk(2, 1)), 1) if cell == "lstm" else theirs(seen, state)
        )
        expected.append(state)
    token = current_rows.set(BatchRows(10, (), True, sequence_length=5))
    found = ours.next_memory(ours.rows(*(each.flatten(0, 1) for each in (obs, memory, continues))))
    current_rows.reset(token)
    torch.testing.assert_close(found, torch.cat(expected))


def test_minibatches_hold_every_step_in_sequences():
    steps = torch.arange(2 * 11.0).view(2, 11)
    names = "obs", "action", "log_prob", "value", "advantage", "target"
    rngs = [np.random.default_rng(seed) for seed in range(2)]
    batches = Rollout(dict.fromkeys(names, steps), rngs, sequence_length=4).minibatches(5)
    assert len(batches) == 3 and {batch.sequence_length for batch in batches} == {4}
    sequences = [row for batch in batches for row in batch.value.view(4, -1).T.tolist()]
    assert sorted(sequences) == [[*range(first, first + 4)] for first in (0, 4, 7, 11, 15, 18)]


@both_cells
def test_the_first_ratio_of_each_rollout_is_1_and_that_of_the_acting_policy(cell, tmp_path):
    acted, ratios, old = [], [], []
    draw, losses, improve = Categorical.draw, ppo.ppo_losses, ppo.PPOLearner.improve

    def drawn(actor, logits, noise):
        action = draw(actor, logits, noise)
        acted.append((torch.tensor(logits).log_softmax(1) * torch.tensor(action)).sum(1))
        return action

    def noted(log_prob, value, batch, cliprange):
        ratios.append((log_prob - batch.log_prob).detach().exp())
        return losses(log_prob, value, batch, cliprange)

    def improved(learner, rollout, take_update):
        old.append(rollout.columns["log_prob"])
        improve(learner, rollout, take_update)

    with (
        patch.object(Categorical, "draw", drawn),
        patch.object(ppo, "ppo_losses", noted),
        patch.object(ppo.PPOLearner, "improve", improved),
    ):
        settings = {"workers": 2, "nminibatches": 1, "lr": 0.05, "capture": False}
        tiny(tmp_path, "ppo", env=lambda: Recall(7), network=cell, sequence_length=5, **settings)
    torch.testing.assert_close(torch.cat(ratios[::2]), torch.ones(3 * 50))
    assert (torch.cat(ratios[1::2]) - 1).abs().max() > 0.01
    # In the first rollout, the policy acts blindly.
    torch.testing.assert_close(torch.cat(old[1:], dim=1), torch.stack(acted[24:], dim=1))


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("lstm", marks=pytest.mark.slow),
        pytest.param("gru", marks=pytest.mark.exhaustive),
    ],
)
def test_the_saved_and_the_exported_policy_remember_the_cue(cell, tmp_path):
    settings = {"total_timesteps": 4096, "total_nsteps": 256, "lr": 3e-3, "save_plot": False}
    mpirl.train("ppo", Recall, network=cell, log_path=tmp_path, **settings)
    export.main([str(tmp_path)])
    actor, encoder = (
        onnxruntime.InferenceSession(tmp_path / f"policy{part}.onnx") for part in ("", ".encoder")
    )
    policy, env = mpirl.load_policy(tmp_path), Recall()
    memory = policy.memory.numpy()
    for seed in range(8):
        (seen, _), done = env.reset(seed=seed), False
        assert not memory.any() and not policy.memory.any()
        while not done:
            inputs = {"observation": seen[None], "memory": memory}
            (action,) = actor.run(None, inputs)[0]
            assert action == policy(seen)
            after, reward, done, *_ = env.step(action)
            policy.observe(seen, action, reward, after, done)
            step = {
                "action": action,
                "reward": np.float32(reward),
                "next_observation": after,
                "done": done,
            }
            (memory,), seen = (
                encoder.run(None, inputs | {k: np.array([v]) for k, v in step.items()}),
                after,
            )
        assert reward == 1
