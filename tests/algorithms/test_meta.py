import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from nets_by_hand import dense
from runs import (
    TASKS,
    TINY,
    TINY_BESIDES,
    as_vector,
    batch_of,
    known,
    last_stage,
    record,
    rows,
    saved,
    tiny,
    weights,
)
from torch.distributions import Normal, kl_divergence
from toy_envs import PointTasks

import mpirl
from mpirl.algorithms.meta.hierarchy import HierarchicalPEARL, HierarchyReplay
from mpirl.algorithms.meta.pearl import PEARL, kl_penalty, with_z
from mpirl.algorithms.meta.process import process_loss
from mpirl.algorithms.meta.task_buffers import TaskBuffers
from mpirl.algorithms.meta.task_replay import TaskReplay
from mpirl.commands import eval as evaluate
from mpirl.config.resolver import SettingsResolver
from mpirl.datasets.files import load_episodes
from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv, Step
from mpirl.nets.models import task_belief
from mpirl.nets.models.neural_process import NeuralProcess, row_of
from mpirl.nets.policy_state import Transition
from mpirl.rollout.evaluation import begin_episode

POINT = "mpirl/PointGoal-v0"


@pytest.fixture(scope="module")
def pearl(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("pearl"), "pearl").path


def test_buffers_appear_as_they_fill_and_never_mix_tasks():
    buffers, rng = TaskBuffers(3, {"reward": 1}), np.random.default_rng(0)
    assert buffers.tasks == []
    for reward in range(5):
        buffers[7].add(reward=reward)
    buffers[2].add(reward=-1)
    assert buffers.tasks == [2, 7]
    assert set(buffers.sample(7, 100, rng)["reward"].ravel()) == {2, 3, 4}
    assert set(buffers.sample(2, 100, rng)["reward"].ravel()) == {-1}


def test_a_dataset_for_each_task_fills_its_buffer_and_is_never_overwritten(tmp_path):
    (data := tmp_path / "data").mkdir()
    for task in (3, 5):
        record(data / f"{task}.npz", POINT, 2, task=task)
    stage = last_stage(tmp_path / "run", "pearl", env=POINT, task_data=data, total_buffer_size=80)
    stored, goals = (
        stage.workers[0].experience.buffers.stored,
        make_env(POINT, {}).unwrapped.parameters,
    )
    assert {task: len(buffer) for task, buffer in stored.items()} == {3: 40, 5: 40}
    for task, buffer in stored.items():
        kept = buffer.take(np.arange(40))
        distances = np.linalg.norm(kept["next_obs"] - goals[task], axis=1, keepdims=True)
        np.testing.assert_allclose(kept["reward"], -distances, atol=1e-5)
    record(data / "held_out.npz", POINT, 1, task=80)
    with pytest.raises(mpirl.UsageError, match="names task 80, which is held out"):
        tiny(tmp_path / "other", "pearl", env=POINT, task_data=data)


def test_pearl_learns_offline_from_the_tasks_that_its_dataset_has(tmp_path):
    data = record(tmp_path / "data.npz", POINT, 3)
    tasks = sorted(set(load_episodes(data).task_ids.tolist()))
    offline = {"env": POINT, "dataset": data, "total_timesteps": 8, "workers": 2}
    stage = last_stage(tmp_path / "run", "pearl", **offline)
    assert (stage.steps, stage.updates) == (0, 8)
    assert [each.experience.buffers.tasks for each in stage.workers] == [tasks[::2], tasks[1::2]]
    tiny(tmp_path / "tuned", "pearl_finetune", env=POINT, meta_run=tmp_path / "run")
    with pytest.raises(mpirl.UsageError, match="needs an --env even offline"):
        mpirl.train("pearl", "none", dataset=data, log_path=tmp_path / "without")


