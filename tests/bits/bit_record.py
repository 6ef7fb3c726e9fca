"""Trains cases with one source tree, and writes a JSON record of what each run left.

usage: python bit_record.py TREE OUT NAME...

It uses mpirl's public surface alone, so that it works with commits of any layout.
"""

import csv
import hashlib
import json
import re
import runpy
import sys
import traceback
from collections import Counter
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import gymnasium
import torch
from bit_cases import CASES, RandomEpisodes, RunOf, algorithm_of

import mpirl

TIME_COLUMN = re.compile("time/|second|fps|[eE]lapsed|^t$")


def count_kernel_calls(tree):
    """Wrap the functions of the tree's C extension, and return the counter of their calls.

    Only the replay of a captured graph runs a backward kernel outside of autograd.
    """
    calls = Counter()

    def counted(name, function):
        def call(*arguments):
            calls["kernels"] += "forward" in name
            if "backward" in name and torch._C._current_graph_task_id() == -1:
                calls["replays"] += 1
            return function(*arguments)

        return call

    for library in tree.glob("mpirl/**/*.so"):
        package = library.parent.relative_to(tree).parts
        module = import_module(".".join([*package, library.name.partition(".")[0]]))
        for name, value in list(vars(module).items()):
            if callable(value):
                setattr(module, name, counted(name, value))
    return calls


class Runs:
    """Trains each case once, in the working directory, after the runs and data that it needs."""

    def __init__(self, tree):
        self.calls = count_kernel_calls(tree)
        self.calls_by_case = {}

    def folder(self, name):
        """Return the folder of a case's finished run."""
        folder = Path(name).absolute()
        if name in self.calls_by_case:
            return folder
        case = CASES[name]
        settings = {key: self._resolve(value, case) for key, value in case.settings.items()}
        self.calls.clear()
        run = mpirl.train(
            algorithm_of(name),
            log_path=folder,
            callback=lambda row: row["epoch"] == case.stop_at_epoch,
            **settings,
        )
        if case.stop_at_epoch is not None:
            assert not run.finished, "the callback did not stop the run"
            run = mpirl.train(log_path=folder, resume=True)
        assert run.finished, "the run did not finish"
        self.calls_by_case[name] = dict(self.calls)
        return folder

    def _resolve(self, value, case):
        if isinstance(value, RunOf):
            return self.folder(value.case) / value.file
        if isinstance(value, RandomEpisodes):
            return collect(case.settings["env"])
        return value


def collect(env):
    """Return a dataset of random episodes, which `mpirl collect` records on the first call."""
    path = Path(f"{env.rpartition(':')[2]}.npz").absolute()
    if not path.exists():
        command = ["mpirl", "collect", str(path), "--random", f"--env={env}", "--episodes=10"]
        try:
            with patch.object(sys, "argv", command):
                runpy.run_module("mpirl", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"mpirl collect ended with status {end.code}") from end
    return path


def read_table(path):
    """Return the rows of a log or monitor file as text, without times and empty cells."""
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return [
        {key: cell for key, cell in row.items() if cell and not TIME_COLUMN.search(key)}
        for row in csv.DictReader(lines)
    ]


def find_tensors(value, name):
    """Yield the digest and the name of each tensor, not empty, in nested dicts and lists."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from find_tensors(part, f"{name}/{key}")
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from find_tensors(part, f"{name}/{index}")
    elif isinstance(value, torch.Tensor) and value.numel():
        data = value.detach().flatten().contiguous().view(torch.uint8).numpy()
        yield f"{value.dtype} {hashlib.sha256(data).hexdigest()}", f"{name} {list(value.shape)}"


def read_tensors(paths):
    """Return the names of the tensors in some files, by the digest of their values."""
    contents = {path.name: torch.load(path, weights_only=True) for path in sorted(paths)}
    return dict(pair for name, value in contents.items() for pair in find_tensors(value, name))


def play(folder):
    """Return the first steps that the run's saved policy takes, as rows of text."""
    file = folder / "policy_latest.pt"
    if not file.exists():
        return []
    policy = mpirl.load_policy(file)
    case = CASES[folder.name]
    while "env" not in case.settings:
        case = CASES[case.settings["init_from"].case]
    rows = []
    with gymnasium.make(case.settings["env"]) as env:
        obs, _ = env.reset(seed=0)
        for _ in range(5):
            action = policy(obs)
            next_obs, reward, *_ = env.step(action)
            policy.observe(obs, action, reward, next_obs, False)
            obs = next_obs
            rows.append({"action": repr(torch.as_tensor(action).tolist())})
    return rows


def record(name, runs):
    """Train a case, and return its tables, its tensors and its counts of kernel calls."""
    folder = runs.folder(name)
    logs = [folder / "progress.csv", *sorted(folder.glob("*.monitor.csv"))]
    tables = {path.name: read_table(path) for path in logs}
    tables["the saved policy's steps"] = play(folder)
    tensors = {path.name: read_tensors([path]) for path in sorted(folder.glob("*.pt"))}
    checkpoint = max(folder.glob("checkpoints/[0-9]*"))
    tensors["the last checkpoint"] = read_tensors(checkpoint.glob("*.pt"))
    assert tables["progress.csv"] and tensors["the last checkpoint"], "nothing to compare"
    return {"tables": tables, "tensors": tensors, "calls": runs.calls_by_case[name]}


def require_imported_from(tree):
    """Fail if an installed mpirl has stood in for any module of the tree."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.partition(".")[0] == "mpirl" else None
        assert file is None or Path(file).is_relative_to(tree), f"{name} came from {file}"


def main(tree, out, names):
    runs = Runs(tree)
    for name in names:
        try:
            result = record(name, runs)
            require_imported_from(tree)
        except Exception:
            result = {"error": traceback.format_exc(limit=-4)}
        (out / f"{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
