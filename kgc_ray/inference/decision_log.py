"""A log of review decisions that several servers share through a directory."""

import random
import threading
import time
import uuid
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel, TypeAdapter, ValidationError

from kgc_ray.errors import InputError
from kgc_ray.settings import format_validation_error
from kgc_ray.storage import Directory

UNDECIDED = "undecided"  # the verdict that withdraws an earlier decision
_TIMESTAMP_DIGITS = 20  # length of the zero-padded nanosecond timestamp that starts a file name
_MAX_BACKOFF_SECONDS = 0.2  # upper bound of the random delay after two writers have collided


class Record(Protocol):
    """A pydantic model whose `key` identifies what it decides."""

    @property
    def key(self) -> Hashable: ...

    def model_dump(self) -> dict[str, Any]: ...


class _Authorship(BaseModel):
    reviewer: str | None = None


@dataclass(frozen=True)
class LogEntry[R]:
    """A stored decision."""

    record: R
    revision: str  # the file name; a later decision has a greater one
    reviewer: str | None  # the identifier that the deciding client gave


class DecisionLog[R: Record]:
    """A thread-safe log with one file per decision, so that writers on several machines lose nothing.

    Attributes:
        entries: The latest entry of each key, oldest first, without withdrawn ones. It is replaced by a new
            dictionary whenever the stored files change.
        records: The records of `entries`, replaced likewise.
        verdict_field: The field of a record that is `UNDECIDED` in a withdrawal.
    """

    def __init__(self, directory: Directory, suffix: str, adapter: TypeAdapter[R], verdict_field: str) -> None:
        self.entries: dict[Hashable, LogEntry[R]] = {}
        self.records: list[R] = []
        self.verdict_field = verdict_field
        self._directory = directory
        self._suffix = suffix
        self._adapter = adapter
        self._entries_by_file: dict[str, LogEntry[R]] = {}
        self._lock = threading.RLock()
        self.refresh()

    def get_verdict(self, record: R) -> str:
        """Return the value of `verdict_field` in `record`."""
        return str(getattr(record, self.verdict_field))

    def refresh(self) -> None:
        """Update `entries` from the directory, reading only the files that are new."""
        with self._lock:
            names = self._list_files()
            if names == list(self._entries_by_file):
                return
            new_names = [name for name in names if name not in self._entries_by_file]
            try:
                new_entries = list(map(self._parse_entry, new_names, self._directory.read_files(new_names)))
            except FileNotFoundError:
                if self._list_files() == names:
                    raise
                self.refresh()  # `compare_and_append` has deleted a listed file
                return
            parsed = self._entries_by_file | dict(zip(new_names, new_entries, strict=True))
            self._entries_by_file = {name: parsed[name] for name in names}
            entries: dict[Hashable, LogEntry[R]] = {}
            for entry in self._entries_by_file.values():
                entries.pop(entry.record.key, None)  # moves the key to the end
                if self.get_verdict(entry.record) != UNDECIDED:
                    entries[entry.record.key] = entry
            self.entries, self.records = entries, [entry.record for entry in entries.values()]

    def find_latest(self, keys: Collection[Hashable]) -> LogEntry[R] | None:
        """Return the latest of the entries with one of `keys`, or None."""
        return max(filter(None, map(self.entries.get, keys)), key=lambda entry: entry.revision, default=None)

    def append(self, records: Sequence[R]) -> None:
        """Store `records` in order, after all that are stored already."""
        with self._lock:
            self.refresh()
            self._write_files([record.model_dump() for record in records])

    def compare_and_append(
        self, record: R, keys: Collection[Hashable], expected_revision: str, reviewer: str | None = None
    ) -> bool:
        """Replace the entries of `keys` by `record`, if the latest has `expected_revision`, which is "" for none.

        Object stores have no locks, so a writer lists the directory again after it has written. Of two concurrent
        writers, at least one then sees the other's file, deletes its own and compares again.

        Returns:
            Whether `record` was stored.
        """
        with self._lock:
            while True:
                self.refresh()
                latest = self.find_latest(keys)
                if (latest.revision if latest else "") != expected_revision:
                    return False
                withdrawals = [
                    self.entries[key].record.model_dump() | {self.verdict_field: UNDECIDED}
                    for key in keys
                    if key != record.key and key in self.entries
                ]
                previous_names = set(self._entries_by_file)
                written_names = self._write_files([record.model_dump() | {"reviewer": reviewer}, *withdrawals])
                concurrent_names = self._entries_by_file.keys() - previous_names - set(written_names)
                if not any(self._entries_by_file[name].record.key in keys for name in concurrent_names):
                    return True
                for name in written_names:
                    self._directory.delete_file(name)
                time.sleep(random.SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS))

    def copy_to(self, target: "DecisionLog[R]") -> None:
        """Copy the files that `target` lacks."""
        for name in self._entries_by_file.keys() - target._entries_by_file.keys():
            target._directory.write_bytes(name, self._directory.read_bytes(name))

    def _list_files(self) -> list[str]:
        return [name for name in self._directory.list_files() if name.endswith(self._suffix)]

    def _write_files(self, contents: Sequence[dict[str, Any]]) -> list[str]:
        # Another machine's clock may be ahead, and a later decision must still sort last.
        prefixes = (name[:_TIMESTAMP_DIGITS] for name in self._entries_by_file)
        first_timestamp = max([time.time_ns(), *(int(prefix) + 1 for prefix in prefixes if prefix.isdigit())])
        names = []
        for timestamp, content in enumerate(contents, first_timestamp):
            names.append(f"{timestamp:0{_TIMESTAMP_DIGITS}}-{uuid.uuid4().hex[:8]}{self._suffix}")
            self._directory.write_json(names[-1], content)
        self.refresh()
        return names

    def _parse_entry(self, name: str, content: bytes) -> LogEntry[R]:
        try:
            return LogEntry(
                self._adapter.validate_json(content), name, _Authorship.model_validate_json(content).reviewer
            )
        except ValidationError as error:
            raise InputError(
                f"{self._directory}/{name} is not a valid decision ({format_validation_error(error)}). Remove it."
            ) from None
