import copy

import numpy as np
import pytest
import torch
from torch import nn

from mpirl import accel, logger
from mpirl.accel.backend import ComputeBackend, computing_with
from mpirl.accel.capture import GraphCapture
from mpirl.errors import TrainingError
from mpirl.mpi import sync_from_root
from mpirl.mpi.world import get_world
from mpirl.nets.mlp import MLP
from mpirl.optim import MpiOptimizer


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 2))


def fit(network, optimizer, data, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (network(data) - data[:, :2]).square().mean().backward()
        optimizer.step()


DATA = torch.linspace(-2, 3, 36).reshape(12, 3).sin()


@pytest.fixture(params=["torch", *accel.usable_isas()[:1]])
def kernels(request):
    with computing_with(ComputeBackend(request.param)):
        yield


@pytest.mark.parametrize(
    ("kind", "decay"), [(torch.optim.Adam, 0.0), (torch.optim.Adam, 0.1), (torch.optim.AdamW, 0.1)]
)
def test_one_rank_steps_as_torch_does(kernels, kind, decay):
    ours, theirs = model(), model()
    options = {"weight_decay": decay, "decoupled_weight_decay": kind is torch.optim.AdamW}
    fit(ours, MpiOptimizer(ours.parameters(), lr=0.01, **options), DATA, 20)
    fit(theirs, kind(theirs.parameters(), lr=0.01, weight_decay=decay), DATA, 20)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_shared_weight_takes_the_steps_of_both_optimizers_in_replays(kernels):
    def trained(kind, wrap):
        trunk, *heads = (nn.Parameter(torch.eye(3) * scale) for scale in (1.0, 2.0, 3.0))
        optimizers = [kind([trunk, head], lr=0.01) for head in heads]

        def update(data):
            for target, (head, optimizer) in enumerate(zip(heads, optimizers, strict=True)):
                optimizer.zero_grad()
                (data @ trunk @ head - target).square().mean().backward()
                optimizer.step()

        update = wrap(update)
        for shift in range(6):
            update(DATA + shift)
        return trunk, heads

    expected = trained(torch.optim.Adam, lambda update: update)
    torch.testing.assert_close(trained(MpiOptimizer, GraphCapture), expected)


@pytest.mark.parametrize("through", ["step", "minimize"])
def test_a_loss_built_before_a_step_is_refused(kernels, through):
    network = MLP([3, 4, 4, 1], rng=np.random.default_rng(0))
    inputs = nn.Parameter(DATA.clone())
    optimizer, stale = MpiOptimizer(network.parameters()), network(inputs).mean()
    if through == "step":
        network(DATA).mean().backward()
        optimizer.step()
    else:
        optimizer.minimize(network(DATA).mean())
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward() if through == "step" else MpiOptimizer([inputs]).minimize(stale)


def test_it_survives_what_torch_code_does_to_parameters():
    """Two optimizers share the model, and the model drops its gradients."""
    results = []
    for kind in (MpiOptimizer, torch.optim.Adam):
        network = model()
        optimizers = [kind(network.parameters(), lr=0.01) for _ in range(2)]
        for optimizer in optimizers * 3:
            network.zero_grad()
            network(DATA).square().mean().backward()
            optimizer.step()
        results.append(network.state_dict())
    torch.testing.assert_close(*results)


def test_minimize_leaves_other_parameters_without_gradient():
    mine, other, unused = (nn.Parameter(torch.ones(2)) for _ in range(3))
    MpiOptimizer([mine, unused], lr=0.5).minimize((mine * other).sum())
    assert mine.tolist() == pytest.approx([0.5, 0.5])
    assert unused.tolist() == [1, 1]
    assert other.grad is None


def test_its_state_continues_the_same_steps():
    network = model()
    optimizer = MpiOptimizer(network.parameters())
    fit(network, optimizer, DATA, 3)
    twin = copy.deepcopy(network)
    restored = MpiOptimizer(twin.parameters())
    restored.load_state_dict(optimizer.state_dict())
    fit(network, optimizer, DATA, 3)
    fit(twin, restored, DATA, 3)
    torch.testing.assert_close(network.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(bad):
    weight = nn.Parameter(torch.ones(2))
    with pytest.raises(TrainingError, match="gradient is NaN or infinite in update 1"):
        MpiOptimizer([weight]).minimize(weight[0] * bad)
    assert weight.tolist() == [1, 1]


@pytest.mark.mpi(ranks=2, timeout=90)
def test_known_answers_on_two_ranks(comm, tmp_path):
    # Half a batch each equals the whole batch on one.
    shared, alone = model(seed=comm.rank), model(seed=0)
    sync_from_root(shared)
    fit(shared, MpiOptimizer(shared.parameters(), lr=0.01), DATA.chunk(2)[comm.rank], 20)
    fit(alone, torch.optim.Adam(alone.parameters(), lr=0.01), DATA, 20)
    torch.testing.assert_close(shared.state_dict(), alone.state_dict())

    # Rank 0's (6, 8) is clipped to (1.2, 1.6) and weighs 1; rank 1's (0, -1) stays and weighs 3.
    weight = nn.Parameter(torch.zeros(2))
    optimizer = MpiOptimizer([weight], grad_clip=2, weight=(1, 3)[comm.rank])
    with logger.scoped_configure(tmp_path, [], comm):
        optimizer.minimize(weight @ torch.tensor([[6.0, 8.0], [0.0, -1.0]])[comm.rank])
        row = comm.bcast(logger.dumpkvs())
    assert weight.grad.tolist() == pytest.approx([0.3, -0.35])
    assert row == pytest.approx({"gradnorm": 5.5, "gradclipfrac": 0.5})

    # The call for GPU memory takes any tensor.
    world, tensor = get_world(), torch.full((3,), comm.rank + 1.0)
    world.sum_on_device(tensor)
    assert tensor.tolist() == [3, 3, 3]
    assert torch.cuda.is_available() or not world.cuda_aware


@pytest.mark.slow
@pytest.mark.mpi(ranks=3, timeout=90)
def test_one_perturbed_weight_anywhere_is_caught_on_every_rank(comm):
    for place in range(len(list(model().parameters()))):
        network, odd_rank = model(), place % 3
        optimizer = MpiOptimizer(network.parameters(), lr=0)
        fit(network, optimizer, DATA, 1)
        if comm.rank == odd_rank:
            last = list(network.parameters())[place].detach().view(-1)[-1:]
            last.copy_(last.nextafter(last + 1))
        fit(network, optimizer, DATA, 99)
        with pytest.raises(AssertionError, match=f"step 100 on rank {odd_rank} differ"):
            optimizer.step()
