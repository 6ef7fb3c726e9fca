"""Whatever a learner keeps in its attributes is restored on resume, or refused by name."""

import collections
import copy
import enum
import io
import itertools
import logging
import random
import threading
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from runs import assert_same_run, checkpoints, saved, tiny
from torch import nn

import mpirl
from mpirl import UsageError, extend
from mpirl.engine.learner_changes import LearnerChanges
from mpirl.optim import MpiOptimizer
from mpirl.training.checkpoints import CHECKPOINT_FILE


class Bare(extend.Learner):
    update = None

    def __init__(self, **attributes):
        vars(self).update(attributes)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Tracked:
    """A learner that is saved and restored as a stage does it."""

    def __init__(self, learner):
        self.learner, self.changes = learner, LearnerChanges(learner, torch.device("cpu"))

    def resumed(self, learner):
        records, shared = through_a_file([self.changes.records(), self.learner.state_dict()])
        fresh = Tracked(learner)
        fresh.changes.apply(records)
        learner.load_state_dict(shared)
        return fresh


Pair = collections.namedtuple("Pair", "first second")
Phase = enum.Enum("Phase", "EARLY LATE")


@dataclass
class Box:
    content: object = None


@dataclass(frozen=True, slots=True)
class SealedBox:
    content: object


class Layer(nn.Module):
    def __init__(self, content):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)
        self.content = content


def described(value, seen):
    """Types, values and which objects are one and the same, in a form that `==` compares."""
    if isinstance(value, tuple):
        return type(value), [described(part, seen) for part in value]
    is_mutable = isinstance(value, list | dict | set | collections.deque | np.ndarray)
    has_attributes = isinstance(value, Bare | Box | nn.Module | SimpleNamespace)
    if isinstance(value, torch.Tensor):
        content = value.dtype, value.shape, value.requires_grad, repr(value.tolist())
    elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        content = copy.deepcopy(value).random()
    elif isinstance(value, torch.Generator):
        content = value.get_state().tolist()
    elif not (is_mutable or has_attributes or isinstance(value, SealedBox)):
        return type(value), repr(value)
    elif id(value) in seen:
        content = None
    elif isinstance(value, np.ndarray | set):
        content = repr(value) if isinstance(value, np.ndarray) else sorted(map(repr, value))
    else:
        seen[id(value)] = len(seen)
        if isinstance(value, SealedBox):
            parts = [value.content]
        else:
            parts = sorted(vars(value).items()) if has_attributes else [*value]
        parts += [*value.values()] if isinstance(value, dict) else []
        content = getattr(value, "maxlen", None), [described(part, seen) for part in parts]
        return type(value), seen[id(value)], content
    if id(value) in seen:
        return "the same as", seen[id(value)]
    return type(value), seen.setdefault(id(value), len(seen)), content


def recipe(make, *arguments):
    """A strategy of functions that make a value, so that two learners get equal ones."""
    return st.builds(lambda *drawn: lambda: make(*drawn), *arguments)


small = st.integers(0, 3)
scalars = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=2))
OTHERS = [b"", 1j, range(3), Path("a"), torch.int8, Phase.LATE, torch.tanh, Box, np.str_("a")]
leaves = st.one_of(
    recipe(lambda value: value, scalars | st.sampled_from(OTHERS)),
    recipe(lambda kind, x: kind(x), st.sampled_from([np.float32, np.float64, np.int8]), small),
    recipe(
        lambda n, dtype: torch.arange(n).to(dtype), small, st.just(torch.bfloat16) | st.just(int)
    ),
    recipe(lambda n: nn.Parameter(torch.ones(n)), small),
    recipe(lambda n, dtype: np.arange(n).astype(dtype), small, st.sampled_from("fiU")),
    recipe(set, st.lists(small)),
    recipe(lambda kind, n: kind(n), st.sampled_from([random.Random, np.random.RandomState]), small),
    recipe(np.random.default_rng, small),
    recipe(lambda n: np.random.Generator(np.random.Philox(n)), small),
    recipe(lambda n: torch.Generator().manual_seed(n), small),
)
HOLDERS = [
    list,
    tuple,
    lambda parts: dict(enumerate(parts)),
    lambda parts: collections.defaultdict(list, zip("abc", parts, strict=False)),
    lambda parts: collections.deque(parts, maxlen=3),
    lambda parts: Pair(parts, None),
    lambda parts: SimpleNamespace(content=parts),
    *(Box, SealedBox, Layer),
]
values = st.recursive(
    leaves,
    lambda inner: recipe(
        lambda hold, parts: hold([make() for make in parts]),
        st.sampled_from(HOLDERS),
        st.lists(inner, max_size=3),
    ),
    max_leaves=5,
)


