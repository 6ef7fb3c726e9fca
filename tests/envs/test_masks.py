"""A forbidden action is never taken: `Masking` fails on one, so any run or command would."""

from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import batch_of, last_stage, record, tiny
from space_envs import MASK_WAYS, Copy, Highest, Masking, highest
from torch import nn

import mpirl
from mpirl import UsageError, extend
from mpirl.algorithms.dqn import DQN, dqn_target
from mpirl.commands import collect, export
from mpirl.commands import eval as eval_command
from mpirl.datasets.files import load_episodes
from mpirl.envs.actions import ActionChoice, actions_of, described_actions
from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import TrainingError
from mpirl.nets.stochastic import Categorical

HIGHEST = {"env": "space_envs:highest"}


@pytest.mark.parametrize(
    ("alg", "way"), [*zip(("ppo", "dqn", "sac", "trpo", "cem", "icm"), MASK_WAYS * 2, strict=True)]
)
def test_training_and_the_saved_policy_keep_to_the_mask(alg, way, tmp_path):
    tiny(tmp_path, alg, **HIGHEST, env_kwargs={"way": way}, workers=2)
    assert "actions keep to the mask in" in (tmp_path / "log.txt").read_text()
    policy, env = mpirl.load_policy(tmp_path), highest(way)
    seen, _ = env.reset(seed=0)
    for _ in range(30):
        mask = {} if way == "observation" else {"action_mask": env.get_wrapper_attr("mask")}
        seen, *_ = env.step(policy(seen, **mask))


def test_the_commands_keep_to_the_mask(tmp_path):
    run, random, played = (str(tmp_path / name) for name in ("run", "a.npz", "b.npz"))
    policy = tiny(run, "ppo", **HIGHEST).policy
    assert eval_command.main([run, "--episodes=5"]) == 0
    assert collect.main([random, "--random", "--env=space_envs:highest", "--episodes=9"]) == 0
    assert collect.main([played, f"--policy={run}", "--episodes=3"]) == 0
    assert set(load_episodes(tmp_path / "a.npz").actions) == set(range(6))
    tiny(tmp_path / "cloned", "bc", **HIGHEST, dataset=random)
    tiny(tmp_path / "shown", "dqfd", **HIGHEST, demo_file=random)

    export.main([run])
    session = onnxruntime.InferenceSession(f"{run}/policy.onnx")
    seen, masks = np.zeros((6, 1), np.float32), np.eye(6, dtype=np.int8)
    assert session.run(None, {"observation": seen, "action_mask": masks})[0].tolist() == [*range(6)]
    assert policy(seen, action_mask=masks.astype(bool)).tolist() == [*range(6)]
    with pytest.raises(UsageError, match="pass it as action_mask"):
        policy(seen)


@pytest.mark.parametrize("binary", [False, True])
def test_each_part_of_an_action_keeps_to_its_mask(binary, tmp_path):
    policy = tiny(tmp_path, "ppo", env=lambda: Masking(Copy(binary), "method")).policy
    env = Masking(Copy(binary))
    for seed in range(10):
        seen, _ = env.reset(seed=seed)
        assert (policy(seen, tuple(env.parts)) == policy(seen, env.mask)).all()
        env.step(policy(seen, env.mask))


def test_a_mask_is_not_normalized_and_binds_the_next_action_of_a_target(tmp_path):
    stage = last_stage(tmp_path, "dqn", **HIGHEST, double_q=False, gamma=1.0)
    batch, target = batch_of(stage), stage.learner.target
    allowed = batch.next_obs[:, 1:]
    assert set(allowed.unique().tolist()) == {0, 1}
    masked = dqn_target(stage.learner.actor, target, batch, stage.settings) - batch.reward
    target.mask_start = None
    values = target.values(batch.next_obs)
    expected = torch.stack([row[mask > 0].max() for row, mask in zip(values, allowed, strict=True)])
    torch.testing.assert_close(masked, expected)
    assert (values.amax(dim=1) > expected).any()


def test_a_distribution_has_only_the_allowed_choices_of_each_part():
    actor = Categorical([5, 5], counts=[3, 2], mask_start=0)  # with weights of 0, so it is uniform
    head = actor.head(torch.tensor([[1.0, 0, 1, 1, 1], [0, 1, 0, 0, 1]]))
    assert head.exp().tolist() == [[0.5, 0, 0.5, 0.5, 0.5], [0, 1, 0, 0, 1]]
    torch.testing.assert_close(actor.entropy(head), torch.tensor([np.log(4), 0]).float())
    action = torch.tensor([[0.0, 0, 1, 1, 0], [0, 1, 0, 0, 1]])
    torch.testing.assert_close(
        actor.log_prob(head, action), torch.tensor([np.log(0.25), 0]).float()
    )
    assert actor.kl(head, head).tolist() == [0, 0]


