"""The memory limit under mocked cgroups and SLURM allocations."""

from pathlib import Path

import psutil
import pytest

from lightning_bio import hardware

MEBIBYTE = 2**20
UNLIMITED_V1 = 9223372036854771712


@pytest.fixture(autouse=True)
def cgroup_paths(monkeypatch):
    monkeypatch.setattr(hardware, "_MEMBERSHIP_FILE", Path("membership"))
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", Path("cgroup"))
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 64 * MEBIBYTE}),
        ("0::/job/step", {"job/memory.max": 64 * MEBIBYTE, "job/step/memory.max": "max"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 64 * MEBIBYTE}),
        (
            "5:cpu,cpuacct:/\n4:memory:/job/step\n0::/",
            {
                "memory/job/memory.limit_in_bytes": 64 * MEBIBYTE,
                "memory/job/step/memory.limit_in_bytes": UNLIMITED_V1,
            },
        ),
    ],
)
def test_memory_limit_includes_the_cgroup_and_its_ancestors(membership, limits):
    Path("membership").write_text(membership)
    for name, limit in limits.items():
        path = Path("cgroup", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
    assert hardware.get_memory_limit() == 64 * MEBIBYTE


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MEM_PER_NODE": "64"}, 64 * MEBIBYTE),
        ({"MEM_PER_CPU": "16", "CPUS_ON_NODE": "3"}, 48 * MEBIBYTE),
        ({"MEM_PER_NODE": "0"}, psutil.virtual_memory().total),
    ],
)
def test_memory_limit_includes_the_slurm_allocation(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert hardware.get_memory_limit() == expected
