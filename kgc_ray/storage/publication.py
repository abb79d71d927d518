"""Replacing a whole directory atomically, where only single files can be replaced atomically.

The new files are first stored in a staging directory inside the target, followed by a journal. Replacing the target's
marker file, such as a model's manifest, is the commit. The other files are then installed and the staging directory is
deleted. Until then readers use the staging directory, so a writer may be killed at any point. A first publication has
no old files to protect, and installs the marker last.

The functions that write expect the caller to be the directory's only writer.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kgc_ray.errors import KgcError, StorageError
from kgc_ray.storage.local_files import TEMPORARY_PREFIX, flush_path, link_or_copy, translate_disk_full

if TYPE_CHECKING:
    from kgc_ray.storage.directory import Directory

_STAGING_PREFIX = f"{TEMPORARY_PREFIX}staging-"
_JOURNAL = f"{TEMPORARY_PREFIX}journal.json"  # lists the files that the target held before
_MAX_READ_ATTEMPTS = 5  # bounds the retries of a reader whose directory keeps changing; a replacement costs up to two
_MAX_SERVER_COPY_BYTES = 5 * 10**9  # the largest object that S3 copies in one request


@contextmanager
def publish_directory(target: Directory, marker: str) -> Iterator[Path]:
    """Yield an empty local directory. If the block succeeds, its files, `marker` among them, replace `target`'s."""
    target.check_leases()
    if target.is_local and not os.path.lexists(target.path):
        with _create_by_rename(Path(target.path)) as content_directory:
            yield content_directory
    else:
        recover_publication(target, marker)
        previous_names = target.list_files()
        staging = target / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
        try:
            with _stage_files(staging) as content_directory:
                yield content_directory
            staging.write_json(_JOURNAL, previous_names)
            if marker in previous_names:
                _install_file(staging, target, marker)
            _install_files(staging, target, marker)
        except BaseException:
            with suppress(OSError, KgcError):  # the next writer recovers otherwise
                recover_publication(target, marker)
            raise
        _delete_staging(staging)
        for entry in target.list_entries():
            if entry.is_file and entry.base_name.startswith(TEMPORARY_PREFIX):  # left by a killed run
                target.delete_file(entry.base_name)
    if target.is_local:
        _delete_abandoned_siblings(Path(target.path))


def recover_publication(target: Directory, marker: str) -> None:
    """Complete an interrupted publication to `target` if it was committed, and discard it otherwise."""
    for name in _list_staging_names(target):
        staging = target / name
        if _is_committed(staging, _read_marker(target, marker), marker):
            _install_files(staging, target, marker)
        elif staging.has_file(_JOURNAL) and not target.has_file(marker):
            _delete_files(target, set(staging.list_files()))
        _delete_staging(staging)


def read_published[T](target: Directory, marker: str, read: Callable[[Directory], T]) -> T:
    """Return `read(directory)`, where `directory` held one whole version of `target` throughout the call.

    `read` is called again if a writer changed the version meanwhile.
    """
    for _ in range(_MAX_READ_ATTEMPTS):
        version = _get_version(target, marker)
        _, staging_name = version
        try:
            result = read(target / staging_name if staging_name else target)
        except Exception:
            if _get_version(target, marker) == version:
                raise
        else:
            if _get_version(target, marker) == version:
                return result
    raise StorageError(f"{target} changed during each of {_MAX_READ_ATTEMPTS} attempts to read it. Try again.")


def _get_version(target: Directory, marker: str) -> tuple[bytes | None, str | None]:
    """Return the marker's content, and the name of the committed staging directory if there is one."""
    content = _read_marker(target, marker)
    names = _list_staging_names(target) if content else []
    return content, next((name for name in names if _is_committed(target / name, content, marker)), None)


def _is_committed(staging: Directory, marker_content: bytes | None, marker: str) -> bool:
    return marker_content is not None and staging.has_file(_JOURNAL) and _read_marker(staging, marker) == marker_content


def _read_marker(directory: Directory, marker: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return directory.read_bytes(marker) if directory.has_file(marker) else None
    return None


def _list_staging_names(target: Directory) -> list[str]:
    return [entry.base_name for entry in target.list_entries() if entry.base_name.startswith(_STAGING_PREFIX)]


@contextmanager
def _create_by_rename(target: Path) -> Iterator[Path]:
    with translate_disk_full(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=_get_sibling_prefix(target)) as temporary_directory:
            content_directory = Path(temporary_directory, "new")
            content_directory.mkdir()
            yield content_directory
            _flush_tree(content_directory)
            content_directory.rename(target)


def _get_sibling_prefix(target: Path) -> str:
    return f"{TEMPORARY_PREFIX}{target.name}.whole-"


def _delete_abandoned_siblings(target: Path) -> None:
    with suppress(OSError):  # the parent of a mount point may be unreadable
        for path in target.parent.iterdir():
            if path.name.startswith(_get_sibling_prefix(target)):
                shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _stage_files(staging: Directory) -> Iterator[Path]:
    if staging.is_local:
        with translate_disk_full(Path(staging.path).parent):
            content_directory = Path(staging.path)
            content_directory.mkdir()
            yield content_directory
            _flush_tree(content_directory)
        return
    with translate_disk_full(tempfile.gettempdir()), tempfile.TemporaryDirectory() as temporary_directory:
        yield Path(temporary_directory)
        for name in type(staging)(temporary_directory).list_files():
            staging.upload_file(Path(temporary_directory, name), name)


def _flush_tree(directory: Path) -> None:
    for path in [*directory.rglob("*"), directory]:
        flush_path(path)


def _install_files(staging: Directory, target: Directory, marker: str) -> None:
    """Make the files of `target` those of `staging`. Idempotent."""
    names = staging.list_files()
    obsolete_names = set(staging.read_json(_JOURNAL)) - set(names)
    if target.is_local:
        for parent in {parent for name in [*names, *target.list_files()] for parent in Path(name).parents}:
            if Path(target.path, parent).is_symlink():  # the directory that it points to may be another model's
                Path(target.path, parent).unlink()
    _delete_files(target, obsolete_names)
    for name in sorted(names, key=lambda name: name == marker):
        _install_file(staging, target, name)


def _install_file(staging: Directory, target: Directory, name: str) -> None:
    """Always copies from `staging`, which a writer that takes over the lease deletes: a stale writer then fails."""
    source_path, target_path = f"{staging.path}/{name}", f"{target.path}/{name}"
    target.check_leases()
    if target.is_local:
        with translate_disk_full(target):
            link_or_copy(Path(source_path), Path(target_path))
    elif (target.filesystem.get_file_info(source_path).size or 0) <= _MAX_SERVER_COPY_BYTES:
        target.filesystem.copy_file(source_path, target_path)
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            target.upload_file(staging.download_file(name, Path(temporary_directory)), name)


def _delete_files(target: Directory, names: set[str]) -> None:
    """Delete those of `names` that `target` lists, and then the subdirectories that this leaves empty."""
    existing_names = set(target.list_files())
    for name in sorted(names & existing_names):
        target.delete_file(name)
    parents = {parent for name in names if not name.startswith("/") for parent in Path(name).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        if target.is_local and ".." not in parent.parts:
            with suppress(OSError):  # not empty, or already deleted
                Path(target.path, parent).rmdir()


def _delete_staging(staging: Directory) -> None:
    staging.delete_file(_JOURNAL)  # first, so that no reader uses a partly deleted directory
    staging.delete_tree()
