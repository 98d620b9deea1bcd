"""What a process knows without torch: its rank, and what this machine allows it in host memory and file locks."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For cgroup v2 and v1: the files with the limit and the usage, and the prefix of the page cache in memory.stat.
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def is_first_rank() -> bool:
    """Read from the launcher's environment, so it holds before there is a process group."""
    return os.environ.get("RANK", "0") == "0"


def available_host_memory(root: Path = Path("/")) -> float:
    """The bytes that this job may still take. The kernel's own figure ignores a container's or Slurm's limit."""
    return min(psutil.virtual_memory().available, min(_room_in_cgroups(root), default=math.inf))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Slurm limits the job, which lies several levels above the task's own cgroup. So every level counts."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, prefix = _V1 if controllers else _V2
        own = Path(name.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # A container hides the upper levels, and "max" is no limit.
                room = int((folder / limit).read_text())
                with suppress(OSError):
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    reclaimable = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    room -= int((folder / usage).read_text()) - reclaimable
                yield max(room, 0)


def supports_locks(folder: Path) -> bool:
    """Some Lustre and NFS mounts refuse `flock`. A lock file in its place would outlive a job that is killed."""
    try:
        import fcntl
    except ImportError:  # Windows has locks of its own.
        return True
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
