"""The response cache: an append-only log of JSON Lines records, keyed by a hash of the request."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypedDict

from kgc_ray.llm.schemas import find_wordless_field
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.storage import Directory, check_format_version

FORMAT_VERSION = 1
_MANIFEST = "store.json"


class Record(TypedDict):
    """The stored result of one LLM call. Its keys are part of the cache format."""

    key: str
    value: str | None  # the validated response as JSON, or None after an error
    error: str | None
    bad_reply: str | None  # the model's invalid output; None if it was valid or the server failed
    prompt_tokens: int
    reply_tokens: int


@dataclass
class ResponseCache:
    """By cache key: the first valid response, the last error, and the number of invalid responses."""

    values: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    invalid_counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> "ResponseCache":
        """Return a cache that holds `records`."""
        cache = cls()
        cache.add(records)
        return cache

    def add(self, records: Iterable[Record]) -> None:
        """Add `records`. A cached response with no words is ignored, so that its prompt is requested again."""
        for record in records:
            if record["value"] is None:
                self.errors[record["key"]] = record["error"] or ""
                self.invalid_counts[record["key"]] += record["bad_reply"] is not None
            elif not find_wordless_field(json.loads(record["value"])):
                self.values.setdefault(record["key"], record["value"])

    def clear(self) -> None:
        """Remove every record."""
        self.values, self.errors, self.invalid_counts = {}, {}, Counter()


class CacheKeyBuilder:
    """Hashes the model, the temperature, the schema and a prompt. Existing caches depend on the exact form.

    `max_tokens` is excluded: it does not affect a complete response, so raising it must not invalidate the cache. The
    server is excluded because `CacheScope` gives each one a separate directory.
    """

    def __init__(self, llm: LlmConfig, schema: dict[str, Any]) -> None:
        scope = [llm.model, llm.settings.temperature, schema]
        self._scope = json.dumps(scope, sort_keys=True).encode()

    def __call__(self, prompt: str) -> str:
        """Return the cache key of `prompt`."""
        return hashlib.sha256(self._scope + prompt.encode()).hexdigest()[:32]


def encode_records(records: Iterable[Record]) -> bytes:
    """Return `records` as JSON Lines."""
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def initialize_cache(directory: Directory) -> None:
    """Write the cache's manifest to `directory`, unless it has one."""
    if not directory.has_file(_MANIFEST):
        directory.write_json(_MANIFEST, {"format_version": FORMAT_VERSION})


def list_cache_files(directory: Directory) -> list[str]:
    """Return the relative paths of the files in a cache. Raises `StorageError` if its format is newer than ours."""
    file_names = directory.list_files()
    if _MANIFEST in file_names:
        check_format_version(directory, directory.read_json(_MANIFEST), FORMAT_VERSION)
    return file_names


def read_records(directory: Directory) -> Iterable[Record]:
    """Return every record below `directory`, from any server."""
    return read_record_files(directory, list_cache_files(directory))


def read_record_files(directory: Directory, file_names: list[str]) -> Iterable[Record]:
    """Yield the records of the `.jsonl` files among `file_names`, which are relative to `directory`."""
    for content in directory.read_files([name for name in file_names if name.endswith(".jsonl")]):
        for line in content.splitlines():
            try:
                yield json.loads(line)
            except ValueError:
                continue  # truncated by a killed process, so its prompt is requested again
