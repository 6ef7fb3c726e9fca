"""A PettingZoo team as one environment, and the policy that all its agents share."""

import numpy as np
import pytest
from pettingzoo.utils import parallel_to_aec
from runs import params, tiny
from space_envs import Mimics

import mpirl
from mpirl import UsageError
from mpirl.commands import eval as eval_command
from mpirl.commands import export
from mpirl.envs.making import make_env


def test_a_team_gets_the_mean_reward_and_goes_on_without_an_agent_that_left():
    env = make_env(Mimics, {"early": True})
    seen, _ = env.reset(seed=0)
    for step in range(5):
        cost = abs(seen["al"] - 1) + abs(seen["max"]) + abs(seen["zoe"] + 1) * (step < 2)
        seen, reward, terminated, truncated, _ = env.step(np.float32([[1], [0], [-1]]))
        assert (reward, terminated, truncated) == (pytest.approx(-cost[0] / 3), False, step == 4)
    assert seen["zoe"] == 0


@pytest.mark.parametrize(
    ("alg", "options"),
    [("ppo", {"discrete": True, "masks": True, "early": True}), ("maddpg", {"odd": "sight"})],
)
def test_a_saved_policy_acts_by_agent(alg, options, tmp_path):
    tiny(tmp_path, alg, env="space_envs:Mimics", env_kwargs=options)
    assert params(tmp_path)["preset"] == "team"
    policy, env = mpirl.load_policy(tmp_path), Mimics(**options | {"early": True})
    seen, _ = env.reset(seed=0)
    while env.agents:
        masks = {agent: env.allowed[agent] for agent in env.agents} if env.masks else None
        actions = policy({agent: seen[agent] for agent in env.agents}, action_mask=masks)
        assert sorted(actions) == sorted(env.agents)
        seen, *_ = env.step(actions)
    assert "zoe" not in actions
    assert eval_command.main([str(tmp_path), "--episodes=2"]) == 0
    assert export.main([str(tmp_path), f"--output={tmp_path}/policy.pt2"]) == 0


def test_ppo_has_one_network_for_all_agents_and_each_sees_only_its_own(tmp_path):
    policy = tiny(tmp_path, "ppo", env=Mimics, lr=0.01).policy
    assert policy.actor.mlp.network.sizes == (1 + 3, 8, 8, 1)
    assert len(policy.normalizer.shift.unique()) == 1
    seen = {agent: np.zeros(1) for agent in Mimics.possible_agents}
    before, after = policy(seen), policy(seen | {"max": np.ones(1)})
    assert [agent for agent in before if before[agent] != after[agent]] == ["max"]


@pytest.mark.parametrize(
    ("alg", "env", "message"),
    [
        ("ppo", lambda: parallel_to_aec(Mimics()), "use the task's parallel_env"),
        ("ppo", lambda: Mimics(odd="actions"), "need the same action space"),
        ("ppo", lambda: Mimics(odd="sight"), "observations of the same size"),
        ("maddpg", lambda: Mimics(discrete=True), "needs continuous actions"),
        ("sac", Mimics, "use ppo, a2c, trpo or maddpg"),
    ],
)
def test_a_team_that_does_not_fit_is_refused(alg, env, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny(tmp_path, alg, env=env)
