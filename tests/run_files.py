"""Compares every file of two run folders, and puts each file to the use that it is for."""

import re

import numpy as np
import torch
from runs import checkpoints, episodes, params, rows
from toy_envs import PointGoal

import mpirl

_TIMES = re.compile("time/|second|fps|[eE]lapsed")
# Of one launch, or the sizes of files that hold times.
_MAY_DIFFER = {"log_path", "resume", "command", "ends", "_monitor_bytes"}


def _comparable(value):
    """A form in which `==` compares tensors by their bits, and tells tuples from lists."""
    if isinstance(value, dict):
        kept = (key for key in value if key not in _MAY_DIFFER and not _TIMES.search(str(key)))
        return {key: _comparable(value[key]) for key in kept}
    if isinstance(value, list | tuple):
        return type(value)(map(_comparable, value))
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.double().numpy().tobytes()
    return repr(value) if isinstance(value, float) else value  # so that NaN equals NaN


def _content(path):
    if path.name == "checkpoints":  # their numbers count the launches
        return {file.name: _content(file) for file in checkpoints(path.parent)[-1].iterdir()}
    if path.suffix == ".pt":
        return _comparable(torch.load(path))
    if path.name == "params.json":
        return _comparable(params(path.parent))
    if path.name == "progress.csv":
        return _comparable(rows(path.parent))
    if path.name == "log.txt":  # its tables, without each launch's banner
        cells = re.findall(r"^\| (\S+) +\| (\S+)", path.read_text(), re.MULTILINE)
        return [(key, value) for key, value in cells if not _TIMES.search(key)]
    if path.name.endswith("monitor.csv"):
        return episodes(path.parent)
    return path.read_bytes()


def assert_same_files(a, b):
    names = sorted(path.name for path in a.iterdir())
    assert names == sorted(path.name for path in b.iterdir())
    for name in names:
        _assert_equal(_content(a / name), _content(b / name), name)


def _assert_equal(ours, theirs, where):
    """Descends into dicts and lists, so that a failure names the entry."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for key in ours:
            _assert_equal(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            _assert_equal(*pair, f"{where}[{index}]")
    else:
        assert ours == theirs, f"{where} differs: {ours!r:.200} and {theirs!r:.200}"


def actions_of(policy):
    """What a policy does in a few random observations, which it remembers if it can."""
    seen = np.random.default_rng(0).uniform(0.1, 1, (4, policy.layout.size)).astype(np.float32)
    actions = []
    for step, done in enumerate((False, True, False)):
        actions.append(policy.act(seen[step]))
        policy.remember(seen[step], actions[-1], -0.5, seen[step + 1], done)
    return np.array(actions)


def outputs_of_files(folder):
    """What each policy file of a run does, and what its dynamics model predicts."""
    outputs = {
        file.name: actions_of(mpirl.load_policy(file)).tolist()
        for file in folder.glob("policy_*.pt")
    }
    if (folder / "dynamics_model.pt").exists():
        predicted = mpirl.load_dynamics(folder).predict(PointGoal().reset(seed=0)[0], [0.5, -1])
        outputs["dynamics_model.pt"] = predicted.next_state.tolist()
    return outputs