def test_a_visit_infers_the_task_from_its_own_steps_alone():
    settings = PEARL(prior_steps=2, posterior_context_steps=2, posterior_steps=0, start_steps=0)
    replay, rng, contexts = TaskReplay(settings, [0], 1, {}, (1, 1)), np.random.default_rng(0), []

    def infer(context):
        contexts.append(set(context["reward"].ravel()))
        return np.zeros(5), np.ones(5)

    for episode in range(4):
        replay.begin_episode(infer, rng)
        for _ in range(2):
            replay.add(Step(np.zeros(1), np.zeros(1), episode, np.zeros(1), False, False, {}))
    assert contexts == [{0}, {2}]


def test_two_exploring_episodes_draw_opposite_latent_vectors():
    draws = task_belief.TaskBelief([3, 4, 2], False, infer_after=3, episodes=4).draws
    assert draws[1].equal(-draws[0]) and not draws[2].abs().equal(draws[0].abs())


def test_the_product_of_gaussians_and_its_kl():
    factors = task_belief.evidence(torch.tensor([[1.0], [3]]), torch.tensor([[1.0], [3]]))
    mean, variance = task_belief.posterior(factors.sum(dim=0))
    assert (mean.item(), variance.item()) == pytest.approx((1.5, 0.75))
    assert task_belief.kl_from_prior(mean, variance).item() == pytest.approx(1.14384, abs=1e-5)


@pytest.mark.slow
@pytest.mark.mpi(ranks=2)
def test_the_kl_weight_does_not_depend_on_the_ranks(comm, mpi_ranks):
    mine = torch.arange(8.0)[:, None].chunk(mpi_ranks)[comm.rank]
    penalty = kl_penalty(
        mine, torch.ones_like(mine), torch.ones(len(mine)), PEARL(meta_batch=8)
    ).item()
    assert comm.allreduce(penalty) / mpi_ranks == pytest.approx(0.1 * 140 / 2)


def test_a_meta_batch_pairs_each_tasks_rows_with_its_own_context(tmp_path):
    stage = last_stage(tmp_path, "pearl")
    drawn = stage.workers[0].experience.minibatches(10, 24, stage.rngs[0])
    goals, contexts = (
        drawn[name][..., 4:].reshape(10, 4, -1, 2) for name in ("obs", "context_obs")
    )
    assert (goals == contexts[:, :, :1]).all() and (contexts == goals[:, :, :1]).all()
    assert len(np.unique(goals[:, :, 0, 0])) == 6
    assert with_z(torch.zeros(4, 1), torch.tensor([[1.0], [2]]))[:, 1].tolist() == [1, 1, 2, 2]


def test_pearls_losses_and_that_only_the_critics_reach_the_encoder(tmp_path):
    stage = last_stage(tmp_path, "pearl", reward_scale=5, policy_l2=0.5)
    learner, batch = stage.learner, batch_of(stage)
    assert set(batch.reward.tolist()) <= {0, -5}
    assert set(batch.extras["context"][..., -1].ravel().tolist()) <= {0, -1}

    def seeded():
        return replace(batch, rngs=[np.random.default_rng(0)])

    # An update draws the noise of z for its 4 tasks, and then that of the 24 actions.
    rng = np.random.default_rng(0)
    z_noise, noise = (torch.from_numpy(rng.standard_normal((n, 2), np.float32)) for n in (4, 24))
    means, spreads = dense(learner.belief.encoder, batch.extras["context"])[0].chunk(2, dim=-1)
    variances = spreads.exp().log1p()
    variance = 1 / (1 / variances).sum(dim=1)  # of the product of each task's Gaussians
    belief = Normal(variance * (means / variances).sum(dim=1), variance.sqrt())
    z = (belief.loc + belief.scale * z_noise).repeat_interleave(6, dim=0)

    target = batch.reward + 0.99 * dense(learner.target_value.mlp, batch.next_obs, z).ravel()
    q_errors = dense(learner.critics.mlp, batch.obs, z, batch.action)[..., 0] - target
    state_value = dense(learner.state_value.mlp, batch.obs, z).ravel()
    mean, log_std = dense(learner.actor.mlp, batch.obs, z)[0].chunk(2, dim=-1)
    unsquashed = mean + log_std.exp() * noise
    action = unsquashed.tanh()
    log_prob = Normal(mean, log_std.exp()).log_prob(unsquashed) - (1 - action.square()).log()

    (encoder,) = learner.belief.parameters()
    inferred = with_z(batch.obs, learner.belief.infer(batch.extras["context"])[0])
    value_loss, actor_loss, _ = learner.policy_losses(inferred, seeded())
    assert torch.autograd.grad(value_loss + actor_loss, encoder, allow_unused=True) == (None,)
    before = encoder.detach().clone()
    losses = learner.update(seeded())
    assert not torch.equal(encoder, before)

    # The other two losses use the critics as they are after their step.
    soft = dense(learner.critics.mlp, batch.obs, z, action).amin(dim=0).ravel() - log_prob.sum(1)
    expected = {
        "loss/critic": q_errors.square().mean(dim=1).sum(),
        "loss/kl": 0.1 * kl_divergence(belief, Normal(0, 1)).sum(),
        "loss/value": (state_value - soft).square().mean(),
        "loss/actor": 0.5 * (mean.square().mean() + log_std.square().mean()) - soft.mean(),
    }
    torch.testing.assert_close({key: losses[key] for key in expected}, expected)


