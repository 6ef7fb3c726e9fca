from dataclasses import replace

import numpy as np
import pytest
import torch
from nets_by_hand import dense
from runs import assert_trained_a_policy_for, batch_of, last_stage, rows, tiny
from toy_envs import PointGoal

import mpirl
from mpirl.storage.state import to_stored

FAMILY = "maddpg", "maddpg_r", "maddpg_rae", "maddpg_bd"
# The team's inputs are s and z, and its action is a_r and a_o.
S, Z, ROBOT, OBJECT = [*range(6)], [*range(6, 12)], [0, 1], [2, 3]


def stage_and_batch(folder, alg, **settings):
    """Every other row is actuated."""
    stage = last_stage(folder, alg, preset="none", **settings)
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


def action_of(actor, obs):
    return dense(actor.mlp, obs)[0].tanh()


def object_by_hand(stage, alg, states):
    """Return the object's inputs to the robot's critic, its passive actions and its chosen ones.

    Each is a pair, for a step and the next. `states` are the raw observations around those steps.
    """
    nothing = [torch.zeros(len(states[0]), 0)] * 2
    if alg == "maddpg_bd":
        (model,) = stage.shapers[0].by_view
        z = [model.normalizer(state) for state in states]
        passive = [dense(model.inverse, z[t], z[t + 1])[0] for t in (0, 1)]
        return nothing, passive, [action_of(model.actor, z[t]) for t in (0, 1)]
    agent = stage.learner.object_agent
    # The view has the keys in alphabetical order: achieved goal, desired goal, observation.
    z = [agent.normalizer(state[:, [2, 3, 4, 5, 0, 1]]) for state in states[:2]]
    passive = [torch.zeros(len(states[0]), 2)] * 2
    if alg == "maddpg_rae":
        at = [state[:, 2:4] for state in states]
        passive = [dense(agent.inverse, at[t], (at[t + 1] - at[t]) / 0.05)[0] for t in (0, 1)]
    chosen = action_of(agent.actor, z[0]), action_of(agent.target_actor, z[1])
    return z if alg == "maddpg" else nothing, passive, chosen


@pytest.mark.parametrize("alg", FAMILY)
def test_the_objects_action_and_the_robots_losses_follow_the_table(alg, tmp_path):
    stage, batch = stage_and_batch(tmp_path, alg, action_l2=4, lr=0.02)
    learner, actuated = stage.learner, batch.extras["actuated"]
    agent, group = learner.object_agent, learner.critic_groups[0]
    drawn = stage.workers[0].experience.minibatches(1, 24, stage.rngs[0])
    drawn = {name: torch.from_numpy(column) for name, column in drawn.items()}
    with torch.no_grad():
        extras = {name: column[0] for name, column in agent.prepare(drawn).items()}
    batch = replace(batch, extras=extras | {"actuated": actuated})
    states = [drawn[name][0] for name in ("obs", "next_obs", "third_obs") if name in drawn]
    seen, passive, chosen = object_by_hand(stage, alg, states)

    def team_action(robot, if_passive, if_actuated):
        return torch.cat([robot, (1 - actuated) * if_passive + actuated * if_actuated], dim=1)

    robot = action_of(learner.actor, batch.obs)
    next_robot = action_of(learner.target_actor, batch.next_obs)
    stored = team_action(batch.action[:, :2], passive[0], batch.action[:, 2:])
    proposed = team_action(robot, passive[0], chosen[0])
    following = team_action(next_robot, passive[1], chosen[1])
    joint = agent.joined(batch)
    torch.testing.assert_close(joint.action, stored)
    torch.testing.assert_close(agent.complete(joint, robot), proposed)
    torch.testing.assert_close(agent.complete_next(joint, next_robot), following)

    next_value = dense(group.target_critic.mlp, batch.next_obs, seen[1], following).ravel()
    target = (batch.reward + 0.98 * next_value).clamp(-100 if alg == "maddpg_bd" else -50, 0)
    errors = dense(group.critic.mlp, batch.obs, seen[0], stored).ravel() - target
    agent.fit = lambda batch: {}
    losses = learner.update(batch)
    assert losses["loss/critic"].item() == pytest.approx(errors.square().mean().item(), rel=1e-5)
    # The actor follows the critic as it is after its step, and is charged for its own action alone.
    value = dense(group.critic.mlp, batch.obs, seen[0], proposed).mean()
    actor_loss = 4 * robot.square().mean() - value
    assert losses["loss/actor"].item() == pytest.approx(actor_loss.item(), abs=1e-5)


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
        pytest.param(
            "maddpg_rae",
            "mpirl/FetchLongBar-v0",
            {"ai_object_rate": 0.5},
            marks=pytest.mark.exhaustive,
        ),
        ("maddpg_bd", "mpirl/FetchStack2-v0", {}),
        pytest.param("maddpg_r", "FetchPush-v4", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_robots_run_end_to_end(alg, env, settings, tmp_path):
    short = {"total_test_rollouts": 1, "max_test_steps": 3, "preset": "none"}
    tiny(tmp_path, alg, env=env, policy_save_interval=100, **short | settings)
    assert rows(tmp_path)[-1]["loss/critic"] > 0
    assert rows(tmp_path)[-1]["test/length"] == 3
    assert_trained_a_policy_for(env, tmp_path)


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


@pytest.mark.exhaustive
def test_episodes_too_short_for_three_states_get_one_line(refusal):
    flags = "--env=mpirl/PointPush-v0", '--env_kwargs={"max_episode_steps": 1}'
    assert "episodes need 2 steps or more" in refusal("--alg=maddpg_rae", *flags)


@pytest.mark.parametrize(("components", "signs"), [([0], [-1, 1, -1]), ([1, 0], [-1, 1, 1, -1])])
def test_a_presets_mirror_follows_the_objects_components(components, signs, tmp_path):
    task = {"env": "mpirl/PointPush-v0", "env_kwargs": {"obj_action_type": components}}
    across_x = last_stage(tmp_path, "maddpg", **task).workers[0].experience.reflections[0]
    assert across_x.of_action(np.ones(len(signs))).tolist() == signs
