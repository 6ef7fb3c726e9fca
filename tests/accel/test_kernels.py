import copy
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import emulated_kernels
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from runs import as_vector, tiny
from torch.testing import assert_close

import mpirl
from mpirl import accel, optim
from mpirl.accel import categorical, mlp_pass, squash
from mpirl.accel.backend import TORCH, ComputeBackend, computing_with
from mpirl.errors import UsageError
from mpirl.nets import normalized_mlp
from mpirl.nets.actor_critic import GaussianActor
from mpirl.nets.batch_rows import BatchRows, current_rows
from mpirl.nets.mlp import MLP
from mpirl.nets.normalized_mlp import BatchNormMLP, LayerNormMLP
from mpirl.nets.support import Support
from mpirl.optim import MpiOptimizer

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
IS_X86 = platform.machine() == "x86_64"
X86 = [ComputeBackend("avx2"), ComputeBackend("avx512"), ComputeBackend("avx512", bfloat16=True)]
ALL = X86 if IS_X86 and not emulated_kernels.PYTHON else [ComputeBackend("neon")]
BASELINE = ComputeBackend("avx2" if IS_X86 else "neon")

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "aarch64", "arm64") or not shutil.which("gcc"),
    reason="needs gcc, and x86-64 or 64-bit ARM",
)


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """A build that has every path: it emulates AVX-512 unless this CPU has it all."""
    file = tmp_path_factory.mktemp("kernels") / "_native.so"
    command = ["gcc", "-shared", "-fPIC", "-O1", f"-I{sysconfig.get_path('include')}"]
    if len(accel.usable_isas()) < len(ALL):
        command += ["-include", Path(__file__).with_name("emulated_avx512.h"), "-Wno-psabi"]
    if SANITIZED:
        command += ["-fsanitize=address"]
    sources = Path(accel.__file__).parent.glob("csrc/*.c")
    subprocess.run([*command, *sources, "-lm", "-o", file], check=True, env={"PATH": os.defpath})
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", file))


@pytest.fixture(scope="module", params=ALL, ids=lambda backend: backend.isa)
def backend(request):
    with pytest.MonkeyPatch.context() as patch:
        if SANITIZED or request.param.isa not in accel.usable_isas():
            is_emulated = emulated_kernels.PYTHON
            other = emulated_kernels.start() if is_emulated else request.getfixturevalue("rebuilt")
            for module in (mlp_pass, squash, optim, categorical, normalized_mlp):
                patch.setattr(module, "native", other)
        yield request.param


def test_the_kernels_were_built():
    assert accel.usable_isas()[0] == BASELINE.isa


def outputs_and_gradients(mlp, x, d_y, members, backend):
    with computing_with(backend):
        y = mlp(x, members=members)
    return y, *torch.autograd.grad(y, [mlp.flat, x], d_y)


