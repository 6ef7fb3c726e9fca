import math

import pytest

from mpirl.mpi.cgroups import cpu_quota
from mpirl.mpi.cores import core_share


@pytest.mark.parametrize(
    ("node", "quota", "share"),
    [
        ([{0, 1}] * 8, math.inf, 0.25),
        ([set(range(6))] * 3, math.inf, 2),
        ([{0, 1, 2}, {3}], math.inf, 3),
        ([{0, 1}, {0, 1}, {2, 3}], math.inf, 1),
        ([set(range(64))] * 2, 4, 2),
    ],
)
def test_core_share(node, quota, share):
    assert core_share(node[0], node, quota) == share


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("3:cpu:/docker/x", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_cpu_quota(tmp_path, membership, files, quota):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path / "membership", tmp_path) == quota
