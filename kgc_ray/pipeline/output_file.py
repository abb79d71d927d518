"""The file that a command's --out names. Only unmodified output is overwritten without a backup."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from kgc_ray.errors import SettingsError
from kgc_ray.pipeline.runs import resolve_persistent_file
from kgc_ray.progress import log

_MAX_CHECKSUMS = 8  # versions of one file that are remembered, for interrupted and concurrent writes
_HEADER_BYTES = 2**16  # read from the start of a file to recognize its columns
# Scored facts and answers, JSON predictions, entity vectors, and a report's title. Any separator may stand between.
_OUTPUT_HEADER = re.compile(
    rb'\bprobability\b.*\bknown\b|^\{"answers":|\bid\b.*\bname\b.*\b(vector|v0)\b|kgc-ray report</title>'
)


class OutputFile:
    """A local or remote output path. Create it before the work, so that a wrong `location` is rejected at once.

    Raises `SettingsError` if `location` is a directory, or a file that is no command's output.
    """

    def __init__(self, location: str) -> None:
        self._directory, self.name = resolve_persistent_file(location)
        self._checksums_name = f".{self.name}.kgc-checksums"
        self.path = (self._directory / self.name).path  # without an address's scheme and options
        info = self._directory.filesystem.get_file_info(self.path)
        if info.type == fs.FileType.Directory:
            raise SettingsError(f"--out {self} is a directory. Give the path of a file.")
        if info.is_file and info.size and not self._read_checksums():
            with self._download_content() as path:
                if not _has_output_header(path):
                    raise SettingsError(
                        f"--out {self} exists and is not the output of a kgc command, so kgc does not overwrite it. "
                        "Choose another --out, or move or delete that file."
                    )

    def __str__(self) -> str:
        return str(self._directory / self.name)

    @contextmanager
    def open_for_writing(self) -> Iterator[Path]:
        """Yield a local path to write, which replaces the file if the block succeeds.

        Existing content without a recorded checksum, such as a reviewer's edits, is first copied to a `.bak` file.
        """
        with self._directory.write_atomically(self.name) as path:
            yield path
            checksums = [_compute_checksum(path), *self._read_checksums()]
            if self._directory.has_file(self.name):
                self._back_up_if_modified(checksums)
            recent = list(dict.fromkeys(checksums))[:_MAX_CHECKSUMS]
            self._directory.write_bytes(self._checksums_name, "".join(f"{checksum}\n" for checksum in recent).encode())

    def _back_up_if_modified(self, checksums: list[str]) -> None:
        with self._download_content() as path:
            if not path.stat().st_size or (checksum := _compute_checksum(path)) in checksums:
                return
            backup_name = f"{self.name}.{checksum[:12]}.bak"
            with self._directory.write_atomically(backup_name) as backup_path:
                shutil.copy(path, backup_path)
        log.warning(f"{self} may have been edited. Its previous content is in {self._directory / backup_name}.")

    def _read_checksums(self) -> list[str]:
        if not self._directory.has_file(self._checksums_name):
            return []
        return self._directory.read_bytes(self._checksums_name).decode(errors="replace").split()

    @contextmanager
    def _download_content(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield self._directory.download_file(self.name, Path(temporary_directory))


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_output_header(path: Path) -> bool:
    """Whether a file without recorded checksums may be output. N-Triples have no header, so any of them may be."""
    suffix = path.suffix.lower()
    if suffix == ".nt":
        return True
    if suffix == ".parquet":
        try:
            header = ",".join(pq.read_schema(path).names).encode()
        except pa.ArrowException:
            return False
    else:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES) if suffix in (".html", ".htm") else file.readline(_HEADER_BYTES)
    return bool(_OUTPUT_HEADER.search(header.replace(b"\0", b"")))  # a spreadsheet may save UTF-16
