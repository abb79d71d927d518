"""Atomic writes of single files on a local disk."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from kgc_ray.errors import StorageError

TEMPORARY_PREFIX = ".kgc-draft-"


def get_cache_directory() -> Path:
    """Return the directory of cached downloads and measurements: `KGC_CACHE`, or the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kgc-ray"
    return Path(os.environ.get("KGC_CACHE") or default)


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which atomically replaces `target` if the block succeeds."""
    temporary_path = target.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}.{target.name}")
    with translate_disk_full(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            flush_path(temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def translate_disk_full(location: object) -> Iterator[None]:
    """Raise `StorageError`, naming `location`, for any library's exception that reports a full disk."""
    try:
        yield
    except Exception as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise StorageError(
                f"The disk is full at {location}. Free some space, and run this again to resume."
            ) from None
        raise


def link_or_copy(source: Path, target: Path) -> None:
    """Atomically replace `target` with a hard link to `source`, or with a copy on a file system that has no links."""
    temporary_path = source.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}")
    try:
        os.link(source, temporary_path)
    except OSError:
        shutil.copy(source, temporary_path)
        flush_path(temporary_path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path.replace(target)
    flush_path(target.parent)


def flush_path(path: Path) -> None:
    """Write the file or directory `path` through to the disk."""
    with suppress(OSError) if path.is_dir() else nullcontext():  # some file systems cannot sync a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
