"""Ordinary Python in the `update` of a copied SAC gives the same result as without capture."""

import re
import sys
import textwrap
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import rows, tiny, weights

import mpirl
from mpirl.commands.copy import source_of_copy
from mpirl.mpi.world import get_world

# Each goes before the actor's step. N stands for the number of an update.
REPLAYABLE = {
    "a delay": "if batch.every(N):\n    actor_loss = actor_loss * 2",
    "torch's draws": "actor_loss = actor_loss + (action * torch.randn_like(action)).mean()",
    "an average": "self.average.lerp_(log_prob.detach().mean(), 0.1)\nself.log('a', self.average)",
    "a tensor schedule": "actor_loss = actor_loss + self.weight * action.square().mean()",
    "a rare change": "actor_loss = actor_loss + self.phase * action.mean()",
    "sorting": "actor_loss = actor_loss + action.sort(dim=0).values[:3].mean()",
}
EAGER = {
    "a schedule": "actor_loss = actor_loss * min(batch.number / N, 1)",
    "a late schedule": "actor_loss = actor_loss + (batch.progress > 0.8) * action.mean()",
    "a rate": "self.actor_optimizer.lr *= 0.9",
    "a group's rate": "self.actor_optimizer.param_groups[0]['lr'] *= 0.9",
    "a counter": "self.count += 1\nif self.count == N:\n    actor_loss = -actor_loss",
    "a module's counter": "COUNTS[0] += 1\nif COUNTS[0] == N:\n    actor_loss = -actor_loss",
    "a rare branch": "if batch.number == N:\n    actor_loss = -actor_loss",
    "a value in a delay": "if batch.every(N):\n    actor_loss = actor_loss * log_prob[0].item()",
    "item": "actor_loss = actor_loss / (1 + critic_loss.item())",
    "numpy": "if batch.action.numpy()[0, 0] > 0.8:\n    actor_loss = -actor_loss",
    "numpy's draws": "if np.random.rand() < 0.1:\n    actor_loss = -actor_loss",
    "own draws": "if self.rng.random() < 0.1:\n    actor_loss = -actor_loss",
    "a drawn branch": "if torch.rand(()) < 0.1:\n    actor_loss = -actor_loss",
    "rebinding": "self.average = 0.9 * self.average + log_prob.detach().mean()",
    "new weights": "if batch.every(N):\n    self.target_critics = extend.target_of(self.critics)",
}
SETUP = """\
        self.count, self.phase, self.rng = 0, 0, np.random.default_rng(0)
        self.average, self.weight = torch.zeros(()), torch.zeros(())
"""
SCHEDULES = """\
    def before_update(self, batch):
        self.weight.fill_(batch.number / 10)
        self.phase = batch.number // 19

"""
NUMBERS = count()


def with_number(snippet, number=11):
    return re.sub(r"\bN\b", str(number), snippet)


def edited_copy(folder, snippets, setup=""):
    """Write the copy, and return its `--alg`. Each is a new module, with its own globals."""
    source = source_of_copy("sac")
    inserted = "".join(textwrap.indent(snippet, " " * 8) + "\n" for snippet in snippets)
    for anchor, text in {
        "LEARNED_ALPHA = ": "import numpy as np\nCOUNTS = [0]\n",
        "        self.make_networks(kit)": SETUP + setup,
        "    @extend.captured  # recorded": SCHEDULES,
        "        with_demonstrations = ": inserted,
    }.items():
        assert source.count(anchor) == 1
        source = source.replace(anchor, text + anchor)
    module = f"edited_sac_{next(NUMBERS)}"
    (folder / f"{module}.py").write_text(source)
    return f"{module}:SAC"


def run(folder, snippets, setup="", **options):
    folder.mkdir(exist_ok=True)
    sys.path.insert(0, str(folder))
    try:
        brief = {"total_test_rollouts": 0, "total_epoch_steps": 144}
        return tiny(folder / "run", edited_copy(folder, snippets, setup), **brief, **options).path
    finally:
        sys.path.remove(str(folder))


def fallback_of(folder):
    lines = (folder / "log.txt").read_text().splitlines()
    return [line for line in lines if "without graph capture" in line]


def assert_same_without_capture(root, snippets):
    captured, eager = run(root / "on", snippets), run(root / "off", snippets, capture=False)
    np.testing.assert_array_equal(weights(captured), weights(eager))
    assert rows(captured) == rows(eager) and rows(eager)[-1]["total/updates"] == 24
    return fallback_of(captured)


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    names=st.lists(st.sampled_from([*REPLAYABLE, *EAGER]), min_size=1, max_size=3, unique=True),
    number=st.integers(2, 23),
)
def test_inserted_python_never_changes_the_result(names, number, tmp_path_factory):
    snippets = [with_number((REPLAYABLE | EAGER)[name], number) for name in names]
    fallback = assert_same_without_capture(tmp_path_factory.mktemp("copy"), snippets)
    assert len(fallback) == any(name in EAGER for name in names)


def test_all_that_can_be_replayed_is(tmp_path):
    assert not assert_same_without_capture(tmp_path, [*map(with_number, REPLAYABLE.values())])


@pytest.mark.slow
@pytest.mark.parametrize("name", EAGER)
def test_the_fallback_names_the_inserted_line(name, tmp_path):
    (said,) = assert_same_without_capture(tmp_path, [with_number(EAGER[name])])
    file, line = said.split("slower: ")[1].split()[0].rsplit(":", 1)
    assert Path(file).read_text().splitlines()[int(line) - 1].strip() in with_number(EAGER[name])


def test_all_ranks_fall_back_when_one_must(tmp_path):
    def train():
        rank = get_world().rank
        snippet = f"if {rank}:\n    log_prob[0].item()"
        sys.path.insert(0, str(own := tmp_path / str(rank)))
        own.mkdir()
        return tiny(tmp_path / "run", edited_copy(own, [snippet])).finished

    assert mpirl.launch(train, 2, timeout=100) == [True, True]
    (said,) = fallback_of(tmp_path / "run")
    assert "reads a tensor's value" in said and str(tmp_path / "1") in said


TORCH_SETUP = """\
        self.offset = torch.zeros(1, requires_grad=True)
        self.own_optimizer = torch.optim.Adam([self.offset])
"""
TORCH_ADAM = """\
self.own_optimizer.zero_grad()
(self.offset - batch.action).square().mean().backward()
self.own_optimizer.step()"""


@pytest.mark.slow
def test_torchs_optimizer_is_named_with_the_cure(tmp_path):
    (said,) = fallback_of(run(tmp_path / "alone", [TORCH_ADAM], TORCH_SETUP))
    assert re.search(r"edited_sac_\d+.py:\d+ uses one of torch's optimizers.*kit.optimizer", said)
    alg = edited_copy(tmp_path, [TORCH_ADAM], TORCH_SETUP)

    def train():
        sys.path.insert(0, str(tmp_path))
        tiny(tmp_path / "two", alg)

    with pytest.raises(mpirl.UsageError, match="self.own_optimizer is one of torch's optimizers"):
        mpirl.launch(train, 2, timeout=100)
