import subprocess
import sys

import numpy as np
import pytest
import torch
from runs import tiny, tiny_command, weights

import mpirl
from mpirl import accel
from mpirl.accel.backend import ComputeBackend
from mpirl.mpi.launcher import child_environment
from mpirl.mpi.world import World, get_world
from mpirl.training import hardware

CPU = torch.device("cpu")
PATHS = ("avx2", "avx512", "avx512_bf16")


def pretend(patch, count):
    patch.setattr(accel, "usable_isas", lambda: PATHS[:count])
    patch.setattr(hardware, "has_bfloat16", lambda device: count == 3)


@pytest.mark.parametrize(
    ("count", "asked", "chosen"),
    [
        (3, ("auto", "auto"), ("avx512", True)),
        (3, ("auto", "fp32"), ("avx512", False)),
        (3, ("avx2", "auto"), ("avx2", False)),
        (3, ("torch", "auto"), ("torch", True)),
        (2, ("auto", "auto"), ("avx512", False)),
        (1, ("auto", "bf16"), ("torch", True)),
        (0, ("auto", "auto"), ("torch", False)),
    ],
)
def test_the_fastest_arithmetic_that_the_settings_allow(count, asked, chosen, monkeypatch):
    pretend(monkeypatch, count)
    assert hardware.choose_backend(*asked, CPU, World(None)) == ComputeBackend(*chosen)


def test_a_gpu_gets_repeatable_float32_convolutions(monkeypatch):
    for name, answer in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    cudnn = torch.backends.cudnn
    for name, value in {"deterministic": False, "benchmark": True, "allow_tf32": True}.items():
        monkeypatch.setattr(cudnn, name, value)
    hardware.choose_device("cuda", World(None))
    assert (cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32) == (True, False, False)


def test_instructions_that_are_missing_are_refused(monkeypatch, tmp_path):
    pretend(monkeypatch, 1)
    with pytest.raises(mpirl.UsageError, match="kernels=avx512 .* they share avx2, torch"):
        tiny(tmp_path, kernels="avx512")


@pytest.mark.mpi(ranks=[2])
def test_ranks_on_unequal_cpus_agree(comm, mpi_ranks, monkeypatch):
    pretend(monkeypatch, 3 if comm.rank == 0 else 1)
    assert hardware.choose_backend("auto", "auto", CPU, get_world()) == ComputeBackend("avx2")


def test_without_the_extension_torch_trains_to_the_same_weights(tmp_path, capsys):
    hide = "import sys; sys.modules['mpirl.accel._native'] = None"
    run = "import runpy; runpy.run_module('mpirl.run', run_name='__main__')"
    flags = tiny_command(tmp_path / "torch", alg="sac")[2:]
    command = [sys.executable, "-c", f"{hide}; {run}", *flags]
    assert "kernels torch" in subprocess.check_output(command, env=child_environment(), text=True)
    tiny(tmp_path / "kernels", "sac")
    assert "kernels avx" in capsys.readouterr().out
    np.testing.assert_allclose(*(weights(tmp_path / n) for n in ("torch", "kernels")), atol=1e-5)
