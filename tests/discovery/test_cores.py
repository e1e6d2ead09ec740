"""A container's CPU quota bounds the threads that aioze starts."""

import os

import pytest

from aioze import _cores

pytestmark = pytest.mark.once

CGROUP_V1 = "5:memory:/x\n4:cpu,cpuacct:/docker/1\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b:c\n", {"a/cpu.max": "300 100", "a/b:c/cpu.max": "500 100"}, 3),
        ("0::/a/b:c\n", {"a/cpu.max": "max 100", "a/b:c/cpu.max": "500 100"}, 5),
        ("0::/a\n", {"b/cpu.max": "100 100"}, 16),
        (CGROUP_V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (CGROUP_V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_tightest_quota_around_the_process_counts(
    monkeypatch, tmp_path, membership, files, cores
):
    for name, text in {"membership": membership, **files}.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    monkeypatch.setattr(_cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(_cores, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert _cores.usable_cores() == cores
