"""In a real run, each target network and each delayed actor moves at the right updates."""

from operator import attrgetter

import pytest
import torch
from runs import tiny

from mpirl.engine.learner import LearnerStage

UPDATES = range(1, 25)  # of a tiny run, in cycles of 3 and epochs of 12
EVERY_SECOND = [2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24]
EVERY_FIFTH = [5, 10, 15, 20]
TAU = 0.25

# Each learned network of a learner, and its target if it has one.
NETWORKS = {
    "ddpg": {"actor": "target_actor", "critic": "target_critic"},
    "td3": {"actor": "target_actor", "critics": "target_critics"},
    "dqn": {"actor": "target"},
    "sac": {"actor": None, "critics": "target_critics"},
    "sac_v": {"actor": None, "critics": None, "state_value": "target_value"},
    "maddpg": {"actor": "target_actor", "object_agent.actor": "object_agent.target_actor"},
}


def weights_of(learner, alg):
    """Return a copy of the weights of each learned network, beside those of its target."""
    pairs = {
        name: (attrgetter(name)(learner), target and attrgetter(target)(learner))
        for name, target in NETWORKS[alg].items()
    }
    if alg == "maddpg":
        robots, objects = learner.critic_groups
        pairs["robot's critic"] = robots.critic, robots.target_critic
        pairs["object's critic"] = objects.critic, objects.target_critic

    def flat(network):
        return network and torch.cat([part.detach().ravel() for part in network.parameters()])

    return {name: (flat(online), flat(target)) for name, (online, target) in pairs.items()}


@pytest.mark.parametrize("kernels", ["auto", "torch"], ids=["captured", "uncaptured"])
@pytest.mark.parametrize(
    ("alg", "settings", "target_moves"),
    [
        ("td3", {}, EVERY_SECOND),
        ("td3", {"policy_delay": 5}, EVERY_FIFTH),
        ("ddpg", {}, UPDATES),
        ("ddpg", {"target_interval": 5}, EVERY_FIFTH),
        ("dqn", {"target_interval": 5, "tau": 1.0}, EVERY_FIFTH),
        ("dqn", {"target_interval": 2}, EVERY_SECOND),
        ("sac", {}, UPDATES),
        ("sac_v", {}, UPDATES),
        ("maddpg", {"target_interval": 5}, EVERY_FIFTH),
    ],
)
def test_when_and_how_far_the_networks_move(
    alg, settings, target_moves, kernels, tmp_path, monkeypatch, kernel_calls
):
    history, update = [], LearnerStage.update

    def watched(stage, batch):
        if not history:
            history.append(weights_of(stage.learner, alg))
        metrics = update(stage, batch)
        history.append(weights_of(stage.learner, alg))
        return metrics

    monkeypatch.setattr(LearnerStage, "update", watched)
    settings = {"tau": TAU, "lr": 0.01, "total_test_rollouts": 0} | settings
    tiny(tmp_path, alg, kernels=kernels, **settings)
    assert len(history) == 1 + len(UPDATES)
    assert bool(kernel_calls["replays"]) == (kernels == "auto")

    tau = settings["tau"]
    for name in history[0]:
        online, target = zip(*(weights[name] for weights in history), strict=True)
        is_delayed = alg == "td3" and name == "actor"
        moves = [n for n in UPDATES if not online[n].equal(online[n - 1])]
        assert moves == list(target_moves if is_delayed else UPDATES), name
        if target[0] is None:
            continue
        assert target[0].equal(online[0]), name
        moves = [n for n in UPDATES if not target[n].equal(target[n - 1])]
        assert moves == list(target_moves), name
        for n in moves:  # towards the weights that this same update has produced
            expected = (1 - tau) * target[n - 1] + tau * online[n]
            torch.testing.assert_close(target[n], expected, rtol=0, atol=1e-6)
