"""The memory limit of this process's container, from Linux control groups."""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# By the controller's name in the membership file, which is also its subdirectory. cgroup v2 has the empty name.
_LIMIT_FILE_NAMES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def get_container_memory_limit() -> float:
    """Return the lowest limit, in bytes, of this process's cgroup and its ancestors, or infinity if none is set."""
    cgroups = _read_cgroups()
    limits = [math.inf]
    for controller, file_name in _LIMIT_FILE_NAMES.items():
        cgroup = PurePosixPath(cgroups.get(controller, "").lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # The file is absent, or holds "max".
                limits.append(int((_CGROUP_ROOT / controller / directory / file_name).read_text()))
    return min(limit for limit in limits if limit > 0)


def _read_cgroups() -> dict[str, str]:
    """Return the path of this process's cgroup, by controller."""
    with suppress(OSError, ValueError):
        rows = [line.split(":", 2) for line in _MEMBERSHIP_FILE.read_text().splitlines()]
        return {controller: path for _, controller, path in rows}
    return {}