@torch.no_grad()
def change(value, new):
    """Change an object in place, as deep within it as `new` finds no place."""
    if isinstance(value, list | collections.deque):
        for part in [*value][:1]:
            change(part, None)
        value.append(new)
    elif isinstance(value, dict):
        value[len(value)] = new
    elif isinstance(value, tuple | SealedBox):
        for part in value if isinstance(value, tuple) else [value.content]:
            change(part, new)
    elif isinstance(value, Layer):
        value.scratch, value.extra = torch.cat([value.scratch, torch.ones(1)]), [new]
        value.eval().weight.add_(1).requires_grad_(False)
    elif isinstance(value, Box | SimpleNamespace):
        value.content = new
    elif isinstance(value, set):
        value ^= {1, "a"}
    elif isinstance(value, torch.Tensor | np.ndarray):
        value[...] = 7
    elif isinstance(value, torch.Generator):
        torch.rand(1, generator=value)
    elif hasattr(value, "random"):
        value.random()


names = st.sampled_from("abc")
edits = st.tuples(
    st.sampled_from(["set", "change", "change", "alias", "delete"]), names, names, values
)


@seed(0)
@settings(max_examples=80, deadline=None, database=None)
@given(
    st.dictionaries(names, values), st.lists(st.lists(edits, max_size=4), min_size=2, max_size=2)
)
def test_any_attributes_survive_two_resumes(start, launches):
    def construct():
        return Bare(**{name: make() for name, make in start.items()})

    unbroken, run = construct(), Tracked(construct())
    for launch in launches:
        for learner, (edit, name, other, make) in itertools.product(
            (unbroken, run.learner), launch
        ):
            attributes = vars(learner)
            if edit == "set":
                attributes[name] = make()
            elif edit == "change":
                change(attributes.get(name), make())
            elif edit == "alias":
                attributes[name] = attributes.get(other)
            else:
                attributes.pop(name, None)
        run = run.resumed(construct())
        assert described(run.learner, {}) == described(unbroken, {})


def test_objects_are_restored_in_place_for_those_who_refer_to_them():
    def construct():
        held = {"list": [], "array": np.zeros(2), "box": Box(), "tensor": torch.zeros(2)}
        return held, Bare(**held)

    run = Tracked(construct()[1])
    for value in vars(run.learner).values():
        change(value, 5)
    run.learner.tensor.resize_(3).fill_(1)
    run.learner.last = run.learner.tensor[2:]  # a view that the first shape has no room for
    held, learner = construct()
    run.resumed(learner)
    assert all(getattr(learner, name) is value for name, value in held.items())
    assert (held["list"], held["array"].tolist(), held["box"]) == ([5], [7, 7], Box(5))


def test_a_later_view_of_a_weight_still_follows_it():
    run = Tracked(Bare(network=nn.Linear(2, 3)))
    run.learner.row = run.learner.network.weight.detach()[1]
    learner = run.resumed(Bare(network=nn.Linear(2, 3))).learner
    nn.init.constant_(learner.network.weight, 4)
    assert learner.row.tolist() == [4, 4]


class Trainer(Bare):
    """It trains a network, with an optimizer and a scheduler that `make_optimizer` returns."""

    def __init__(self, make_optimizer):
        self.make_optimizer, self.rng = make_optimizer, torch.Generator().manual_seed(0)
        self.reset()

    def reset(self):
        self.network = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        for weight in self.network.parameters():
            nn.init.normal_(weight, generator=self.rng)
        self.optimizer, self.scheduler = self.make_optimizer(self.network.parameters())

    def train(self):
        for _ in range(3):
            self.optimizer.zero_grad()
            self.network(torch.randn(4, 2, generator=self.rng)).square().sum().backward()
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            else:
                self.optimizer.lr *= 0.9
        return self.network[0].weight.tolist()


def with_scheduler(parameters, cos):
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: cos(step / 9))


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: (MpiOptimizer(parameters, 0.1), None),
        lambda parameters: with_scheduler(parameters, lambda x: float(np.cos(x))),
        lambda parameters: with_scheduler(parameters, np.cos),  # its rates are numpy's numbers
    ],
)
def test_optimizers_go_on_as_they_would_have_also_after_a_reset(make_optimizer, resets):
    run = Tracked(Trainer(make_optimizer))
    run.learner.train()
    if resets:
        run.learner.reset()
    run.learner.train()
    assert run.resumed(Trainer(make_optimizer)).learner.train() == run.learner.train()


