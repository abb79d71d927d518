"""`Directory`: one interface to local directories and object store prefixes."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import fs
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from kgc_ray.errors import InputError, StorageError
from kgc_ray.storage.address import Address, parse_address
from kgc_ray.storage.background import write_in_background
from kgc_ray.storage.local_files import TEMPORARY_PREFIX, replace_atomically, translate_disk_full
from kgc_ray.storage.publication import publish_directory

PathLike = str | os.PathLike[str]
SIDECAR_PREFIX = ".kgc-sidecar"  # of the subdirectories that `get_sibling` uses where there can be no sibling
_MAX_CONCURRENT_READS = 32  # bounds the concurrent downloads of `read_files`
_UPLOAD_CHUNK_BYTES = 2**20  # bounds one read of a file that is being uploaded


class Directory:
    """A local path, or an address such as `s3://bucket/runs`."""

    def __init__(self, location: "PathLike | Directory") -> None:
        if isinstance(location, Directory):
            vars(self).update(vars(location))
            return
        location = os.fspath(location)
        self.filesystem: fs.FileSystem = fs.LocalFileSystem()
        self._address: Address | None = None
        # Each raises once its lease is lost. Derived directories inherit them, also in other processes.
        self.lease_checks: tuple[Callable[[], None], ...] = ()
        if "://" in location:
            self.filesystem, location, self._address = parse_address(location)
        self.is_local = isinstance(self.filesystem, fs.LocalFileSystem)
        # Absolute, because workers have their own working directories.
        self.path = os.path.realpath(os.path.expanduser(location or "/")) if self.is_local else location

    def __str__(self) -> str:
        return self._address.format_path(self.path) if self._address and not self.is_local else self.path or "/"

    def __truediv__(self, name: str) -> "Directory":
        return self._with_path(f"{self.path.rstrip('/')}/{name}")

    def get_sibling(self, suffix: str) -> "Directory":
        """Return the directory for data that accompanies this one, such as `MODEL.review` for `suffix=".review"`.

        A bucket's root, a mount point and a directory with a read-only parent have no usable sibling. Their data is
        kept in a hidden subdirectory, which `list_files` omits.
        """
        outer = self._with_path(self.path + suffix)
        inner = self / f"{SIDECAR_PREFIX}{suffix}"
        if "/" not in self.path.rstrip("/"):
            return inner
        if not self.is_local:
            return outer
        if existing := [directory for directory in (inner, outer) if os.path.exists(directory.path)]:
            return existing[0]
        has_usable_parent = not os.path.ismount(self.path) and os.access(os.path.dirname(self.path), os.W_OK)
        return inner if not has_usable_parent and os.access(self.path, os.W_OK) else outer

    def check_leases(self) -> None:
        """Raise a `KgcError` if another run has taken over a lease under which this directory is written."""
        for check_lease in self.lease_checks:
            check_lease()

    def list_ancestors(self) -> list["Directory"]:
        """Return the directories above this one, nearest first, up to `/` or the bucket's root."""
        parts = self.path.split("/")
        return [self._with_path("/".join(parts[:count])) for count in range(len(parts) - 1, 0, -1)]

    def _with_path(self, path: str) -> "Directory":
        directory = Directory(self)
        directory.path = path
        return directory

    def has_file(self, name: str) -> bool:
        """Return whether the file at the relative path `name` exists."""
        return bool(self.filesystem.get_file_info(f"{self.path}/{name}").type == fs.FileType.File)

    def list_files(self) -> list[str]:
        """Return the sorted relative paths of all files below this directory, except temporary and sidecar files."""
        if self.filesystem.get_file_info(self.path).type == fs.FileType.File:
            raise InputError(f"{self} is a file, where a directory is required. Choose another path.")
        if self.is_local:  # lost+found is readable by root alone, so it is not entered
            entries = [entry for entry in self.list_entries() if _is_content(entry.base_name)]
            subdirectories = [self._with_path(entry.path) for entry in entries if entry.type == fs.FileType.Directory]
            entries += [entry for directory in subdirectories for entry in directory.list_entries(recursive=True)]
        else:
            entries = self.list_entries(recursive=True)
        names = (entry.path.removeprefix(self.path).removeprefix("/") for entry in entries if entry.is_file)
        return sorted(filter(_is_content, names))

    def list_entries(self, *, recursive: bool = False) -> list[fs.FileInfo]:
        """Return the files and subdirectories, hidden ones included. A missing directory has none."""
        return list(
            self.filesystem.get_file_info(fs.FileSelector(self.path, recursive=recursive, allow_not_found=True))
        )

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        with self.filesystem.open_input_stream(f"{self.path}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def read_files(self, names: list[str]) -> Iterator[bytes]:
        """Yield the content of each file in `names`, in order. Objects are downloaded concurrently."""
        with ThreadPoolExecutor(1 if self.is_local else _MAX_CONCURRENT_READS) as pool:
            yield from pool.map(self.read_bytes, names)

    def read_json(self, name: str) -> Any:
        """Return the parsed JSON file `name`. Raises `InputError` if it is invalid."""
        try:
            return json.loads(self.read_bytes(name))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self}/{name} is damaged: {error}") from None

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays of the safetensors file `name`, by key. Raises `InputError` if it is invalid."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            try:
                return load_file(self.download_file(name, Path(temporary_directory)))
            except SafetensorError as error:
                raise InputError(f"{self}/{name} is damaged ({error}). Delete it, and run this again.") from None

    @contextmanager
    def write_atomically(self, name: str) -> Iterator[Path]:
        """Yield a local path to write, which atomically replaces the file `name` if the block succeeds."""
        if self.is_local:
            with replace_atomically(Path(self.path, name)) as temporary_path:
                yield temporary_path
            return
        with translate_disk_full(tempfile.gettempdir()), tempfile.TemporaryDirectory() as temporary_directory:
            temporary_path = Path(temporary_directory, Path(name).name)
            yield temporary_path
            self.upload_file(temporary_path, name)

    def upload_file(self, source: Path, name: str) -> None:
        """Copy the local file `source` to the object `name`. Raises `OSError` if it was not stored."""

        def copy_content() -> None:  # not fs.copy_files, which ignores the errors that closing the stream reports
            with (
                source.open("rb") as content,
                self.filesystem.open_output_stream(f"{self.path}/{name}", compression=None) as stream,
            ):
                shutil.copyfileobj(content, stream, _UPLOAD_CHUNK_BYTES)

        self.check_leases()
        # Arrow cannot abort a stream, so a KeyboardInterrupt in this thread would store a truncated object.
        with ThreadPoolExecutor(1) as uploader:
            uploader.submit(copy_content).result()

    def write_bytes(self, name: str, content: bytes) -> None:
        """Atomically replace the file `name` with `content`."""
        with self.write_atomically(name) as temporary_path:
            temporary_path.write_bytes(content)

    def write_json(self, name: str, value: Any) -> None:
        """Atomically replace the file `name` with `value` as JSON."""
        self.write_bytes(name, json.dumps(value, indent=2).encode() + b"\n")

    def write_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        """Atomically replace the file `name` with `arrays` in safetensors format."""
        with self.write_atomically(name) as temporary_path:
            save_file({key: np.ascontiguousarray(array) for key, array in arrays.items()}, temporary_path)

    @contextmanager
    def open_appender(self, suffix: str) -> Iterator[Callable[[bytes], None]]:
        """Yield a function that appends bytes to new files in this directory, whose names end in `suffix`.

        On a local disk the bytes are flushed before the function returns. On an object store they are uploaded in
        the background, by the end of the block.
        """
        if not self.is_local:  # an object cannot be appended to
            with write_in_background(
                lambda content: self.write_bytes(uuid.uuid4().hex + suffix, content)
            ) as enqueue_bytes:
                yield enqueue_bytes
            return
        os.makedirs(self.path, exist_ok=True)
        with translate_disk_full(self), open(f"{self.path}/{uuid.uuid4().hex}{suffix}", "ab") as file:

            def append_bytes(content: bytes) -> None:
                file.write(content)
                file.flush()

            yield append_bytes

    def download_files(self, temporary_directory: Path) -> Path:
        """Return a local path of this directory: its own if it is local, or a copy in `temporary_directory`."""
        if self.is_local:
            return Path(self.path)
        for name in self.list_files():
            self.download_file(name, temporary_directory)
        return temporary_directory

    def download_path(self, temporary_directory: Path) -> Path:
        """Return a local path as `download_files` does, but also accept the address of a single file."""
        file_type = self.filesystem.get_file_info(self.path).type
        if file_type == fs.FileType.NotFound:
            raise InputError(f"There is no file or directory {self}. Check the address.")
        if file_type != fs.FileType.File:
            return self.download_files(temporary_directory)
        parent, _, name = self.path.rpartition("/")
        return self._with_path(parent).download_file(name, temporary_directory)

    def download_file(self, name: str, temporary_directory: Path) -> Path:
        """Return a local path of the file `name`: its own if it is local, or a copy in `temporary_directory`."""
        if self.is_local:
            return Path(self.path, name)
        local_path = temporary_directory / name
        local_path.parent.mkdir(parents=True, exist_ok=True)
        fs.copy_files(f"{self.path}/{name}", str(local_path), source_filesystem=self.filesystem)
        return local_path

    def publish_contents(self, marker: str) -> AbstractContextManager[Path]:
        """Yield a local directory to fill, which then atomically replaces this one. It must hold the file `marker`."""
        return publish_directory(self, marker)

    @contextmanager
    def create_marker(self) -> Iterator[str]:
        """Yield the name of a temporary file, with which another node can check that it shares this directory."""
        name = TEMPORARY_PREFIX + uuid.uuid4().hex
        self.write_bytes(name, b"")
        try:
            yield name
        finally:
            self.filesystem.delete_file(f"{self.path}/{name}")

    def delete_file(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        if self.has_file(name):
            self.check_leases()
            self.filesystem.delete_file(f"{self.path}/{name}")

    def delete_tree(self) -> None:
        """Delete this directory and everything below it, if it exists."""
        self.check_leases()
        if self.is_local:
            shutil.rmtree(self.path, ignore_errors=True)
        elif self.filesystem.get_file_info(self.path).type == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path)


def _is_content(relative_path: str) -> bool:
    parts = relative_path.split("/")
    return parts[0] != "lost+found" and not any(part.startswith((TEMPORARY_PREFIX, SIDECAR_PREFIX)) for part in parts)


def check_format_version(directory: Directory, manifest: Any, max_version: int) -> None:
    """Raise `StorageError` if `manifest`, read from `directory`, has a `format_version` above `max_version`."""
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > max_version:
        raise StorageError(
            f"{directory} has format version {version}; this release reads {max_version}. Upgrade kgc-ray."
        )
