import numpy as np
import pytest
import torch
from runs import tiny
from toy_envs import PointGoal

import mpirl
from mpirl import UsageError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("run"))


def test_a_batch_gives_the_actions_of_its_rows(run):
    observations = [PointGoal().reset(seed=seed)[0] for seed in range(3)]
    batch = {key: np.stack([obs[key] for obs in observations]) for key in observations[0]}
    policy = mpirl.load_policy(run.path)
    np.testing.assert_allclose(policy(batch), list(map(policy, observations)), atol=1e-6)


def test_an_observation_of_another_shape_is_named(run):
    obs = PointGoal().reset(seed=0)[0] | {"desired_goal": np.zeros(3)}
    with pytest.raises(
        UsageError, match=r"observation\['desired_goal'\].*\(3,\) in place of \(2,\)"
    ):
        run.policy(obs)


def test_loading_starts_no_mpi(run, mpirun):
    code = (
        f"import mpirl, sys; mpirl.load_policy({str(run.path)!r}); print('mpi4py' in sys.modules)"
    )
    assert mpirun(None, "-c", code).stdout == "False\n"


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_bad_files_are_refused_by_cause(run, tmp_path):
    good, path = run.path / "policy_best.pt", tmp_path / "policy.pt"
    content, data = torch.load(good), good.read_bytes()
    inside_weights = data.index(content["weights"]["actor.mlp.flat"].numpy().tobytes())
    flipped = bytearray(data)
    flipped[inside_weights] ^= 1
    with pytest.raises(UsageError, match="does not exist"):
        mpirl.load_policy(path)
    for damaged in (b"", data[:-30], flipped):
        path.write_bytes(damaged)
        with pytest.raises(UsageError, match="truncated, damaged"):
            mpirl.load_policy(path)
    for other, message in [
        ({"weights": 1}, "is no mpirl policy file"),
        (content | {"version": 5}, "format version 5"),
        (content | {"network": {"kind": "tanh", "sizes": [6, 9, 2]}}, "do not fit together"),
        (content | {"weights": RunsCode(tmp_path / "ran")}, "no mpirl policy file"),
    ]:
        torch.save(other, path)
        with pytest.raises(UsageError, match=message):
            mpirl.load_policy(path)
    assert not (tmp_path / "ran").exists()