def test_what_has_not_changed_is_left_to_the_constructor():
    def construct(folder):
        return Bare(folder=folder, act=lambda: 0, lock=threading.Lock(), log=logging.getLogger())

    run = Tracked(construct("old"))
    assert run.changes.records() == {}
    assert run.resumed(construct("moved")).learner.folder == "moved"


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (io.StringIO, r"self.part \(StringIO\)"),
        (lambda: {"counts": (n for n in range(3))}, r"self.part\['counts'\] \(generator\)"),
        (lambda: Box(itertools.count()), r"self.part.content \(count\)"),
    ],
)
def test_what_no_checkpoint_can_hold_is_refused_by_name(make, name):
    with pytest.raises(UsageError, match=name):
        Tracked(Bare(part=make()))
    run = Tracked(Bare(part=None))
    run.learner.part = make()
    with pytest.raises(UsageError, match="the learner's self.part"):
        run.changes.check()

    class Excused(Bare):
        not_saved = ("part",)

    assert Tracked(Excused(part=make())).changes.records() == {}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda self: setattr(self, "f", lambda: 0), "self.f .* could not find"),
        (lambda self: self.data.append(1), r"self.data \(bytearray\)"),
        (
            lambda self: setattr(self, "late", MpiOptimizer(self.network.parameters())),
            "self.late .* after the constructor",
        ),
        (lambda self: setattr(self, "network", nn.Linear(1, 1)), "self.optimizer .* parameters"),
    ],
)
def test_a_change_that_could_not_be_restored_is_refused_by_name(edit, message):
    network = nn.Linear(1, 1)
    run = Tracked(Bare(data=bytearray(), network=network, optimizer=MpiOptimizer([network.bias])))
    run.changes.check()
    edit(run.learner)
    with pytest.raises(UsageError, match=message):
        run.changes.check()


@dataclass
class History:
    losses: list = field(default_factory=list)


class Remembering(extend.Learner):
    """What it learns depends on this rank's earlier losses, and on a rate that it lowers."""

    def __init__(self, settings, kit):
        self.actor, self.history = kit.actor(), History()
        self.optimizer = kit.optimizer(self.actor.parameters(), 0.01)

    def update(self, batch):
        earlier = sum(self.history.losses)
        loss = (self.actor(batch.obs) - batch.action + earlier / 100).square().mean()
        self.optimizer.minimize(loss)
        self.optimizer.lr *= 0.95
        self.history.losses.append(loss.item())
        return {"loss": loss}


def algorithm_with(learner):
    @dataclass(frozen=True, kw_only=True)
    class Own(extend.OffPolicySettings):
        def stages(self, job):
            return [extend.OffPolicyStage(job, learner, extend.GaussianNoise(0.1))]

    return Own


def stop_at_epoch_2(row):
    return row["epoch"] == 2


def test_a_run_resumes_exactly_and_one_of_format_1_still_resumes(tmp_path):
    own = algorithm_with(Remembering)
    tiny(tmp_path / "whole", own)
    for name in ("broken", "old"):
        assert not tiny(tmp_path / name, own, callback=stop_at_epoch_2).finished
    tiny(tmp_path / "broken", own, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")

    state = saved(tmp_path / "old")
    del state["rank_state"]
    CHECKPOINT_FILE.write(checkpoints(tmp_path / "old")[-1] / "learner.pt", {"state": state})
    assert tiny(tmp_path / "old", own, resume=True).finished


def test_a_refusal_comes_right_after_the_first_updates(tmp_path):
    class Opening(Remembering):
        def update(self, batch):
            self.file = io.StringIO()
            numbers.append(batch.number)
            return {}

    numbers = []
    with pytest.raises(UsageError, match=r"self.file \(StringIO\)"):
        tiny(tmp_path, algorithm_with(Opening))
    assert numbers == [1, 2, 3]


@pytest.mark.parametrize("alg", ["sac", "maddpg_rae", "pearl_hierarchy"])
def test_a_stock_learner_has_nothing_beside_its_shared_state(tmp_path, alg):
    tiny(tmp_path, alg, total_test_rollouts=0)
    assert saved(tmp_path)["rank_state"] == [{}]


@pytest.mark.slow
def test_each_rank_gets_its_own_values_back_and_other_ranks_get_those_of_rank_0(tmp_path):
    def train():
        own = algorithm_with(Remembering)
        tiny(tmp_path / "whole", own)
        tiny(tmp_path / "broken", own, callback=stop_at_epoch_2)
        tiny(tmp_path / "broken", own, resume=True)

    mpirl.launch(train, 2, timeout=200)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")

    def losses(name):
        return saved(tmp_path / "broken", name)["rank_state"][0]["self.history.losses"]["items"]

    of_rank_0 = losses("learner.pt")
    assert of_rank_0 != losses("worker-1.pt")
    tiny(tmp_path / "broken", algorithm_with(Remembering), resume=True, total_timesteps=192)
    assert losses("learner.pt")[: len(of_rank_0)] == of_rank_0
