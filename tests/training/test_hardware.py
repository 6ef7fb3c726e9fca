import platform
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from runs import tiny, tiny_command, weights

import mpirl
from mpirl import accel
from mpirl.accel import capture
from mpirl.accel.backend import ComputeBackend
from mpirl.accel.private_torch import missing_for_capture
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


def test_an_arm_cpu_gets_its_kernels(monkeypatch):
    monkeypatch.setattr(accel, "usable_isas", lambda: ("neon",))
    assert hardware.choose_backend("auto", "auto", CPU, World(None)) == ComputeBackend("neon")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_ranks_whose_libraries_use_unequal_instructions_stay_in_sync(mpirun, tmp_path):
    """Torch and numpy compute on the second rank as on a CPU without AVX-512."""
    older = {"ATEN_CPU_CAPABILITY": "avx2", "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512F"}
    script = f"""
import os
from mpirl.mpi.launcher import launcher_rank
os.environ |= {older} if launcher_rank() else {{}}
from runs import tiny
for alg in ("sac", "xqc", "her", "ppo", "trpo"):
    for kernels in ("auto", "torch"):
        tiny(f"{tmp_path}/{{alg}}-{{kernels}}", alg, kernels=kernels, hidden=83)
"""
    result = mpirun(2, "-c", script)
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr


def test_without_torchs_private_parts_updates_run_eagerly_to_the_same_bits(
    tmp_path, capsys, monkeypatch, kernel_calls
):
    tiny(tmp_path / "captured", "sac")
    assert kernel_calls.pop("replays")
    monkeypatch.delattr(torch._C, "_VariableFunctions")
    monkeypatch.setattr(capture, "missing_for_capture", missing_for_capture.__wrapped__)
    tiny(tmp_path / "eager", "sac")
    assert not kernel_calls["replays"]
    assert "torch has no torch._C._VariableFunctions" in capsys.readouterr().out
    np.testing.assert_array_equal(*(weights(tmp_path / n) for n in ("captured", "eager")))


def test_without_the_extension_torch_trains_to_the_same_weights(tmp_path, capsys):
    hide = "import sys; sys.modules['mpirl.accel._native'] = None"
    run = "import runpy; runpy.run_module('mpirl.run', run_name='__main__')"
    flags = tiny_command(tmp_path / "torch", alg="sac")[2:]
    command = [sys.executable, "-c", f"{hide}; {run}", *flags]
    assert "kernels torch" in subprocess.check_output(command, env=child_environment(), text=True)
    tiny(tmp_path / "kernels", "sac")
    assert re.search("kernels (avx|neon)", capsys.readouterr().out)
    np.testing.assert_allclose(*(weights(tmp_path / n) for n in ("torch", "kernels")), atol=1e-5)