def test_prior_steps_replace_the_context_and_posterior_steps_stay_out_of_it(tmp_path):
    stage = last_stage(tmp_path, "pearl", prior_steps=20, posterior_steps=40, total_buffer_size=900)
    worker = stage.workers[0]
    memory, believed = worker.experience, np.full(2, 9, np.float32)
    worker._choose_options = lambda w: {"task": memory.begin_episode(infer, w.rng)}
    worker.log.open(tmp_path / "more.monitor.csv")

    def infer(context):
        return believed, 0 * believed

    while worker.log.length or memory.left != {"prior": 20, "posterior": 40}:
        worker.step(np.zeros(2))
    task = memory.task
    for mark in (0.25, 0.5, 0.75):
        assert memory.task == task and (memory.z == believed).all() == (mark > 0.25)
        for _ in range(20):
            worker.step(np.full(2, mark))
    assert set(memory.contexts.sample(task, 200, worker.rng)["action"].ravel()) == {0.25}
    assert set(memory.buffers.sample(task, 200, worker.rng)["action"].ravel()) >= {0.25, 0.5, 0.75}


def test_a_saved_policy_adapts_after_an_episode_and_forgets_on_reset(pearl):
    policy, env = mpirl.load_policy(pearl), PointTasks()
    obs, _ = env.reset(seed=0)
    at_first = policy(obs)
    for done in (False, True):
        np.testing.assert_array_equal(policy(obs), at_first)
        policy.observe(obs, at_first, -1.0, obs, done)
    assert not np.array_equal(policy(obs), at_first)
    policy.reset()
    np.testing.assert_array_equal(policy(obs), at_first)


def test_eval_repeats_the_runs_adaptation_on_held_out_tasks(pearl, capsys, monkeypatch):
    tasks, reset = [], PointTasks.reset

    def watched(self, *, seed=None, options=None):
        tasks.append((options or {}).get("task"))
        return reset(self, seed=seed, options=options)

    monkeypatch.setattr(PointTasks, "reset", watched)
    evaluate.main([str(pearl / "policy_latest.pt"), "--episodes=4", "--seed=0", "--json"])
    result, last = json.loads(capsys.readouterr().out), rows(pearl)[-1]
    assert result["adaptation"] == [last[f"test/return_{episode}"] for episode in (1, 2, 3)]
    assert result["return"] == last["test/return"] == last["test/return_3"]
    assert tasks[-12:] == [6, 6, 6, 7, 7, 7] * 2


