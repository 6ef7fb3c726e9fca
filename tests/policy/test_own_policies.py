"""The files of policies whose networks are the user's own."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
from own_networks import Forgetful, Residual, learner_with
from runs import last_stage, params, tiny
from torch import nn

import mpirl
from mpirl import UsageError, extend
from mpirl.commands import collect, convert, export, inspect, play
from mpirl.commands import eval as evaluate
from mpirl.policy.structure import build_structure, describe_structure

BRIEF = {"total_test_rollouts": 1, "total_timesteps": 96}
UNTRAINED = {"total_test_rollouts": 0, "total_timesteps": 0}
NEEDS_CONSENT = "needs my_nets:(net|Net), .* pass --allow_import, or allow_import=True"
MY_NETS = """
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x.sin())

def net(inputs, outputs):
    return nn.Sequential(nn.LayerNorm(inputs), nn.Dropout(0.1), Net(inputs, outputs))
"""


def assert_acts_alike(first, second):
    obs = np.random.default_rng(0).standard_normal((50, first.layout.size), np.float32)
    assert np.ptp(first.act(obs)) > 1e-3
    np.testing.assert_array_equal(first.act(obs), second.act(obs))


@pytest.fixture
def my_nets(tmp_path, monkeypatch):
    """The file of a user's module in the working directory."""
    (tmp_path / "my_nets.py").write_text(MY_NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "my_nets.py"
    sys.modules.pop("my_nets", None)


@pytest.fixture
def run(my_nets, tmp_path):
    """A run with a factory from that module, which is not imported any more."""
    result = tiny(tmp_path / "run", "td3", network="my_nets:net", **BRIEF)
    del sys.modules["my_nets"]
    return result


def test_nothing_is_imported_without_consent(run, capsys):
    with pytest.raises(UsageError, match=NEEDS_CONSENT):
        mpirl.load_policy(run.path)
    recording = ["a.npz", "--episodes=1", "--policy"]
    for command, flags in ((evaluate, []), (play, []), (export, []), (collect, recording)):
        with pytest.raises(UsageError, match=NEEDS_CONSENT):
            command.main([*flags, "run"])
    convert.main(["run", "b.npz"])
    inspect.main(["run/policy_best.pt"])
    assert "--allow_import, for my_nets:net" in capsys.readouterr().out
    assert "my_nets" not in sys.modules

    assert evaluate.main(["run", "--episodes=1", "--allow_import"]) == 0
    assert collect.main([*recording, "run", "--allow_import"]) == 0
    loaded = mpirl.load_policy(run.path / "policy_latest.pt", allow_import=True)
    assert_acts_alike(loaded, run.policy)


def test_a_file_whose_network_has_been_edited_since_is_refused(run, my_nets):
    my_nets.write_text(MY_NETS.replace("x.sin()", "x.cos() + 1"))
    with pytest.raises(UsageError, match="no longer acts as it did when it was saved"):
        mpirl.load_policy(run.path, allow_import=True)


def test_a_run_that_names_the_same_network_needs_no_consent(run, tmp_path):
    file = run.path / "policy_latest.pt"
    with pytest.raises(UsageError, match="does not fit this run: its actor is .* my_nets:net"):
        tiny(tmp_path / "stock", "td3", load_path=file, **UNTRAINED)
    assert "my_nets" not in sys.modules
    stage = last_stage(tmp_path / "a", "td3", network="my_nets:net", load_path=file, **UNTRAINED)
    assert_acts_alike(stage.policy, run.policy)
    torch.testing.assert_close(
        stage.learner.target_actor.state_dict(), run.policy.actor.state_dict()
    )
    fork = mpirl.train(init_from=run.path, log_path=tmp_path / "fork", **UNTRAINED)
    assert_acts_alike(fork.policy, run.policy)


def test_only_a_file_with_the_built_in_mlp_has_format_1_and_layer_norm_needs_no_consent(tmp_path):
    for network, version in (("mlp", 1), ("layer_norm", 2)):
        run = tiny(tmp_path / network, "td3", network=network, **UNTRAINED)
        assert torch.load(run.path / "policy_best.pt", weights_only=True)["version"] == version
        assert_acts_alike(mpirl.load_policy(run.path), run.policy)
    settings = {"env": "toy_envs:PointGoal-v0", "save_plot": False, **UNTRAINED}
    mpirl.train("td3", load_path=run.path, log_path=tmp_path / "loaded", **settings)
    assert params(tmp_path / "loaded")["network"] == "layer_norm"


class Normalizing(extend.Actor):
    def __init__(self, sizes, rng):
        super().__init__(sizes, rng)
        self.norm, self.factor = nn.LayerNorm(sizes[0]), 3

    def forward(self, obs):
        return super().forward(self.norm(obs) * self.factor)


def with_other_network(kit):
    actor = kit.actor()
    actor.mlp = nn.Linear(kit.obs_size, kit.action_size)
    actor.mlp.forward = lambda x: nn.Linear.forward(actor.mlp, x.sin())[None]
    return actor


OWN_ACTORS = {
    "subclass": lambda kit: kit.actor_of(Normalizing),
    "plain": lambda kit: nn.Sequential(Forgetful(kit.obs_size, kit.action_size), nn.Tanh()),
    "factory": lambda kit: kit.actor(network=lambda inputs, outputs: Residual(inputs, outputs, 5)),
}


@pytest.mark.parametrize("name", OWN_ACTORS)
def test_an_actor_that_a_learner_builds_comes_back_from_its_file(name, tmp_path):
    algorithm = learner_with(OWN_ACTORS[name])
    tiny(tmp_path, algorithm, callback=lambda row: row["epoch"] == 1, **BRIEF)
    run = tiny(tmp_path, algorithm, resume=True, **BRIEF)
    file = tmp_path / "policy_latest.pt"
    assert_acts_alike(mpirl.load_policy(file), run.policy)
    mpirl.load_policy(tmp_path / "policy_best.pt")
    stage = last_stage(tmp_path / "loaded", algorithm, load_path=file, **UNTRAINED)
    torch.testing.assert_close(
        stage.learner.target_actor.state_dict(), run.policy.actor.state_dict()
    )


def test_an_actor_that_a_file_cannot_hold_is_refused_with_the_cure(tmp_path):
    with pytest.raises(UsageError, match=r"A file cannot hold Linear.forward\. Let forward use"):
        tiny(tmp_path, learner_with(with_other_network))


def test_a_class_or_function_that_is_not_there_yet_needs_consent(my_nets):
    module = nn.Linear(2, 1)
    module.helper = np.sum
    with pytest.raises(UsageError, match="needs numpy:sum"):
        build_structure(describe_structure(module), allow_import=False)
    my_nets.write_text(MY_NETS.replace("Net", "Unseen"))
    structure = describe_structure(nn.Linear(2, 1))
    structure[""]["class"] = "my_nets:Unseen"
    with pytest.raises(UsageError, match="needs my_nets:Unseen"):
        build_structure(structure, allow_import=False)
    assert "my_nets" not in sys.modules
    assert type(build_structure(structure, allow_import=True)).__name__ == "Unseen"


def test_plain_attributes_and_references_survive_as_data():
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU())
    module.append(module[0])
    module.register_buffer("mask", torch.tensor([True, False]), persistent=False)
    module.plain = {"sizes": (1, [2.5, None]), 3: slice(1, 4), "as": torch.float16}
    module.functions = [torch.tanh, nn.functional.gelu, nn.functional.relu]
    module.array, module.parts = np.arange(3), [module[1], module[0].weight]
    built = build_structure(describe_structure(module), allow_import=False)
    built.load_state_dict(module.state_dict())
    assert (built.plain, built.functions) == (module.plain, module.functions)
    assert (built.mask.tolist(), built.array.tolist()) == ([True, False], [0, 1, 2])
    assert built.parts[0] is built[1]
    assert built.parts[1] is built[0].weight
    assert torch.equal(built(torch.eye(2)), module(torch.eye(2)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.onnx", "a.pt2"])
def test_an_export_acts_alike_and_imports_nothing(name, run):
    export.main(["run/policy_latest.pt", "-o", name, "--allow_import"])
    del sys.modules["my_nets"]
    leaves = run.policy.layout.leaves
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((9, *leaf.shape)).astype(leaf.dtype) for leaf in leaves]
    if name == "a.onnx":
        session = onnxruntime.InferenceSession(name)
        names = [port.name for port in session.get_inputs()]
        (actions,) = session.run(None, dict(zip(names, arrays, strict=True)))
    else:
        actions = torch.export.load(name).module()(*map(torch.from_numpy, arrays))
    assert "my_nets" not in sys.modules
    np.testing.assert_allclose(actions, run.policy(run.policy.layout.nest(arrays)), atol=1e-5)
