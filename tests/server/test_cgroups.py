"""Memory limits of nested cgroups, on a file tree in the kernel's formats."""

import pytest

from siamfast_server.resources.cgroups import read_memory_limits

V1_UNLIMITED = 9223372036854771712
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"


@pytest.mark.parametrize(
    ("membership", "mount_root", "file_system", "files"),
    [
        ("0::/a/b", "/", V2, {"a/b/memory.max": 1000, "a/memory.max": "max"}),
        ("0::/a/b", "/", V2, {"a/b/memory.max": 5000, "a/memory.max": 1000, "c/memory.max": 1}),
        ("0::/", "/", V2, {"memory.max": 1000}),
        (
            "5:cpu:/c\n4:memory:/a/b\n0::/",
            "/",
            V1,
            {"a/b/memory.limit_in_bytes": V1_UNLIMITED, "a/memory.limit_in_bytes": 1000},
        ),
        ("4:memory:/docker/a/b", "/docker/a", V1, {"b/memory.limit_in_bytes": 1000}),
        ("4:memory:/", "/docker/a", V1, {"memory.limit_in_bytes": 1000}),
        ("4:memory:/pod/a", "/pod/a", V1, {"memory.stat": "rss 1\nhierarchical_memory_limit 1000"}),
    ],
)
def test_lowest_limit_is_found(tmp_path, membership, mount_root, file_system, files):
    mount_point = tmp_path / "mount"
    for name, value in files.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"2 1 0:36 {mount_root} {mount_point} rw,relatime shared:4 - {file_system}\n"
    )
    assert min(read_memory_limits(tmp_path)) == 1000


def test_host_without_cgroups_has_no_limit(tmp_path):
    assert read_memory_limits(tmp_path) == []