def test_fine_tuning_gathers_first_and_then_leaves_z_and_the_encoder(pearl, tmp_path):
    def state(name, steps, **settings):
        tiny(tmp_path / name, "pearl_finetune", meta_run=pearl, total_timesteps=steps, **settings)
        stage = saved(tmp_path / name)["stages"][-1]
        return stage["learner"]["actor"], as_vector(stage["meta"])

    meta = mpirl.load_policy(pearl / "policy_latest.pt")
    (gathered, _), (tuned, encoder) = state("gathered", 48), state("tuned", 144)
    assert torch.equal(gathered["mlp.flat"], meta.actor.mlp.flat) and gathered["mlp.z"].any()
    assert torch.equal(tuned["mlp.z"], gathered["mlp.z"])
    assert not torch.equal(tuned["mlp.flat"], gathered["mlp.flat"])
    np.testing.assert_array_equal(encoder, as_vector(meta.networks.state_dict()))
    assert not torch.equal(state("free", 144, freeze_z=False)[0]["mlp.z"], gathered["mlp.z"])
    assert json.loads((tmp_path / "tuned/params.json").read_text())["reward_scale"] == 5


def test_scripted_levels_match_the_oracle_and_a_goal_becomes_one_row():
    settings = HierarchicalPEARL(gamma=0.9, buffer_size=100, start_steps=20)
    memory, env = HierarchyReplay(settings, [0], 1, (2, 2)), FlatEnv(make_env(POINT, {}), "a test")
    env.reset(0, {"task": memory.begin_episode(None, np.random.default_rng(0))})
    goal, oracle, rewards = env.env.unwrapped.parameter, env.obs, []
    for _ in range(20):
        if memory.taken == 0:
            memory.start, memory.goal = env.obs, ((goal - env.obs) / 0.5).clip(-1, 1)
        memory.add(step := env.step(((memory.target - env.obs) / 0.1).clip(-1, 1)))
        oracle = oracle + (goal - oracle).clip(-0.1, 0.1)
        np.testing.assert_allclose(step.next_obs, oracle, atol=1e-6)
        rewards.append(step.reward)
    high, low = memory.buffers[0].take(np.arange(5)), memory.low.take(np.arange(20))
    assert high["steps"].ravel().tolist() == [1, 5, 5, 5, 4]
    assert high["reward"][1].item() == pytest.approx(0.9 ** np.arange(5) @ rewards[1:6])
    np.testing.assert_array_equal(high["next_obs"][1], low["next_obs"][5])
    assert (low["target"][1:6] == low["target"][1]).all()
    np.testing.assert_allclose(
        -low["reward"].ravel(), np.linalg.norm(low["target"] - low["next_obs"], axis=1), atol=1e-6
    )


def test_a_goal_is_discounted_by_its_steps_and_relabelled_half_the_time(tmp_path):
    stage = last_stage(tmp_path, "pearl_hierarchy", goal_range=2)
    drawn = stage.workers[0].experience.minibatches(1, 2000, stage.rngs[0])
    made = np.isclose(drawn["action"], (drawn["next_obs"] - drawn["obs"]) / 2).all(axis=-1)
    assert made.mean() == pytest.approx(0.5, abs=0.05)
    extras = stage.learner.prepare({name: torch.from_numpy(x) for name, x in drawn.items()})
    np.testing.assert_allclose(0.99 * extras["discount"], 0.99 ** drawn["steps"][..., 0], rtol=1e-6)


