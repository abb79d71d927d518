"""Requests, validates and retries responses, and the batch stage that does so on each worker."""

import hashlib
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from kgc_ray.llm.backend import Backend, Request, Response, load_backend_class
from kgc_ray.llm.cache import Record, encode_records, read_records
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.settings import format_validation_error
from kgc_ray.stages import BatchStage
from kgc_ray.storage import Directory

_MAX_ERROR_CHARACTERS = 200  # of a validation error in a record
_MAX_INVALID_TEXT_CHARACTERS = 2_000  # of an invalid response in a record
RECORD_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("key", "value", "error", "bad_reply")]
    + [(name, pa.int64()) for name in ("prompt_tokens", "reply_tokens")]
)


class Prompts(Protocol):
    """A sequence of prompts that are built on demand, and the type of their responses."""

    response_type: type[BaseModel]

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> str: ...

    def find_error(self, index: int, response: Any) -> str | None:
        """Return why the schema-valid `response` to the prompt at `index` is invalid, or None if it is valid."""
        return None


def request_responses(
    backend: Backend,
    prompts: Prompts,
    index_by_key: dict[str, int],
    requests: list[Request],
    max_attempts: dict[str, int],
) -> Iterator[list[Record]]:
    """Send `requests` to `backend`, and yield a record for each call as it finishes.

    `index_by_key` maps a key to its index in `prompts`. An invalid response is retried up to `max_attempts[key]`.
    """
    pending = deque(requests)
    for responses in backend.stream(pending, prompts.response_type.model_json_schema()):
        records = [_build_record(response, prompts, index_by_key[response.request.key]) for response in responses]
        for response, record in zip(responses, records, strict=True):
            request = response.request
            if record["bad_reply"] is not None and request.attempt + 1 < max_attempts[request.key]:
                pending.appendleft(Request(request.key, request.prompt, request.attempt + 1))
        yield records


class GenerationStage(BatchStage):
    """Maps rows of (index, key, attempt, max_attempts) to records, appending each below `directory` on arrival."""

    def __init__(self, llm: LlmConfig, prompts: Prompts, directory: Directory) -> None:
        self._backend = load_backend_class(llm)(llm)
        self._prompts = prompts
        self._directory = directory

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Return the records of the requests in `batch`, as a table with `RECORD_SCHEMA`."""
        rows = batch.to_pylist()
        # The name depends only on the batch, so an actor that retries it after a failure finds the earlier records.
        directory = self._directory / hashlib.sha256("".join(row["key"] for row in rows).encode()).hexdigest()[:16]
        records = list(read_records(directory))
        finished_keys = {record["key"] for record in records if record["bad_reply"] is None}
        invalid_counts = Counter(record["key"] for record in records if record["bad_reply"] is not None)
        requests = []
        for row in rows:
            attempt = row["attempt"] + invalid_counts[row["key"]]
            if row["key"] not in finished_keys and attempt < row["max_attempts"]:
                requests.append(Request(row["key"], self._prompts[row["index"]], attempt))
        max_attempts = {row["key"]: row["max_attempts"] for row in rows}
        index_by_key = {row["key"]: row["index"] for row in rows}
        with directory.open_appender(".jsonl") as append:
            for new_records in request_responses(self._backend, self._prompts, index_by_key, requests, max_attempts):
                append(encode_records(new_records))
                records += new_records
        return pa.Table.from_pylist(records, RECORD_SCHEMA)

    def close(self) -> None:
        """Release the back end's engine or model."""
        self._backend.close()


def _build_record(response: Response, prompts: Prompts, index: int) -> Record:
    text = response.text.encode(errors="replace").decode()  # Arrow rejects lone surrogates
    value, error = None, response.error
    if error is None:
        try:  # a server that ignores the schema may wrap the object in prose
            parsed = prompts.response_type.model_validate_json(text[text.find("{") : text.rfind("}") + 1])
            error = prompts.find_error(index, parsed)
            value = None if error else parsed.model_dump_json()
        except ValidationError as invalid:
            error = format_validation_error(invalid)[:_MAX_ERROR_CHARACTERS]
    return Record(
        key=response.request.key,
        value=value,
        error=error,
        bad_reply=text[:_MAX_INVALID_TEXT_CHARACTERS] if error and response.is_model_output else None,
        prompt_tokens=response.prompt_tokens,
        reply_tokens=response.response_tokens,
    )
