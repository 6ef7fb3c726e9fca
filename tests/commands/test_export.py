"""tests/algorithms/test_conformance.py exports every algorithm. These vary the spaces."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
from runs import tiny
from toy_envs import Target

import mpirl
from mpirl import UsageError
from mpirl.commands import export
from mpirl.errors import TrainingError
from mpirl.exporting.graph import PolicyGraph

INPUTS = {
    "nested": lambda obs: {"a.0": obs["a"][0], "a.1": obs["a"][1], "b": obs["b"]},
    "image": lambda obs: {"observation": obs},
    "discrete": lambda obs: {"observation": obs},
}


@pytest.mark.parametrize(
    ("observations", "name"), [("nested", "a.onnx"), ("image", "a.onnx"), ("discrete", "a.pt2")]
)
def test_raw_observations_give_the_environments_actions(observations, name, tmp_path):
    kwargs = {"observations": observations, "low": [[-3, 10]], "high": [[0, 11]]}
    tiny(tmp_path, "sac", env=Target, env_kwargs=kwargs, lr=0.02, total_test_rollouts=0)
    export.main([str(tmp_path), "-o", str(tmp_path / name)])
    seen = [Target(**kwargs).reset(seed=seed)[0] for seed in range(9)]
    expected = np.stack([mpirl.load_policy(tmp_path)(obs) for obs in seen])
    assert np.ptp(expected, axis=0).min() > 1e-3
    named = [INPUTS[observations](obs) for obs in seen]
    for size in (1, 9):
        batch = {key: np.stack([inputs[key] for inputs in named[:size]]) for key in named[0]}
        if name.endswith("onnx"):
            session = onnxruntime.InferenceSession(tmp_path / name)
            assert session.get_outputs()[0].shape == ["batch", 1, 2]
            (actions,) = session.run(["action"], batch)
        else:
            module = torch.export.load(tmp_path / name).module()
            actions = module(*map(torch.from_numpy, batch.values()))
        np.testing.assert_allclose(actions, expected[:size], rtol=0, atol=1e-5)
    assert mpirl.__path__[0].encode() not in (tmp_path / name).read_bytes()


def test_an_export_that_acts_otherwise_is_not_written(trained, tmp_path, monkeypatch):
    forward = PolicyGraph.forward
    monkeypatch.setattr(PolicyGraph, "forward", lambda self, *x: forward(self, *x) + 1e-3)
    (tmp_path / "a.pt2").write_text("earlier")
    with pytest.raises(TrainingError, match="differ from the policy's by 0.00(1|05)"):
        export.main([str(trained.path), "-o", str(tmp_path / "a.pt2")])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_bad_input(trained, monkeypatch):
    with pytest.raises(UsageError, match="use .onnx, or .pt2"):
        export.main([str(trained.path), "-o", str(trained.path / "policy_best.pt")])
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UsageError, match=r"needs the extra mpirl\[onnx\]"):
        export.main([str(trained.path)])
