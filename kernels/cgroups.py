"""The control groups that limit a process, in version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

THIS_PROCESS = Path("/proc/self")


def cgroup_folders(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's cgroup and of those above it, as far as they are mounted."""
    paths = {}
    for line in read_lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)
    for line in read_lines(process / "mountinfo"):
        _, _, _, root, mount_point, *_, filesystem, _, options = line.split(" ")
        if filesystem in paths and (filesystem == "cgroup2" or controller in options.split(",")):
            # In a container, the mount may start part of the way down the tree.
            own = paths[filesystem]
            below_root = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, level) for level in (below_root, *below_root.parents))


def read_numbers(cgroup: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist. "max" and -1, which mean no limit, are left out."""
    words = [word for name in names for line in read_lines(cgroup / name) for word in line.split()]
    return [int(word) for word in words if word.isdigit()]


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
