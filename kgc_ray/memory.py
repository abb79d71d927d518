"""The memory limits of this process, and control of how much freed memory glibc's allocator keeps.

With another C library the allocator functions do nothing.
"""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from kgc_ray.process_settings import share_across_threads

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# The parameter ids of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1  # bounds the free bytes kept at the top of the heap
_M_TOP_PAD = -2  # extra bytes requested when the heap grows, and kept when it is trimmed
_M_MMAP_THRESHOLD = -3  # bounds the allocations that the heap serves; larger ones are mapped separately
# A thread's heaps are 2**26 bytes each, and with a smaller top pad are unmapped as they empty.
_RETAINING_PARAMETERS = {_M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 2**26, _M_MMAP_THRESHOLD: 2**27}
# glibc has no getter. These are the values that its dynamic thresholds reach in a process that frees large arrays.
_DEFAULT_PARAMETERS = {_M_TRIM_THRESHOLD: 2**26, _M_TOP_PAD: 2**17, _M_MMAP_THRESHOLD: 2**25}
_MAX_SURPLUS_BYTES = 2**30  # growth of the resident set between two trims, while batches run
_MAX_RETAINED_BYTES = 2**27  # growth of the resident set that a finished call may leave untrimmed
_resident_bytes_after_trim = 0
# The limit files of cgroup v2 and v1.
_CGROUP_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def get_memory_limit() -> int:
    """Return the bytes of physical memory of this machine, or the limit of its container if that is lower."""
    limits = [path.read_text().strip() for path in _CGROUP_LIMIT_PATHS if path.exists()]
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.isdigit())])


def get_allocatable_bytes() -> int:
    """Return the bytes by which this process can grow within `get_memory_limit` and its resource limits."""
    usage = psutil.Process().memory_info()
    headrooms = [get_memory_limit() - usage.rss]
    if sys.platform == "linux":
        for limit_id, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := psutil.Process().rlimit(limit_id)[0]) != psutil.RLIM_INFINITY:
                headrooms.append(limit - used_bytes)
    return int(min(headrooms))


@share_across_threads
@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Within the block, reuse freed arrays. By default they are unmapped, and faulted in again at every step."""
    _set_allocator_parameters(_RETAINING_PARAMETERS)
    try:
        yield
    finally:
        _set_allocator_parameters(_DEFAULT_PARAMETERS)


@share_across_threads
@contextmanager
def trim_heap_on_exit() -> Iterator[None]:
    """After the block, return freed memory to the operating system if the process grew by `_MAX_RETAINED_BYTES`."""
    initial_bytes = _get_resident_bytes()
    try:
        yield
    finally:
        if _LIBC and _get_resident_bytes() > initial_bytes + _MAX_RETAINED_BYTES:
            _LIBC.malloc_trim(0)


def release_surplus_memory() -> None:
    """Trim the heaps between batches, which otherwise only grow: small results fragment the freed large arrays."""
    global _resident_bytes_after_trim
    if not _LIBC:
        return
    resident_bytes = _get_resident_bytes()
    if resident_bytes > _resident_bytes_after_trim + _MAX_SURPLUS_BYTES:
        _LIBC.malloc_trim(0)
        _resident_bytes_after_trim = _get_resident_bytes() + _MAX_SURPLUS_BYTES  # the next batch regrows the heap
    _resident_bytes_after_trim = min(_resident_bytes_after_trim, resident_bytes)


def _get_resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _set_allocator_parameters(parameters: dict[int, int]) -> None:
    if _LIBC:
        for parameter, value in parameters.items():
            _LIBC.mallopt(parameter, value)
