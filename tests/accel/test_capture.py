"""A replay gives the bits of the function as it is written, or there is no replay."""

import cProfile
import itertools
import random
import re
import signal
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from mpirl import logger
from mpirl.accel import usable_isas
from mpirl.accel.backend import ComputeBackend, computing_with
from mpirl.accel.capture import GraphCapture
from mpirl.accel.recording import record_call
from mpirl.engine.learner import BaseBatch, UpdateFacts
from mpirl.errors import TrainingError
from mpirl.optim import MpiOptimizer


@pytest.fixture(autouse=True, scope="module")
def on_the_kernels():
    with computing_with(ComputeBackend(usable_isas()[0])):
        yield


EXPRESSIONS = {
    "arithmetic": lambda a, b: (a + b) * a - b / (a.square() + 1) + 0.1 * -a / 3,
    "scaled sums": lambda a, b: a.add(b, alpha=0.3).sub(a, alpha=2) + (1 - b),
    "functions": lambda a, b: (a.tanh() * b).exp() + a**3 + a.abs().sqrt() + b.sigmoid().relu(),
    "reductions": lambda a, b: a.sum(0).mean() * b.sum(-1, keepdim=True) + a.sum() + a.mean(0),
    "the lesser": lambda a, b: (a * b).amin(dim=0) + torch.maximum(a, b),
    "clamps": lambda a, b: a.clamp(-0.5, 0.5) + b.clamp(min=0) + a.clamp(max=b.mean()),
    "a mask": lambda a, b: a.masked_fill(b > 0.1, 0.3) * torch.where(a < b, b, 0.7),
    "pieces": lambda a, b: torch.cat([a, b.T.contiguous().T], dim=-1)[:, 1:] * 2,
    "in place": lambda a, b: (a * 2).mul_(b).add_(1).unsqueeze_(0),
    "copies": lambda a, b: (a * (b > 0).float()).masked_fill_(a < b, 0.1) + a.clone().copy_(b[0]),
    "products": lambda a, b: a.sin() @ b.T + functional.linear(a, b, b[:, 0]) + (a @ b[0]),
    "other types": lambda a, b: (a.double() / 3).float() + b * (b > 0).long().cumsum(0),
    "constants": lambda a, b: a * torch.tensor(0.3) + b[[0] * len(b)] + torch.arange(a.shape[1]),
    "layer norm": lambda a, b: functional.layer_norm(a, a.shape[1:], b[0], b[-1]),
    "several results": lambda a, b: a.sort(dim=1).values * b.min(dim=0).values + b.topk(1).values,
    "convolution": lambda a, b: functional.conv1d(a[:, None], b[:1, None]),
    "torch's draws": lambda a, b: functional.dropout(a, 0.5) + b * torch.randn_like(b),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(shape=st.tuples(st.integers(1, 40), st.integers(1, 40)), seed=st.integers(0, 99))
def test_a_replay_gives_the_bits_of_values_and_gradients(name, shape, seed):
    def with_gradients(both):
        leaves = [tensor.detach().requires_grad_() for tensor in both]
        value = EXPRESSIONS[name](*leaves)
        return value, *torch.autograd.grad(value.square().sum(), leaves)

    def results(function):
        torch.manual_seed(seed)
        return [[t.detach().clone() for t in function(torch.randn(2, *shape))] for _ in range(7)]

    capture = GraphCapture(with_gradients)
    torch.testing.assert_close(results(capture), results(with_gradients), rtol=0, atol=0)
    assert (capture.obstacle, capture.replays) == (None, 4)


@dataclass(frozen=True)
class Rows(BaseBatch):
    x: torch.Tensor


COUNTER = 0
OPTIONS = {"factor": 1.0}


class Update:
    """Each method is an update with one piece of ordinary Python, mostly in a rare branch."""

    calls_of_all = 0

    def __init__(self):
        self.count, self.history, self.average = 0, [], torch.zeros(3)
        self.box, self.array = SimpleNamespace(count=0), np.zeros(1)
        self.rng, self.python_rng = np.random.default_rng(0), random.Random(0)
        self.ticks, self.weight, self.factor = itertools.count(1), torch.ones(3), 1.0
        self.dropout, self.scale = nn.Dropout(0.5).eval(), torch.ones(())

    def schedule(self, batch):
        return batch.x * min(batch.number / 50, 1)

    def rare_number(self, batch):
        return batch.x * (2 if batch.number == 27 else 1)

    def attribute(self, batch):
        self.count += 1
        return batch.x * (2 if self.count == 27 else 1)

    def nested_attribute(self, batch):
        self.box.count += 1
        return batch.x * (2 if self.box.count == 27 else 1)

    def class_attribute(self, batch):
        Update.calls_of_all += 1
        return batch.x * (2 if Update.calls_of_all == 27 else 1)

    def module_counter(self, batch):
        global COUNTER
        COUNTER += 1
        return batch.x * (2 if COUNTER == 27 else 1)

    def growing_list(self, batch):
        self.history.append(None)
        return batch.x * (2 if len(self.history) == 27 else 1)

    def array_counter(self, batch):
        self.array[0] += 1
        return batch.x * (2 if self.array[0] == 27 else 1)

    def iterator(self, batch):
        return batch.x * (2 if next(self.ticks) == 27 else 1)

    def item(self, batch):
        return batch.x * batch.x.sum().item()

    def condition(self, batch):
        return batch.x * (2 if batch.x[0] > 1.5 else 1)

    def as_array(self, batch):
        return batch.x * (2 if batch.x.numpy()[0] > 1.5 else 1)

    def through_numpy(self, batch):
        return batch.x * (2 if np.asarray(batch.x)[0] > 1.5 else 1)

    def as_list(self, batch):
        return batch.x * (2 if batch.x.tolist()[0] > 1.5 else 1)

    def masked(self, batch):
        return batch.x * batch.x[batch.x > 0].sum()

    def own_generator(self, batch):
        return batch.x * (2 if self.rng.random() < 0.1 else 1)

    def numpy_global(self, batch):
        return batch.x * (2 if np.random.rand() < 0.1 else 1)  # noqa: NPY002

    def python_global(self, batch):
        return batch.x * (2 if random.random() < 0.1 else 1)

    def python_generator(self, batch):
        return batch.x * self.python_rng.choice([1] * 9 + [2])

    def reseeding(self, batch):
        return batch.x + torch.rand(3, generator=torch.Generator().manual_seed(0))

    def rebinding(self, batch):
        self.average = 0.9 * self.average + 0.1 * batch.x
        return self.average

    def new_memory(self, batch):
        self.weight.data = self.weight * 0.9
        return batch.x * self.weight

    def sum_from_python(self, batch):
        return torch.tensor(0.0).add_(batch.x.sum())

    def printing(self, batch):
        print("an update")
        return batch.x

    def logging(self, batch):
        logger.getkvs()
        return batch.x

    def clock(self, batch):
        return batch.x * (time.time() > 0)


OBSTACLES = [name for name, value in vars(Update).items() if callable(value) and name != "__init__"]


def forty_calls(name, *, enabled, kind=Update, before=lambda update, number: None):
    global COUNTER
    COUNTER, Update.calls_of_all, OPTIONS["factor"] = 0, 0, 1.0
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    random.seed(0)
    update, results = kind(), []
    capture = GraphCapture(getattr(update, name), enabled=enabled)
    for number in range(1, 41):
        before(update, number)
        results.append(capture(Rows(torch.randn(3), facts=UpdateFacts(number))).tolist())
    return results, capture


@pytest.mark.parametrize("name", OBSTACLES)
def test_what_a_replay_would_miss_runs_eagerly_and_its_line_is_named(name):
    results, capture = forty_calls(name, enabled=True)
    assert results == forty_calls(name, enabled=False)[0]
    assert capture.replays == 0
    line = int(re.match(rf"{re.escape(__file__)}:(\d+) ", capture.obstacle)[1])
    assert 0 < line - getattr(Update, name).__code__.co_firstlineno <= 2


class Replayable(Update):
    def delayed(self, batch):
        return batch.x * (2 if batch.every(3) else 3 if batch.every(7) else 1)

    def in_place(self, batch):
        self.average += 0.1 * (batch.x - self.average)
        return self.average * self.scale

    def set_up_once(self, batch):
        if not hasattr(self, "offset"):
            self.offset = batch.x.clone()
        return batch.x - self.offset

    def with_constants(self, batch):
        return self.dropout(batch.x) * self.factor * OPTIONS["factor"] * self.weight


def count_and_fill(update, number):
    update.count += 1
    update.history.append(number)
    update.scale.fill_(number)


@pytest.mark.parametrize("name", ["delayed", "in_place", "set_up_once"])
def test_the_documented_ways_are_replayed(name):
    results, capture = forty_calls(name, enabled=True, kind=Replayable, before=count_and_fill)
    assert results == forty_calls(name, enabled=False, kind=Replayable, before=count_and_fill)[0]
    assert capture.obstacle is None and capture.replays > 25


CHANGES = {
    "an attribute": lambda update, number: setattr(update, "factor", number),
    "a global": lambda update, number: OPTIONS.update(factor=number),
    "a tensor": lambda update, number: setattr(update, "weight", torch.full((3,), number)),
    "a mode": lambda update, number: update.dropout.train(not update.dropout.training),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("period", [1, 19])
def test_a_value_that_changes_between_calls_is_never_stale(change, period):
    def before(update, number):
        if number % period == 0:
            CHANGES[change](update, number)

    options = {"kind": Replayable, "before": before}
    results, capture = forty_calls("with_constants", enabled=True, **options)
    assert results == forty_calls("with_constants", enabled=False, **options)[0]
    if period == 1:
        assert "changes between updates" in capture.obstacle
    else:
        assert capture.obstacle is None and capture.replays > 20


@pytest.mark.parametrize("by_module", [False, True])
def test_gradients_may_add_up_over_several_updates(by_module):
    def trained(enabled):
        torch.manual_seed(0)
        layer = nn.Linear(3, 1)
        optimizer = MpiOptimizer(layer.parameters(), 0.1)

        def update(batch):
            layer(batch.x).square().sum().backward()
            if batch.every(5):
                optimizer.step()
                (layer if by_module else optimizer).zero_grad()

        capture = GraphCapture(update, enabled=enabled)
        for number in range(1, 41):
            capture(Rows(torch.randn(3), facts=UpdateFacts(number)))
        return layer.weight.tolist(), capture.obstacle

    weights, obstacle = trained(enabled=True)
    assert weights == trained(enabled=False)[0]
    assert "the optimizer's zero_grad" in obstacle if by_module else obstacle is None


def test_a_difference_that_no_guard_saw_ends_the_run_once_there_were_replays():
    def hidden(x):
        return x * np.getbufsize()

    capture, size = GraphCapture(hidden), np.getbufsize()
    for _ in range(5):
        capture(torch.ones(1))
    capture.check_again()
    try:
        np.setbufsize(2 * size)
        with pytest.raises(TrainingError, match=r"test_capture.py:\d+ .*--capture=false"):
            capture(torch.ones(1))
    finally:
        np.setbufsize(size)


def test_a_difference_before_any_replay_means_eager():
    capture = GraphCapture(lambda x: x * np.getbufsize())
    sizes = [16 * number for number in range(1, 9)] + [np.getbufsize()]
    for size in sizes:
        np.setbufsize(size)
        assert capture(torch.ones(1)).item() == size
    assert capture.replays == 0 and "computes something else" in capture.obstacle


def test_a_recorded_call_runs_once_in_each_call():
    total = torch.zeros(1)
    capture = GraphCapture(lambda x: record_call(lambda: total.add_(x)))
    for number in range(10):
        capture(torch.full((1,), float(number)))
    assert (total.item(), capture.replays) == (45, 6)


def test_a_signal_during_a_recording_is_no_part_of_it():
    heard = []

    def handle(number, frame):
        heard.append(time.time())

    def update(x):
        list(map(signal.raise_signal, [signal.SIGUSR2]))  # a call from C, which is not watched
        return x + 1

    before = signal.signal(signal.SIGUSR2, handle)
    try:
        capture = GraphCapture(update)
        for _ in range(4):
            capture(torch.ones(1))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert (len(heard), capture.obstacle) == (3, None)


def test_a_profiler_goes_on_after_a_recording():
    with cProfile.Profile() as profile:
        GraphCapture(torch.neg)(torch.ones(1))
        count_and_fill(Update(), 1)
    assert any(getattr(e.code, "co_name", "") == "count_and_fill" for e in profile.getstats())


def test_an_import_during_a_recording_is_no_part_of_it(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import time\nprint(time.time())\nFACTOR = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def update(x):
        import imported_late

        return x * imported_late.FACTOR

    capture = GraphCapture(update)
    assert [capture(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert (capture.obstacle, capture.replays) == (None, 1)
