from dataclasses import replace

import numpy as np
import pytest
import torch
from nets_by_hand import BATCH, critics
from runs import batch_of, last_stage, rows, score, tiny
from toy_envs import PointGoal

import mpirl
from mpirl.algorithms.ddpg import ddpg_actor_loss
from mpirl.envs.making import make_env
from mpirl.storage.state import to_stored

FAMILY = "maddpg", "maddpg_r", "maddpg_rae", "maddpg_bd"
# The team's inputs are s and z, and its action is a_r and a_o.
S, Z, ROBOT, OBJECT = [*range(6)], [*range(6, 12)], [0, 1], [2, 3]


def stage_and_batch(folder, alg, **settings):
    """Every other row is actuated."""
    stage = last_stage(folder, alg, **settings)
    batch = batch_of(stage)
    actuated = (torch.arange(len(batch.obs)) % 2).float()[:, None]
    return stage, replace(batch, extras={**batch.extras, "actuated": actuated})


def inputs_of(side, obs_size, action_size):
    """The places that its critic's value depends on."""
    rng = torch.Generator().manual_seed(0)
    inputs = [torch.randn(64, n, generator=rng).requires_grad_() for n in (obs_size, action_size)]
    gradients = torch.autograd.grad(side.values(*inputs).sum(), inputs)
    return [gradient.abs().sum(dim=0).nonzero().ravel().tolist() for gradient in gradients]


@pytest.mark.parametrize(
    ("alg", "settings", "inputs"),
    [
        ("maddpg", {"critic_inputs": "own"}, [[S, ROBOT], [Z, OBJECT]]),
        ("maddpg", {}, [[S + Z, ROBOT + OBJECT]] * 2),
        ("maddpg_r", {}, [[S, ROBOT + OBJECT], [Z, ROBOT + OBJECT]]),
        ("maddpg_rae", {}, [[S, ROBOT + OBJECT], [Z, ROBOT + OBJECT]]),
        ("maddpg_bd", {}, [[S, ROBOT + OBJECT]]),
    ],
)
def test_each_critic_depends_on_exactly_its_inputs(alg, settings, inputs, tmp_path):
    sides = last_stage(tmp_path, alg, **settings).learner.critic_groups
    assert [inputs_of(side, 12 if sides[1:] else 6, 4) for side in sides] == inputs


def test_two_robots_share_a_critic_and_each_actor_sees_its_own_view(tmp_path):
    learner = last_stage(tmp_path, "maddpg", env="mpirl/PointPushTwo-v0").learner
    (side,) = learner.critic_groups
    assert inputs_of(side, 16, 4) == [[*range(16)], [*range(4)]]
    obs = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
    seen = torch.autograd.functional.jacobian(lambda x: learner.actor(x).sum(dim=0), obs)
    for robot, moves in enumerate(seen.abs().sum(dim=1).chunk(2)):
        view = range(6 * robot, 6 * robot + 6)
        assert moves.sum(dim=0).nonzero().ravel().tolist() == [*view, *range(12, 16)]


@pytest.mark.parametrize("alg", FAMILY)
def test_stored_object_actions_count_only_in_actuated_transitions(alg, tmp_path):
    stage, batch = stage_and_batch(tmp_path, alg)
    learner = stage.learner
    before = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, to_stored(learner))

    def losses(changed):
        action = batch.action.clone()
        action[changed, 2:] = 0.123
        learner.load_state_dict(before)
        return {name: x.item() for name, x in learner.update(replace(batch, action=action)).items()}

    unchanged = losses(slice(0))
    assert losses(slice(0, None, 2)) == unchanged
    assert losses(slice(1, None, 2))["loss/critic"] != unchanged["loss/critic"]


@pytest.mark.parametrize("alg", FAMILY)
@torch.no_grad()
def test_the_objects_action_and_the_critics_loss_follow_the_table(alg, tmp_path):
    with torch.enable_grad():
        stage, batch = stage_and_batch(tmp_path, alg)
    learner, normalizer = stage.learner, stage.normalizer
    partner, drawn = (
        learner.object_agent,
        stage.workers[0].experience.minibatches(1, 24, stage.rngs[0]),
    )
    drawn = {name: torch.from_numpy(column) for name, column in drawn.items()}
    extras = {name: column[0] for name, column in partner.prepare(drawn).items()}
    batch = replace(batch, extras=extras | {"actuated": batch.extras["actuated"]})
    states = [drawn[name][0] for name in ("obs", "next_obs", "third_obs") if name in drawn]
    passive = [torch.zeros(24, 2)] * 2
    if alg == "maddpg_bd":
        (model,) = stage.shapers[0].by_view
        z = [*map(model.normalizer, states)]
        passive, chosen = [*map(model.infer, z[:2], z[1:])], [*map(model.actor, z[:2])]
    else:
        chosen = partner.actor(extras["z"]), partner.target_actor(extras["next_z"])
    if alg == "maddpg_rae":
        at = [state[:, normalizer.layout.achieved] for state in states]
        motions = (torch.cat([at[t], (at[t + 1] - at[t]) / 0.05], dim=1) for t in (0, 1))
        passive = [partner.inverse(motion)[0] for motion in motions]

    joint, robot = partner.joined(batch), learner.target_actor(batch.next_obs)
    following = partner.complete_next(joint, robot)
    for got, if_passive, if_actuated in (
        (joint.action, passive[0], batch.action[:, 2:]),
        (partner.complete(joint, robot), passive[0], chosen[0]),
        (following, passive[1], chosen[1]),
    ):
        np.testing.assert_allclose(got[::2, 2:], if_passive[::2], atol=1e-6)
        np.testing.assert_allclose(got[1::2, 2:], if_actuated[1::2], atol=1e-6)
    side, floor = learner.critic_groups[0], -100 if alg == "maddpg_bd" else -50
    next_value = side.values(joint.next_obs, following, side.target_critic)
    target = (batch.reward + 0.98 * next_value).clamp(floor, 0)
    expected = (side.values(joint.obs, joint.action) - target).square().mean().item()
    with torch.enable_grad():
        partner.fit = lambda batch: {}
        assert learner.update(batch)["loss/critic"].item() == pytest.approx(expected)


