from types import SimpleNamespace

import psutil
import pytest

from headrace.bridge.errors import ModelError
from headrace.engine.host_memory import free_memory_bytes, memory_limit_bytes
from headrace.engine.worker.memory import count_blocks

GIB = 1 << 30
HOST_FREE = 10_000
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def free_bytes(tmp_path, monkeypatch):
    """Free memory as seen through a made-up /proc/self and cgroup tree."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_FREE, total=2 * HOST_FREE))

    def free_bytes(version, own, cgroups, mount_root="/"):
        mount = tmp_path / "memory"
        filesystem = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
        (tmp_path / "cgroup").write_text(f"0::{own}\n" if version == 2 else f"5:cpu:/x\n4:memory:{own}\n0::/y\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 20 0:25 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu\n"
            f"31 20 0:26 {mount_root} {mount} rw,nosuid shared:9 - {filesystem}\n"
        )
        for path, files in cgroups.items():
            (mount / path).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (mount / path / f"memory.{name}").write_text(f"{content}\n")
        return free_memory_bytes(tmp_path)

    return free_bytes


def test_without_a_limit_the_host_decides(free_bytes, tmp_path):
    assert free_memory_bytes(tmp_path / "no-proc") == HOST_FREE
    assert free_bytes(2, "/app", {"app": {"max": "max", "current": 500}}) == HOST_FREE
    assert free_bytes(1, "/app", {"app": {"limit_in_bytes": V1_UNLIMITED}}) == HOST_FREE


def test_page_cache_counts_as_free_but_shared_memory_does_not(free_bytes):
    stat = "anon 100\nfile 800\nshmem 300\nactive_file 200\ninactive_file 300"
    assert free_bytes(2, "/", {".": {"max": 1000, "current": 900, "stat": stat}}) == 600


def test_version_1_counts_the_page_cache_of_the_whole_subtree(free_bytes):
    stat = "active_file 1\ninactive_file 2\ntotal_active_file 200\ntotal_inactive_file 300"
    assert free_bytes(1, "/app", {"app": {"limit_in_bytes": 1000, "usage_in_bytes": 900, "stat": stat}}) == 600


def test_the_tightest_of_nested_cgroups_decides(free_bytes, tmp_path):
    cgroups = {
        "pod": {"max": 3000, "current": 2800},
        "pod/app": {"max": 1000, "current": 100},
        "pod/app/worker": {"max": "max", "current": 50},
        "other": {"max": 1, "current": 0},
    }
    assert free_bytes(2, "/pod/app/worker", cgroups) == 200
    assert memory_limit_bytes(tmp_path) == 1000


def test_a_container_may_mount_only_its_own_part_of_the_tree(free_bytes):
    cgroups = {".": {"limit_in_bytes": 5000, "usage_in_bytes": 0}, "app": {"limit_in_bytes": 700, "usage_in_bytes": 0}}
    assert free_bytes(1, "/docker/abc/app", cgroups, mount_root="/docker/abc") == 700


def test_version_1_reports_a_limit_from_above_the_mount(free_bytes):
    files = {"limit_in_bytes": V1_UNLIMITED, "usage_in_bytes": 100, "stat": "hierarchical_memory_limit 900"}
    assert free_bytes(1, "/pod/abc", {".": files}, mount_root="/pod/abc") == 800


def test_a_cgroup_over_its_limit_has_nothing_free(free_bytes):
    assert free_bytes(2, "/", {".": {"max": 1000, "current": 1200}}) == 0


def test_this_machine_has_some_but_not_all_of_its_memory_free():
    assert 0 < free_memory_bytes() < psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("kv_cache_bytes", "free", "expected"),
    [(None, 64 * GIB, 4096), (None, 2 * GIB, 512), (8 * GIB, GIB, 8192), (2**61, GIB, 2**27)],
)
def test_pool_size(kv_cache_bytes, free, expected):
    assert count_blocks(1 << 20, kv_cache_bytes, free) == expected


@pytest.mark.parametrize(("kv_cache_bytes", "cause"), [(999, "kv_cache_bytes is 999"), (None, "free memory is 999")])
def test_a_pool_without_room_for_one_block_is_refused(kv_cache_bytes, cause):
    with pytest.raises(ModelError, match=f"{cause}.* takes 1000 bytes"):
        count_blocks(1000, kv_cache_bytes, 3999)