class RoundedProduct(torch.autograd.Function):
    """Factors in bfloat16 and sums in float32. Torch's own form rounds the sums too."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.factors = x.bfloat16().float(), weight.bfloat16().float()
        return torch.matmul(*ctx.factors)

    @staticmethod
    def backward(ctx, d_y):
        (x, weight), d_y = ctx.factors, d_y.bfloat16().float()
        return d_y @ weight.mT, x.mT @ d_y


def in_bfloat16(mlp, x, d_y, members):
    (weight, bias), *middle, (last_weight, last_bias) = mlp.layers(members)
    hidden = (x @ weight + bias).relu()
    for weight, bias in middle:
        hidden = (RoundedProduct.apply(hidden, weight) + bias).relu()
    y = hidden @ last_weight + last_bias
    return y, *torch.autograd.grad(y, [mlp.flat, x], d_y)


widths = st.integers(1, 70) | st.sampled_from([127, 128, 129, 192, 257])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    sizes=st.lists(widths, min_size=3, max_size=5),
    rows=widths,
    members=st.integers(1, 2),
    idle=st.integers(0, 1),
    seed=st.integers(0, 99),
)
@example(sizes=[23, 256, 256, 1], rows=300, members=2, idle=0, seed=0)
@example(sizes=[17, 256, 256, 12], rows=1, members=1, idle=0, seed=0)
@example(sizes=[1, 1, 1, 1], rows=1, members=1, idle=1, seed=0)
def test_both_passes_equal_the_torch_form(backend, sizes, rows, members, idle, seed):
    """On a grid of small integers no sum rounds, so no ReLU can flip, and the bits must agree."""
    rng = np.random.default_rng(seed)

    def integers(shape, density):
        values = rng.choice([-2, -1, 1, 2], shape) * (rng.random(shape) < density)
        return torch.tensor(values, dtype=torch.float32)

    mlp = MLP(sizes, members + idle)
    mlp.flat.data = integers(mlp.flat.shape, min(1, 12 / max(sizes)))
    x = integers((rows, sizes[0]), 0.9).requires_grad_()
    d_y = integers((members, rows, sizes[-1]), 0.9)
    if backend.bfloat16:
        expected = in_bfloat16(mlp, x, d_y, members)
    else:
        expected = outputs_and_gradients(mlp, x, d_y, members, TORCH)
    assert_close(outputs_and_gradients(mlp, x, d_y, members, backend), expected, atol=0, rtol=0)


def test_real_weights_agree_to_their_precision(backend):
    mlp = MLP([23, 256, 256, 3], 2, np.random.default_rng(0))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(100, 23, generator=generator, requires_grad=True)
    d_y = torch.randn(2, 100, 3, generator=generator)
    found, expected = (outputs_and_gradients(mlp, x, d_y, 2, way) for way in (backend, TORCH))
    for mine, exact in zip(found, expected, strict=True):
        error = (mine - exact).norm() / exact.norm()
        assert (1e-4 < error < 0.1) if backend.bfloat16 else (error < 1e-5)


@pytest.mark.parametrize("alg", ["sac", "dqn", "ppo"])
def test_a_run_with_wide_networks_agrees_with_torch(
    backend, alg, tmp_path, monkeypatch, kernel_calls
):
    """A layer of 83 fills several of the kernels' tiles, and part of another.

    Adam turns the rounding of a tiny gradient into a whole step of that weight. So this compares
    the distance between the two runs with the distance that their policies have moved.
    """
    monkeypatch.setattr(accel, "usable_isas", lambda: (backend.isa,))
    wide = {"hidden": 83, "layers": 3, "total_test_rollouts": 0, "policy_save_interval": 100}
    plain = tiny(tmp_path / "plain", alg, kernels="torch", **wide)
    tuned = tiny(
        tmp_path / "tuned", alg, kernels=backend.kernels, precision=backend.precision, **wide
    )
    assert kernel_calls["replays"]
    start, ours, exact = (
        as_vector(policy.actor.state_dict())
        for policy in (mpirl.load_policy(plain.path / "policy_0.pt"), tuned.policy, plain.policy)
    )
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact - start)
    assert (1e-3 < error < 0.3) if backend.bfloat16 else (error < 1e-3)


def test_a_nan_is_not_skipped(backend):
    mlp, x = MLP([3, 40, 40, 1], 1, np.random.default_rng(0)), torch.ones(6, 3)
    x[2, 1] = torch.nan
    with computing_with(backend):
        assert mlp(x).flatten().isnan().tolist() == [row == 2 for row in range(6)]


def train(backend, loss_of):
    rng = np.random.default_rng(0)
    actor, critics = MLP([5, 33, 2], 1, rng), MLP([2, 19, 1], 3, rng)
    optimizers = [
        MpiOptimizer(net.parameters(), 0.01, weight_decay=0.1) for net in (actor, critics)
    ]
    x = torch.from_numpy(rng.normal(size=(5, 9)).astype(np.float32)).T
    with computing_with(backend):
        for optimizer in optimizers * 4:
            optimizer.minimize(loss_of(actor, critics, x))
    return actor.flat, critics.flat


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda actor, critics, x: critics(actor(x)[0]).mean(),
        lambda actor, critics, x: critics(actor(x)[0], members=1).square().sum(),
        lambda actor, critics, x: (
            critics(actor(x)[0]) * critics(actor(2 * x)[0], members=2).sum(0)
        ).sum(),
        lambda actor, critics, x: critics(actor(x)[0]).sum() + critics.flat.square().sum(),
    ],
    ids=["plain", "one member", "networks used twice", "a penalty on the weights"],
)
def test_training_equals_that_with_torch(backend, loss_of):
    assert_close(train(backend, loss_of), train(TORCH, loss_of), atol=1e-5, rtol=0)


@pytest.mark.parametrize("scale", [1, 30], ids=["ordinary", "saturated and clamped"])
@pytest.mark.parametrize("actions", [1, 6])
def test_the_squashed_sample_equals_the_torch_form(backend, scale, actions):
    actor = GaussianActor([4, 16, actions], np.random.default_rng(0))
    generator = torch.Generator().manual_seed(0)
    obs, noise, d_action = (torch.randn(50, n, generator=generator) for n in (4, actions, actions))

    def sample(backend):
        with computing_with(backend):
            outputs = actor.sample(scale * obs, noise)
        return *outputs, *torch.autograd.grad(outputs, actor.mlp.flat, [d_action, obs[:, 0]])

    for found, expected in zip(sample(backend), sample(TORCH), strict=True):
        assert_close(found, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def assert_agree(found, expected, tolerance):
    for mine, exact in zip(found, expected, strict=True):
        assert (mine - exact).norm() <= tolerance * max(exact.norm(), 1)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from([LayerNormMLP, BatchNormMLP]),
    sizes=st.lists(st.integers(3, 70), min_size=3, max_size=5),
    layout=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(4, 9)),
    members=st.integers(1, 2),
    dropout=st.sampled_from([0, 0.1]),
    training=st.booleans(),
)
@example(BatchNormMLP, [23, 128, 128, 64], (2, 2, 32), 2, 0, True)
@example(LayerNormMLP, [23, 128, 128, 1], (1, 1, 300), 2, 0.1, True)
def test_normalized_networks_equal_the_torch_form(
    backend, kind, sizes, layout, members, dropout, training
):
    batches, workers, block = layout
    generator = torch.Generator().manual_seed(sum(sizes))
    obs, action, d_y = (
        torch.randn(*shape, generator=generator)
        for rows in [batches * workers * block]
        for shape in [(rows, sizes[0] - 2), (rows, 2), (members, rows, sizes[-1])]
    )
    network = kind(sizes, 2, np.random.default_rng(0), dropout=dropout).train(training)
    for values in network.state_dict().values():
        values += 0.1 * torch.rand(values.shape, generator=generator) - 0.05

    def results(backend):
        mine, varying = copy.deepcopy(network), action.clone().requires_grad_()
        rngs = [np.random.default_rng(worker) for worker in range(workers)]
        token = current_rows.set(BatchRows(workers * block, rngs, interleaved=False))
        with computing_with(backend):
            y = mine(obs, varying, members=members)
            gradients = torch.autograd.grad(y, [mine.flat, varying], d_y)
            mine.make_unit_length()
        current_rows.reset(token)
        return y, *gradients, *mine.state_dict().values()

    # In bfloat16 a few ReLUs flip, each of which changes a gradient by a whole term.
    assert_agree(results(backend), results(TORCH), 0.3 if backend.bfloat16 else 1e-4)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    atoms=st.integers(2, 40) | st.sampled_from([64, 101, 1024]),
    rows=st.integers(1, 20),
    spread=st.sampled_from([0, 1, 100]),
)
def test_a_categorical_critics_arithmetic_equals_the_torch_form(backend, atoms, rows, spread):
    support, generator = Support(-3, 5, atoms), torch.Generator().manual_seed(atoms)
    logits = (spread * torch.randn(2, rows, atoms, generator=generator)).requires_grad_()
    shift, scale, weight = torch.randn(3, rows, generator=generator)

    def results(backend):
        with computing_with(backend):
            target = support.project(logits[0], 4 * shift, scale.clamp(0, 1))
            outputs = support.mean(logits), support.cross_entropy(logits, target / 2)
        gradients = (torch.autograd.grad((each * weight).sum(), logits)[0] for each in outputs)
        return target, *outputs, *gradients

    assert_agree(results(backend), results(TORCH), 2e-4)


def test_a_nan_reaches_the_result_of_each_categorical_kernel(backend):
    support, logits = Support(-1, 1, 11), torch.zeros(3, 11)
    logits[1, 4], shift = torch.nan, torch.tensor([0, 0, torch.nan])
    with computing_with(backend):
        target = support.project(logits, shift, torch.ones(3))
        assert support.mean(logits).isnan().tolist() == [False, True, False]
        assert support.cross_entropy(logits, target).isnan().tolist() == [False, True, True]


def test_second_derivatives_are_refused_with_the_cure():
    x = torch.ones(2, 3, requires_grad=True)
    with computing_with(BASELINE), pytest.raises(UsageError, match="--kernels=torch"):
        torch.autograd.grad(MLP([3, 4, 1])(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("x", [torch.ones(2, 4), torch.ones(2, 3, dtype=torch.float64)])
def test_inputs_that_do_not_fit_are_refused(x):
    with computing_with(BASELINE), pytest.raises(ValueError, match="does not fit"):
        MLP([3, 4, 1])(x)


@pytest.mark.slow
def test_under_address_sanitizer():
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "pytest", "-q", "-s", __file__, "-k", "avx or neon"]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=600)
