from types import SimpleNamespace

import numpy as np
import pytest

from mpirl.errors import UsageError
from mpirl.mpi import check_synced, mpi_moments, mpi_weighted_mean, sync_from_root
from mpirl.mpi.primitives import require_same
from mpirl.mpi.world import get_world


@pytest.mark.mpi(ranks=3)
def test_weighted_mean_and_moments(comm):
    entries = [{"a": (10, 2), "b": (20, 3)}, {"a": (19, 1), "c": (42, 3)}, {}][comm.rank]
    expected = {"a": 13, "b": 20, "c": 42} if comm.rank == 0 else {}
    assert mpi_weighted_mean(comm, entries) == expected

    entries = {"big": (2**60 + 1, 1), "tenth": (0.1, 1), "unseen": (np.nan, 0)}
    entries["partly"] = (np.float32(3), 2) if comm.rank else (np.nan, 0)
    expected = {"big": 2**60 + 1, "tenth": 0.1, "partly": 3} if comm.rank == 0 else {}
    assert mpi_weighted_mean(None, entries) == expected

    # The large offset defeats float32 sums and one-pass formulas.
    data = (1e4 + np.random.default_rng(0).normal(size=(11, 2, 3))).astype(np.float32)
    mine = np.split(data, [8, 8])[comm.rank]
    for axis, keepdims in [(0, False), (1, True), (-1, False)]:
        mean, std, count = mpi_moments(np.moveaxis(mine, 0, axis), axis, comm, keepdims)
        whole = np.moveaxis(data, 0, axis).astype(np.float64)
        assert count == 11
        expected = whole.mean(axis, keepdims=keepdims)
        assert mean.shape == std.shape == expected.shape and mean.dtype == std.dtype == np.float64
        np.testing.assert_allclose(mean, expected, 1e-12)
        np.testing.assert_allclose(std, whole.std(axis, keepdims=keepdims), 1e-10)


def test_weighted_mean_drops_text_with_a_warning():
    with pytest.warns(UserWarning, match="name"):
        assert mpi_weighted_mean(None, {"name": ("her", 1), "x": (1, 1)}) == {"x": 1}


@pytest.mark.mpi(ranks=3)
def test_every_rank_names_the_odd_one(comm):
    weights = np.ones(10_000, np.float32)
    in_any_order = dict(sorted({"w": [weights, 1.5], "nan": np.nan}.items(), reverse=comm.rank))
    check_synced(in_any_order, comm)
    for odd in (0, 2):
        changed = weights.copy()
        changed[5000] += (comm.rank == odd) * 2**-23
        with pytest.raises(AssertionError, match=f"weights on rank {odd} differ"):
            check_synced({"layers": [weights, changed]}, what="weights")
    with pytest.raises(AssertionError, match="rank 1 differ"):
        check_synced(weights.reshape(2, -1) if comm.rank == 1 else weights)

    world = get_world()
    require_same({"lr": 0.1, "factory": lambda: None, "thing": object()}, world)
    with pytest.raises(UsageError, match=r"rank 0 on \S+: hidden is 64, but on rank 1 it is 256"):
        require_same({"lr": 0.1, "hidden": 256 if comm.rank else 64}, world)
    with pytest.raises(UsageError, match=r"rank 2 on \S+: goal is 3, but on rank 0 it is missing"):
        require_same({"goal": 3} if comm.rank == 2 else {}, world)


@pytest.mark.mpi(ranks=2)
def test_sync_from_root_copies_modules_optimizers_tensors_and_arrays(comm):
    torch = pytest.importorskip("torch")
    torch.manual_seed(comm.rank)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    if comm.rank == 0:
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    flat = torch.randn(6, dtype=torch.bfloat16)
    parameter, array = torch.randn(2, requires_grad=True), np.full((2, 4), comm.rank + 5)
    with pytest.raises(AssertionError, match="differ between rank 0 and rank 1"):
        check_synced(model)
    weight, address = comm.bcast(model.weight.tolist()), model.weight.data_ptr()

    sync_from_root([model, optimizer, iter([flat[:3], parameter]), array[:, ::2]])

    check_synced([model, optimizer, flat[:3], parameter])
    assert (model.weight.tolist(), model.weight.data_ptr()) == (weight, address)
    assert optimizer.state[model.weight]["step"] == 1
    assert array[0].tolist() == [5, comm.rank + 5] * 2
    with pytest.raises(AssertionError):
        check_synced(flat)


@pytest.mark.mpi(ranks=2)
def test_sync_from_root_sends_nothing_that_lives_on_a_gpu(comm):
    class OnGpu:
        def detach(self):
            return self

        def cpu(self):
            return "on the CPU"

    loaded = []
    state = {"state": {0: {"mean": OnGpu()}}, "groups": [(OnGpu(), 3)]}
    sync_from_root(SimpleNamespace(state_dict=lambda: state, load_state_dict=loaded.append))
    expected = {"state": {0: {"mean": "on the CPU"}}, "groups": [("on the CPU", 3)]}
    assert loaded == [expected] * comm.rank
    assert isinstance(state["state"][0]["mean"], OnGpu)


def test_sync_from_root_refuses_what_it_cannot_overwrite():
    with pytest.raises(TypeError, match="float"):
        sync_from_root([1.0])
