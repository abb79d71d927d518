"""An in-process LLM client for prediction time."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import Backend, Request, load_backend_class
from kgc_ray.llm.cache import CacheKeyBuilder, ResponseCache, encode_records, initialize_cache
from kgc_ray.llm.cache_scope import CacheScope
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.llm.stage import Prompts, request_responses
from kgc_ray.storage import Directory

_MAX_CACHED_KEYS = 100_000  # in memory; above this, all are evicted
# Short timeouts, because other queries wait for the lock.
_LOW_LATENCY_SETTINGS = {"server_retries": 1, "timeout": 30.0, "rate_limit_timeout": 2.0}
_BACKEND_LOCK = threading.Lock()  # the fused ranker scores on several threads, and back ends are not thread-safe


class OnlineLlmClient:
    """Requests responses synchronously, and caches them in memory.

    With `cache_directory`, they are also stored there, and the configured timeouts apply instead of short ones.
    """

    def __init__(self, llm: LlmConfig, cache_directory: Directory | None = None) -> None:
        load_backend_class(llm).check(llm)
        self._llm = (
            llm if cache_directory else replace(llm, settings=llm.settings.model_copy(update=_LOW_LATENCY_SETTINGS))
        )
        self._scope: CacheScope | None = None
        self._responses = ResponseCache()
        if cache_directory:
            self._scope = CacheScope(cache_directory, llm)
            self._responses = self._scope.responses
            initialize_cache(cache_directory)
            self._scope.register_if_reachable()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    @cached_property
    def _backend(self) -> Backend:
        return load_backend_class(self._llm)(self._llm)

    def __call__(self, prompts: Prompts) -> tuple[list[str | None], str | None]:
        """Return each prompt's response as JSON, or None if it failed, and the error of the first failure."""
        with _BACKEND_LOCK:
            if len(self._responses.values) + len(self._responses.errors) > _MAX_CACHED_KEYS:
                self._responses.clear()
            build_key = CacheKeyBuilder(self._llm, prompts.response_type.model_json_schema())
            values = self._responses.values
            keys = [build_key(prompts[index]) for index in range(len(prompts))]
            missing = {key: index for index, key in enumerate(keys) if key not in values}
            try:
                self._request_missing(prompts, missing)
                reason = next((self._responses.errors[key] for key in missing if key not in values), None)
            except LlmError as error:
                reason = str(error)
            return [values.get(key) for key in keys], reason

    def _request_missing(self, prompts: Prompts, index_by_key: dict[str, int]) -> None:
        if not index_by_key:
            return
        requests = [Request(key, prompts[index], 0) for key, index in index_by_key.items()]
        max_attempts = dict.fromkeys(index_by_key, self._llm.settings.attempts)
        with self._scope.directory.open_appender(".jsonl") if self._scope else nullcontext(len) as append:
            for records in request_responses(self._backend, prompts, index_by_key, requests, max_attempts):
                append(encode_records(records))
                self._responses.add(records)
                if self._scope and any(record["value"] for record in records):
                    self._scope.register()