@pytest.mark.parametrize("aggregation", ["mean", "sum", "tanh"])
@torch.no_grad()
def test_incremental_and_batch_posteriors_agree_in_any_order(aggregation):
    rng = np.random.default_rng(0)
    process = NeuralProcess(2, 1, [16, 16], 3, aggregation, 0, rng)
    steps = Transition(
        *torch.from_numpy(rng.standard_normal((6, 7), np.float32)).split([2, 1, 1, 2, 1], 1)
    )
    steps, memory = steps._replace(done=0 * steps.done), torch.zeros(1, process.size)
    assert torch.cat(empty := process.posterior(memory)).isfinite().all()
    for row in rng.permutation(6):
        memory = process.after(memory, Transition(*(x[row, None] for x in steps)), None)
    at_once = process.infer(process.standardized(row_of(steps))[None], torch.ones(1, 6, 1))
    torch.testing.assert_close(process.posterior(memory), at_once)

    # The statistics are still those of a standard normal, so the encoder sees the rows as they are.
    outcomes = steps.next_obs - steps.obs, steps.reward
    total = dense(process.encoder, steps.obs, steps.action, *outcomes).sum(dim=1)
    pooled = {"mean": total / 6, "sum": total, "tanh": total.tanh()}[aggregation]
    mean, log_variance = dense(process.head, pooled)[0].chunk(2, dim=1)
    torch.testing.assert_close(at_once, (mean, log_variance.exp()))
    assert not torch.allclose(empty[0], at_once[0], atol=1e-3)


def test_the_process_loss():
    errors, mean = torch.tensor([[[1.0, 2]], [[0, 0]]]), torch.tensor([[1.5], [0]])
    loss = process_loss(errors, mean, torch.tensor([[0.75], [1]]), torch.ones(2))
    assert loss.item() == pytest.approx((2.5 + 1.14384) / 2, abs=1e-5)


def test_sac_sees_the_frozen_posterior_which_each_episode_starts_anew(tmp_path):
    stage = last_stage(tmp_path, "np_rl", total_buffer_size=200)
    kept = stage.workers[0].experience.buffer.take(np.arange(40))
    latent, next_latent = kept["obs"][:, 6:], kept["next_obs"][:, 6:]
    assert latent.shape == (40, 2 * 2) and (latent[0] == latent[20]).all()
    np.testing.assert_array_equal(next_latent[:19], latent[1:20])
    assert (next_latent[19] != latent[20]).all() and (next_latent != latent).any(axis=1).all()
    tiny(tmp_path / "pretrained", "np_rl", total_timesteps=0)
    policy_state = mpirl.load_policy(tmp_path / "pretrained").policy_state
    np.testing.assert_array_equal(
        *(as_vector(r.state_dict()) for r in (policy_state, stage.policy.policy_state))
    )


@pytest.mark.parametrize(
    ("alg", "settings", "message"),
    [
        ("np_rl", {"env": "Pendulum-v1"}, "is no task family"),
        ("pearl", {"workers": 3}, "3 workers cannot share meta_batch=4"),
        ("pearl_finetune", {"task": 8}, "names task 8, but the tasks run from 0 to 7"),
        ("pearl_finetune", {"meta_run": None}, "needs --meta_run"),
        ("pearl_finetune", {"total_start_steps": 0}, "infers z in start_steps"),
        ("pearl", {"infer_after": 3}, "infer_after must be below adaptation_episodes"),
    ],
)
def test_bad_input(alg, settings, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path / "run", alg, **settings)


def test_a_run_of_another_algorithm_cannot_be_fine_tuned(tmp_path):
    other = tiny(tmp_path / "sac", "sac", **TASKS).path
    with pytest.raises(mpirl.UsageError, match="needs a run of pearl, but"):
        tiny(tmp_path / "tuned", "pearl_finetune", meta_run=other)


@pytest.mark.exhaustive
def test_two_ranks_refuse_a_run_of_another_algorithm_in_one_line(refusal, tmp_path):
    other = tiny(tmp_path / "sac", "sac", **TASKS).path
    assert "needs a run of pearl, but" in refusal("--alg=pearl_finetune", f"--meta_run={other}")


def test_a_fine_tuned_run_cannot_be_forked_onto_another_task(pearl, tmp_path):
    tuned = tiny(tmp_path / "tuned", "pearl_finetune", meta_run=pearl).path
    with pytest.raises(mpirl.UsageError, match="z holds for one task"):
        mpirl.train(init_from=tuned, task=7, log_path=tmp_path / "fork")