def test_a_mirror_swaps_the_mask_with_the_actions(tmp_path):
    mirrors = [{"swapped_actions": [[0, 5], [1, 4]]}]
    batch = batch_of(last_stage(tmp_path, "dqn", **HIGHEST, mirrors=mirrors, total_batch_size=96))
    assert (batch.action <= batch.obs[:, 1:]).all()


class Gives(Highest):
    def __init__(self, mask, last=None):
        super().__init__()
        self.mask, self.last = mask, last

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": self.mask}

    def step(self, action):
        return *super().step(action)[:3], True, {"action_mask": self.last}


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0] * 6, "allows no action"), ([1, 1], "must hold 6"), (range(6), "must hold")],
)
def test_a_useless_mask_is_refused_unless_masks_are_off(mask, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny(tmp_path / "on", "ppo", env=lambda: Gives(list(mask)))
    assert tiny(tmp_path / "off", "ppo", env=lambda: Gives(list(mask)), action_masks=False).finished


@pytest.mark.parametrize("last", [None, [0] * 6])
def test_the_last_step_of_an_episode_needs_no_mask(last):
    env = FlatEnv(make_env(lambda: Gives([0, 1] * 3, last), {}), "it")
    env.reset(0)
    assert env.step(env.random_action(np.random.default_rng(0))).next_obs[1:].all()


def test_an_actor_that_ignores_the_mask_ends_the_run(tmp_path):
    class First(nn.Linear):
        def forward(self, obs):
            return (torch.arange(6) == 0).expand(len(obs), 6).float()

    class Learner(extend.Learner):
        def __init__(self, settings, kit):
            self.actor = First(1, 1)

        def update(self, batch):
            return {}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DQN, "stages", lambda self, job: [self.q_learning_stage(job, Learner)])
        with pytest.raises(TrainingError, match="the action 0 is forbidden by the mask"):
            tiny(tmp_path, "dqn", **HIGHEST)


def test_a_dataset_without_masks_or_against_them_is_refused(tmp_path):
    bc = partial(tiny, alg="bc", **HIGHEST)
    bare = record(tmp_path / "bare.npz", "space_envs:Highest", episodes=1)
    with np.load(bare) as file:
        arrays = dict(file)
    arrays["header"] = np.array(arrays["header"].item().replace(":Highest", ":highest"))
    np.savez(bare, **arrays)
    with pytest.raises(UsageError, match="give --action_masks=false"):
        bc(tmp_path / "a", dataset=bare)
    collect.main(
        [str(tmp_path / "own.npz"), "--random", "--env=space_envs:highest", "--episodes=3"]
    )
    with np.load(tmp_path / "own.npz") as file:
        np.savez(tmp_path / "wrong.npz", **dict(file) | {"actions": 0 * file["actions"]})
    with pytest.raises(UsageError, match="an action that its mask forbids"):
        bc(tmp_path / "b", dataset=tmp_path / "wrong.npz")


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(-3, 3)), min_size=1, max_size=4),
    st.booleans(),
)
def test_actions_of_several_parts_survive_the_way_to_flat_ones_and_back(parts, binary):
    counts, starts = zip(*parts, strict=True)
    space = gymnasium.spaces.MultiDiscrete(counts, start=starts, seed=0)
    space = gymnasium.spaces.MultiBinary([len(parts), 2], seed=0) if binary else space
    actions = described_actions(actions_of(space).describe())
    assert isinstance(actions, ActionChoice) and actions.space() == space
    taken = np.stack([space.sample() for _ in range(5)])
    flat = actions.from_env(taken)
    np.testing.assert_array_equal(actions.to_env(flat), taken)
    assert space.contains(actions.to_env(flat[0]))
    np.testing.assert_array_equal(actions.random(np.random.default_rng(0), flat[0]), flat[0])


def test_a_mask_that_reset_lacks_is_refused(tmp_path):
    class Late(Gives):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {}

    with pytest.raises(UsageError, match="missing from the first reset"):
        tiny(tmp_path, "ppo", env=lambda: Late(None, [1] * 6))


def test_what_only_looks_like_a_mask_is_named():
    class Singular(Highest):
        def action_mask(self): ...

    flattened = gymnasium.wrappers.FlattenObservation(highest("observation"))
    assert "a wrapper hides" in make_env(lambda: flattened, {}).overlooked_mask
    assert make_env(Singular, {}).overlooked_mask == "action_mask"
    assert make_env("CartPole-v1", {}).overlooked_mask is None


def test_under_a_frame_stack_the_newest_mask_holds(tmp_path):
    def stacked():
        return gymnasium.wrappers.FrameStackObservation(highest("observation"), 3)

    policy, env = tiny(tmp_path, "dqn", env=stacked).policy, stacked()
    seen, _ = env.reset(seed=0)
    for _ in range(30):
        seen, *_ = env.step(policy(seen))
    with pytest.raises(UsageError, match="allows no action"):
        policy(seen, action_mask=[0] * 6)
