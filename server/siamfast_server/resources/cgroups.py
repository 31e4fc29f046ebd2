"""The memory limits that apply to this process through cgroups v1 and v2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}
_INHERITED_LIMIT_KEY = "hierarchical_memory_limit"
"""In v1's memory.stat. It includes the ancestors that are outside the container's mount."""


def read_memory_limits(process_directory: Path = Path("/proc/self")) -> list[int]:
    """Return the limits, in bytes, of the process's cgroup and of every visible ancestor."""
    limits = []
    with suppress(OSError):
        for directory, file_system in _find_cgroup_directories(process_directory):
            # The file is absent at the root, and holds "max" for no limit.
            with suppress(OSError, ValueError):
                limits.append(int((directory / _LIMIT_FILES[file_system]).read_text()))
            with suppress(OSError, ValueError):
                fields = (directory / "memory.stat").read_text().split()
                limits.append(int(fields[fields.index(_INHERITED_LIMIT_KEY) + 1]))
    return limits


def _find_cgroup_directories(process_directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield each directory from the process's cgroup up to its mount point, with its type."""
    cgroup_paths = {}
    for line in (process_directory / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text(errors="surrogateescape").split("\n"):
        mount, _, details = line.partition(" - ")
        file_system, options = details.partition(" ")[0], details.rpartition(" ")[2].split(",")
        if file_system in cgroup_paths and (file_system == "cgroup2" or "memory" in options):
            root, mount_point = mount.split(" ")[3:5]
            cgroup = cgroup_paths[file_system]
            # A container's mount may start at its own cgroup, and not at the hierarchy's root.
            relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
            for ancestor in (relative, *relative.parents):
                yield Path(mount_point, ancestor), file_system
