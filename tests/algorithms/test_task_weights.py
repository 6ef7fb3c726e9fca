"""Meta-RL collects with the posterior, and weighs its training tasks equally."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from runs import batch_of, last_stage
from toy_envs import PointTasks

from mpirl.algorithms.meta import process
from mpirl.algorithms.meta.task_replay import TaskReplay
from mpirl.envs.tasks.family import Family

# The toy family has 6 training tasks, so two of 4 workers have two, and the others one.
UNEVEN, WEIGHTS = {"workers": 4}, [4 / 3, 4 / 3, 2 / 3, 2 / 3]


@pytest.mark.parametrize("workers", [1, 2, 4, 5, 6, 7, 13, 64])
def test_every_task_has_the_same_share_of_the_loss(workers):
    family, shares = Family(PointTasks()), Counter()
    for worker in range(workers):
        tasks = family.share(worker, workers)
        for task in tasks:
            shares[task] += family.weight(worker, workers) / workers / len(tasks)
    assert shares == pytest.approx(dict.fromkeys(range(6), 1 / 6))


@pytest.mark.parametrize("alg", ["pearl", "pearl_hierarchy"])
def test_every_loss_of_pearl_takes_the_weights(alg, tmp_path):
    stage = last_stage(tmp_path, alg, total_test_rollouts=0, **UNEVEN)
    batch = batch_of(stage)
    np.testing.assert_allclose(batch.extras["task_weight"], WEIGHTS)
    np.testing.assert_allclose(batch.extras["row_weight"], np.repeat(WEIGHTS, 6))
    zeros = {name: 0 * batch.extras[name] for name in ("task_weight", "row_weight")}
    metrics = stage.learner.update(replace(batch, extras=batch.extras | zeros))
    assert [metrics[f"loss/{name}"] for name in ("critic", "value", "actor", "kl")] == [0] * 4


def test_the_neural_process_takes_the_weights(tmp_path):
    with patch.object(process, "process_loss", side_effect=process.process_loss) as loss:
        last_stage(tmp_path, "np_rl", total_timesteps=0, total_test_rollouts=0, **UNEVEN)
    np.testing.assert_allclose(loss.call_args.args[-1], WEIGHTS)
    errors, prior = torch.tensor([[[2.0]], [[4]]]), (torch.zeros(2, 1), torch.ones(2, 1))
    assert process.process_loss(errors, *prior, torch.tensor([1.5, 0.5])) == (1.5 * 2 + 0.5 * 8) / 2


@pytest.mark.parametrize("alg", ["pearl", "pearl_hierarchy"])
@pytest.mark.parametrize(("posterior_steps", "episodes"), [(0, 0), (1, 3), (20, 3), (40, 4)])
def test_the_episodes_of_the_posterior_steps_infer_z(alg, posterior_steps, episodes, tmp_path):
    """Six episodes of 20 steps begin, in visits that each start with one from the prior."""
    begin, inferred = TaskReplay.begin_episode, []

    def watched(memory, infer, rng):
        return begin(memory, lambda context: inferred.append(context) or infer(context), rng)

    brief = {"total_timesteps": 110, "total_start_steps": 0, "total_updates_per_step": 0}
    with patch.object(TaskReplay, "begin_episode", watched):
        last_stage(tmp_path, alg, posterior_steps=posterior_steps, total_test_rollouts=0, **brief)
    assert len(inferred) == episodes