def test_a_fork_leaves_the_process_frozen_or_drops_its_latents(tmp_path):
    source = tiny(tmp_path / "source", "np_rl")
    for name, changes in (("same", {}), ("other", {"aggregation": "sum"})):
        fork = mpirl.train(init_from=source.path, log_path=tmp_path / name, **changes)
        ours, theirs = (as_vector(run.policy.policy_state.state_dict()) for run in (fork, source))
        assert np.array_equal(ours, theirs) == (not changes)
        assert ("the process changes" in (fork.path / "log.txt").read_text()) == bool(changes)


def test_a_presets_meta_batch_and_so_the_kl_weight_stay_on_any_workers(tmp_path):
    brief = {"total_timesteps": 60, "total_start_steps": 30, "total_test_rollouts": 0}
    mpirl.train("pearl", workers=3, log_path=tmp_path, save_plot=False, **brief)
    assert mpirl.train(log_path=tmp_path, resume=True, total_timesteps=90).finished
    assert json.loads((tmp_path / "params.json").read_text())["meta_batch"] == 64


def test_a_fixed_task_is_the_one_that_an_adapting_policy_plays(pearl):
    env = make_env(POINT, {"task": 3})
    assert begin_episode(env, mpirl.load_policy(pearl), 0, 0)[1] == {"task": 3}


def test_posterior_context_steps_join_the_context(tmp_path):
    phases = {"prior_steps": 20, "posterior_context_steps": 20, "posterior_steps": 20}
    stage = last_stage(tmp_path, "pearl", **phases, total_buffer_size=900)
    worker = stage.workers[0]
    memory, believed = worker.experience, np.full(2, 9, np.float32)
    worker._choose_options = lambda w: {
        "task": memory.begin_episode(lambda _: (believed, 0 * believed), w.rng)
    }
    worker.log.open(tmp_path / "more.monitor.csv")
    while worker.log.length or list(memory.left.values()) != [20, 20, 20]:
        worker.step(np.zeros(2))
    task = memory.task
    for mark in (0.25, 0.5, 0.75):
        assert (memory.z == believed).all() == (mark > 0.25)
        for _ in range(20):
            worker.step(np.full(2, mark))
    assert set(memory.contexts.sample(task, 200, worker.rng)["action"].ravel()) == {0.25, 0.5}


def test_tasks_per_cycle_counts_whole_visits_of_all_workers():
    flags = {"alg": "pearl", "prior_steps": 40, "posterior_steps": 60, "tasks_per_cycle": 5}
    assert [SettingsResolver.from_flags(flags, n)["cycle_steps"] for n in (1, 2)] == [500, 300]


def test_np_rl_takes_a_trained_process_and_resumes_without_its_source(tmp_path, pearl):
    source = tiny(tmp_path / "source", "np_rl")
    flags = known("np_rl", TINY) | TINY_BESIDES["np_rl"] | {"seed": 1, "latent_samples": 2}

    def train(name, model=source.path, **more):
        return mpirl.train("np_rl", process_model=model, log_path=tmp_path / name, **flags | more)

    whole = train("whole")
    assert whole.metrics["total/steps"] == TINY["total_timesteps"]  # so there was no survey
    ours, theirs = (run.policy.policy_state for run in (whole, source))
    torch.testing.assert_close([*ours.parameters()], [*theirs.parameters()], rtol=0, atol=0)
    with pytest.raises(mpirl.UsageError, match="holds no trained neural process"):
        train("other", pearl)
    with pytest.raises(mpirl.UsageError, match="sizes of observation and action"):
        train("other", env=POINT)
    train("stopped", callback=lambda row: row["epoch"] == 1)
    shutil.rmtree(source.path)
    mpirl.train(log_path=tmp_path / "stopped", resume=True)
    np.testing.assert_array_equal(weights(tmp_path / "stopped"), weights(whole.path))
