"""The process's memory limit, and the release of freed memory."""

import ctypes
import os
import platform
from contextlib import suppress

from whynext.utils.container import get_container_memory_limit

_BYTES_PER_GIGABYTE = 1e9


def release_memory() -> None:
    """Return freed heap memory to the operating system. glibc would retain gigabytes that no large array can reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_memory_limit_gigabytes() -> float:
    """Return the minimum of the physical memory, the container's limit and this process's resource limits."""
    limits = [get_container_memory_limit()]
    with suppress(ImportError):  # Windows has neither `resource` nor `os.sysconf`.
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        limits += [resource.getrlimit(limit_type)[0] for limit_type in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0) / _BYTES_PER_GIGABYTE
