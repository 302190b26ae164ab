"""Cores and memory, read from mock copies of /proc and /sys."""

import os
import types

import psutil
import pytest

from strata_jax.base import machine

GIB = 1 << 30
V1 = "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n1:name=systemd:/docker/abc\n0::/docker/abc\n"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Eight cores of two threads each, and 32 GiB available. Takes the files of the control groups."""

    def build(cgroup="0::/\n", files=None, mask=range(16)):
        topology = {
            f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}\n"
            for cpu in range(16)
        }
        groups = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in (files or {}).items()}
        for name, text in (topology | groups | {"proc/self/cgroup": cgroup}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)

    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=32 * GIB))
    return build


@pytest.mark.parametrize(("mask", "cores"), [(range(16), 8), ([0, 8], 1), ([0, 1, 9, 10], 3), ([20, 21], 2)])
def test_physical_cores_within_the_mask(system, mask, cores):
    system(mask=mask)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000"}, 2),
        ("0::/\n", {"cpu.max": "20000 100000"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b c\n", {"a/b c/cpu.max": "150000 50000"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ("0::/a\n", {"other/cpu.max": "100000 100000"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": 100000, "cpu/docker/abc/cpu.cfs_period_us": 50000}, 2),
    ],
)
def test_a_cpu_quota(system, cgroup, files, cores):
    system(cgroup, files)
    assert machine.usable_cores() == cores


V2_USE = {
    "memory.current": 5 * GIB,
    "memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
}
V1_USE = {"memory/memory.usage_in_bytes": 5 * GIB, "memory/memory.stat": f"total_inactive_file {GIB}"}


@pytest.mark.parametrize(
    ("cgroup", "files", "gib"),
    [
        ("", {}, 32),
        ("0::/\n", V2_USE | {"memory.max": "max"}, 32),
        ("0::/\n", V2_USE | {"memory.max": 8 * GIB, "memory.high": "max"}, 6),
        ("0::/a\n", V2_USE | {"memory.max": 8 * GIB, "memory.high": 7 * GIB, "a/memory.max": "max"}, 5),
        ("0::/\n", V2_USE | {"memory.high": GIB}, 0),
        (V1, V1_USE | {"memory/memory.limit_in_bytes": 9223372036854771712}, 32),
        (V1, V1_USE | {"memory/memory.limit_in_bytes": 8 * GIB}, 4),
    ],
)
def test_a_memory_limit(system, cgroup, files, gib):
    system(cgroup, files)
    assert machine.available_memory() == gib * GIB


def test_the_pool_follows_the_quota(system, load):
    system(files={"cpu.max": "300000 100000"})
    assert load("llama").effective.cpu_workers == 3
