from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy_envs
from hypothesis import given
from hypothesis import strategies as st
from nets_by_hand import BATCH, critics
from runs import batch_of, last_stage, record, sample_of, tiny

from mpirl.algorithms.sac import SAC, SACLearner
from mpirl.algorithms.sac_v import ValueSAC, ValueSACLearner
from mpirl.algorithms.td3 import TD3Learner
from mpirl.datasets.files import load_episodes, save_episodes
from mpirl.envs.goals import GoalTask
from mpirl.envs.stepping import FlatEnv
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.frames import FrameBuffer
from mpirl.replay.replay import Replay
from mpirl.replay.samplers import HindsightSampler, UniformSampler
from mpirl.replay.transfer import restored


@pytest.mark.parametrize(("ending", "expected"), [("truncations", 12.52), ("terminations", 5.23)])
def test_a_three_step_target(ending, expected, tmp_path, monkeypatch):
    episodes = load_episodes(record(tmp_path / "a.npz", "toy_envs:Target", 1, length=3))
    episodes.rewards[:], episodes.truncations[:] = (1, 2, 3), False
    getattr(episodes, ending)[-1] = True
    save_episodes(tmp_path / "a.npz", episodes)
    targets = []

    def note(_, batch):
        targets.extend(batch.bootstrap(torch.full_like(batch.reward, 10), 0.9).tolist())
        return {}

    monkeypatch.setattr(TD3Learner, "update", note)
    task = {"env": "toy_envs:Target", "dataset": tmp_path / "a.npz", "total_timesteps": 5}
    task["normalize_rewards"] = False
    tiny(tmp_path / "run", "td3", n_step=5, gamma=0.9, env_kwargs={"length": 3}, **task)
    tail = 10 * (ending == "truncations")
    known = [3 + 0.9 * tail, 4.7 + 0.81 * tail, expected]
    assert sorted(np.unique(np.round(targets, 4))) == pytest.approx(sorted(known))


def play(env, memories, steps):
    rng = np.random.default_rng(0)
    env.reset(0)
    for number in range(steps):
        step = env.step(env.actions.random(rng))
        for memory in memories:
            memory.add(step)
            if step.ends_episode:
                memory.end_episode()
        if step.ends_episode:
            env.reset(number)


@given(
    st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=4),
    st.integers(2, 6),
)
def test_later_steps_are_paid_for_the_same_new_goal(episodes, n):
    env, probe = (FlatEnv(toy_envs.Counter(episodes), name) for name in ("test", "probe"))
    sampler = HindsightSampler(GoalTask(probe), "future", 1e12)
    replay = Replay(ReplayBuffer(25, sampler.widths(4, env.actions.size)), sampler, n_step=n)
    play(env, [replay], 40)
    rows = sample_of(replay, 100, np.random.default_rng(1))
    columns = (rows[name] for name in ("obs", "n_step_obs", "n_step_rewards", "n_step_count"))
    for (episode, t, *goal), far, rewards, (steps,) in zip(*columns, strict=True):
        assert 1 <= steps <= n and list(far) == [episode, t + steps, *goal]
        assert list(rewards) == [-float(i < steps and t + i + 1 != goal[1]) for i in range(n)]
        assert steps == n or t + steps >= goal[1]


@given(st.integers(1, 60), st.integers(1, 30), st.sampled_from([1, 3]))
def test_frames_stored_once_read_as_whole_observations(steps, capacity, depth):
    env = FlatEnv(toy_envs.stacked_catch() if depth > 1 else toy_envs.Catch(), "test")
    widths = UniformSampler().widths(env.layout.size, 3)
    frames, plain = (
        FrameBuffer(capacity, widths, [(0, widths["obs"])], depth),
        ReplayBuffer(capacity, widths),
    )
    play(env, [Replay(buffer, UniformSampler()) for buffer in (frames, plain)], steps)
    kept = np.arange(frames.oldest, frames.added)
    assert len(kept) >= max(len(plain) - depth * (len(plain) // 7 + 1), 1)
    for buffer in (frames, restored(frames.state_dict())):
        np.testing.assert_equal(buffer.take(kept), plain.take(kept))
    stored = frames.state_dict()["frames"]
    assert stored.dtype == torch.uint8
    assert stored.numel() == 64 * min(steps + depth * -(-steps // 7), capacity + depth)


def test_the_states_between_have_the_new_goal_and_end_with_the_episode(tmp_path):
    task = {"env": "toy_envs:Counter", "env_kwargs": {"episodes": [[5, True], [3, False]]}}
    options = {"hindsight": True, "mirrors": [{"goal": [0]}], "normalize_observations": False}
    options |= {"n_step": 4, "gamma": 0.5, "total_timesteps": 56, "total_batch_size": 100}
    batch = batch_of(last_stage(tmp_path, "sac", preset="none", **task, **options))
    steps = 1 - batch.discount.log2().round()
    assert set(steps.tolist()) == {1, 2, 3, 4}
    for i in (1, 2, 3):
        passed = i < steps
        assert torch.equal(batch.between_discount[:, i - 1], 0.5**i * passed)
        expected = batch.obs + torch.tensor([0, i, 0, 0])
        assert torch.equal(batch.between_obs[passed, i - 1], expected[passed])


@pytest.mark.parametrize(
    ("learner", "settings", "targets"),
    [
        # Every state's entropy is 1, which is worth 0.2. The second row terminates.
        (SACLearner, SAC(alpha=0.2, gamma=0.5), (1 + 0.2 * 0.75 + 0.125 * 2.7, 1 + 0.2 * 0.5)),
        (ValueSACLearner, ValueSAC(gamma=0.5), (1 + 0.2 * 0.75 + 0.125 * 2, 1 + 0.2 * 0.5)),
    ],
)
def test_a_soft_target_earns_entropy_in_the_states_between(learner, settings, targets):
    actor = SimpleNamespace(
        parameters=list, sample=lambda obs, noise: (0 * noise, -torch.ones(len(obs)))
    )
    kit = SimpleNamespace(
        gaussian_actor=lambda: actor,
        critics=lambda _, of_actions=True: critics(2.5) if of_actions else critics(2.0, inputs=1),
        optimizer=lambda *_: SimpleNamespace(minimize=lambda loss: None),
    )
    batch = replace(
        BATCH,
        discount=torch.tensor([0.25, 0.5]),
        between_obs=torch.zeros(2, 2, 1),
        between_discount=torch.tensor([[0.5, 0.25], [0.5, 0]]),
    )
    loss = learner(settings, kit).update(batch)["loss/critic"].item()
    assert loss == pytest.approx(sum((2.5 - target) ** 2 for target in targets) / 4)