def test_an_actor_is_charged_for_its_own_action_alone():
    action, critic = torch.tensor([[0.5, 1.0]] * 2), critics(1.0, slope=2, inputs=3)
    loss = ddpg_actor_loss(critic, BATCH.obs, action, 4, slice(0, 1))
    assert loss.item() == pytest.approx(4 * 0.25 - 3)


@pytest.mark.parametrize("rate", [0, 0.5, 1])
def test_episodes_are_actuated_at_the_rate_and_the_policy_is_the_robots(rate, tmp_path):
    long = {"total_timesteps": 2000, "total_start_steps": 2000, "total_buffer_size": 2000}
    stage = last_stage(tmp_path, "maddpg", ai_object_rate=rate, total_epoch_steps=2000, **long)
    flags = stage.workers[0].experience.buffer.take(np.arange(2000))["actuated"].reshape(100, 20)
    assert (flags == flags[:, :1]).all()
    assert flags.mean() == pytest.approx(rate, abs=0.15 * (0 < rate < 1))
    assert mpirl.load_policy(tmp_path)(PointGoal().reset()[0]).shape == (2,)


def test_three_states_follow_each_other_within_an_episode(tmp_path):
    stage = last_stage(tmp_path, "maddpg_rae")
    memory = stage.workers[0].experience
    stored = memory.buffer.take(np.arange(memory.buffer.oldest, memory.buffer.added))
    steps = {(*a[:2], *b[:2]) for a, b in zip(stored["obs"], stored["next_obs"], strict=True)}
    drawn = memory.minibatches(1, 500, stage.rngs[0])
    pairs = zip(drawn["next_obs"][0], drawn["third_obs"][0], strict=True)
    assert {(*a[:2], *b[:2]) for a, b in pairs} <= steps
    np.testing.assert_array_equal(drawn["third_obs"][..., 4:], drawn["obs"][..., 4:])


@pytest.mark.parametrize(
    ("alg", "env", "settings"),
    [
        ("maddpg", "mpirl/FetchHandOver-v0", {}),
        ("maddpg_rae", "mpirl/FetchLongBar-v0", {"ai_object_rate": 0.5}),
        ("maddpg_bd", "mpirl/FetchStack2-v0", {}),
        ("maddpg_r", "FetchPush-v4", {}),
    ],
)
def test_robots_run_end_to_end(alg, env, settings, tmp_path):
    short = {"total_test_rollouts": 1, "max_test_steps": 3, "preset": "none"}
    policy = tiny(tmp_path, alg, env=env, **short | settings).policy
    assert rows(tmp_path)[-1]["loss/critic"] > 0
    assert score(policy, make_env(env, {}), 1)[0] <= 0


@pytest.mark.parametrize(
    ("alg", "settings", "message"),
    [
        ("maddpg", {"env": "FetchReach-v4"}, "has no object view"),
        ("maddpg", {"env": "Pendulum-v1"}, "has no goals"),
        ("maddpg_r", {"ai_object_rate": 1.5}, "ai_object_rate"),
        ("maddpg_rae", {"ai_object_rate": 0}, "learns from actuated episodes"),
        ("maddpg_bd", {"env_kwargs": {"max_episode_steps": 1}}, "three states"),
        ("maddpg", {"env_kwargs": {"actuated": True}}, "turns actuation on by itself"),
        ("follow_object", {"actors": "per_robot"}, "needs two robots"),
    ],
)
def test_bad_input(alg, settings, message, tmp_path):
    with pytest.raises(mpirl.UsageError, match=message):
        tiny(tmp_path, alg, **settings)


def test_episodes_too_short_for_three_states_get_one_line(refusal):
    flags = "--env=mpirl/PointPush-v0", '--env_kwargs={"max_episode_steps": 1}'
    assert "episodes need 2 steps or more" in refusal("--alg=maddpg_rae", *flags)


@pytest.mark.parametrize(("components", "signs"), [([0], [-1, 1, -1]), ([1, 0], [-1, 1, 1, -1])])
def test_a_presets_mirror_follows_the_objects_components(components, signs, tmp_path):
    task = {"env": "mpirl/PointPush-v0", "env_kwargs": {"obj_action_type": components}}
    across_x = last_stage(tmp_path, "maddpg", **task).workers[0].experience.reflections[0]
    assert across_x.of_action(np.ones(len(signs))).tolist() == signs
