import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mpirl.nets.kernels.tape import Tape, taped

EXPRESSIONS = {
    "arithmetic": lambda a, b: (a + b) * a - b / (a.square() + 1) + 2 * -a / 3,
    "scaled sums": lambda a, b: a.add(b, alpha=0.3).sub(a, alpha=2) + (1 - b),
    "functions": lambda a, b: (a.tanh() * b).exp() + a**3,
    "reductions": lambda a, b: a.sum(0).mean() * b.sum(-1, keepdim=True) + a.sum() + a.mean(0),
    "the lesser": lambda a, b: (a * b).amin(dim=0),
    "clamps": lambda a, b: a.clamp(-0.5, 0.5) + b.clamp(min=0) + b.clamp(max=0.1),
    "a mask": lambda a, b: a.masked_fill(b > 0, 0.0) * b,
    "pieces": lambda a, b: torch.cat([a, b.T.contiguous().T], dim=-1)[:, 1:] * 2,
    "in place": lambda a, b: (a * 2).mul_(b).add_(1),
    "without a numpy form": lambda a, b: a.sin() @ b.T + a.sum(dtype=torch.float32),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(shape=st.tuples(st.integers(1, 5), st.integers(1, 5)), seed=st.integers(0, 99))
def test_a_replay_gives_torch_s_values_and_gradients(name, shape, seed):
    def with_gradients(*inputs):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        value = EXPRESSIONS[name](*leaves)
        return value, *torch.autograd.grad(value.square().sum(), leaves)

    first, *later = torch.randn(3, 2, *shape, generator=torch.Generator().manual_seed(seed))
    tape = Tape(with_gradients, *first)
    recorded = [tensor.clone() for tensor in tape.result]
    for inputs in later:
        tape.replay(*inputs)
        assert_close(tape.result, with_gradients(*inputs), rtol=1e-4, atol=1e-4)
    tape.replay(*first)
    assert_close(list(tape.result), recorded, rtol=0, atol=0)


def test_taped_work_is_repeated_once_and_other_python_is_not():
    calls, total = [], torch.zeros(1)

    def work(x):
        calls.append("python")
        taped(lambda: (calls.append("taped"), total.add_(x)))

    Tape(work, torch.ones(1)).replay(torch.full((1,), 5.0))
    assert (calls, total.item()) == (["python", "taped", "taped"], 6)


def test_reading_a_value_is_refused():
    with pytest.raises(TypeError, match="cannot repeat"):
        Tape(lambda x: x * x.item(), torch.ones(1))
