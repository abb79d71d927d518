"""A batch LLM client: answers prompts from the response cache, and requests the rest within a limit on calls."""

import uuid
from collections import Counter

import pyarrow as pa
from pydantic import BaseModel, Field

from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import MAX_CONSECUTIVE_FAILURES, load_backend_class
from kgc_ray.llm.cache import CacheKeyBuilder, initialize_cache
from kgc_ray.llm.cache_scope import CacheScope
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.llm.stage import GenerationStage, Prompts
from kgc_ray.progress import create_progress_bar
from kgc_ray.runner import Runner
from kgc_ray.stages import Stage
from kgc_ray.storage import Directory

_CHARACTERS_PER_TOKEN = 4  # for the token estimate of a dry run
_MAX_CALLS_WITHOUT_SUCCESS = 500  # a run stops after this many calls if it has no valid response
_MAX_REPORTED_ERRORS = 3  # distinct messages in `RequestStats.errors`


class RequestStats(BaseModel):
    """Counts for one set of prompts: `prompts` = `done` + `failed` + `missing`.

    In a dry run, calls and tokens are estimates for a real run.
    """

    prompts: int = Field(default=0, description="Number of prompts.")
    done: int = Field(default=0, description="Prompts with a valid response, cached or new.")
    failed: int = Field(default=0, description="Prompts that used up their attempts, or that the server failed.")
    missing: int = Field(default=0, description="Prompts still to request, because of `max_calls` or a dry run.")
    calls: int = Field(default=0, description="Calls made by this run, including retries of invalid responses.")
    prompt_tokens: int = Field(default=0, description="Input tokens of those calls.")
    reply_tokens: int = Field(default=0, description="Output tokens of those calls.")
    errors: dict[str, int] = Field(default={}, description="Failed prompts by message, for the most frequent ones.")


def build_no_response_error(llm: object, reason: str) -> LlmError:
    """Return the error for a run in which `llm` gave no valid response. `reason` is an example failure."""
    return LlmError(
        f"{llm} gave no usable response: {reason}\nChoose another model, or a server that follows JSON schemas. "
        "Truncated responses need a higher max_tokens, with more attempts to request them again."
    )


class BatchLlmClient:
    """Runs prompts on `runner`, with at most `max_calls` calls in total. With `runner=None`, it only estimates."""

    def __init__(self, cache_directory: Directory, runner: Runner | None, max_calls: int | None) -> None:
        self._cache_directory = cache_directory
        self._runner = runner
        self._remaining_calls = max_calls
        self._caches: dict[str, CacheScope] = {}  # by the LLM's name
        self._checked: set[str] = set()

    def __call__(self, llm: LlmConfig, prompts: Prompts, label: str) -> tuple[list[str | None], RequestStats]:
        """Return each prompt's response as JSON (None if it has none), and the counts.

        `label` titles the progress bar.
        """
        cache = self._open_cache(llm)
        responses = cache.responses
        stats = RequestStats(prompts=len(prompts))
        build_key = CacheKeyBuilder(llm, prompts.response_type.model_json_schema())
        keys = [build_key(prompts[index]) for index in range(len(prompts))]
        server_failures: set[str] = set()  # keys that are not retried until the next run

        def needs_request(key: str) -> bool:
            return not (
                key in responses.values
                or key in server_failures
                or responses.invalid_counts[key] >= llm.settings.attempts
            )

        while pending := {key: index for index, key in enumerate(keys) if needs_request(key)}:
            if self._runner is None:
                stats.calls = len(pending)
                stats.prompt_tokens = sum(len(prompts[index]) for index in pending.values()) // _CHARACTERS_PER_TOKEN
                stats.reply_tokens = len(pending) * llm.settings.max_tokens
            if self._runner is None or self._remaining_calls == 0:
                break
            stats.done = sum(key in responses.values for key in keys)
            server_failures |= self._request_pending(self._runner, llm, prompts, pending, stats, label)

        values = [responses.values.get(key) for key in keys]
        errors = [responses.errors[key] for key in keys if key not in responses.values and not needs_request(key)]
        stats.done = len(values) - values.count(None)
        stats.failed = len(errors)
        stats.missing = stats.prompts - stats.done - stats.failed
        stats.errors = dict(Counter(errors).most_common(_MAX_REPORTED_ERRORS))
        return values, stats

    def _open_cache(self, llm: LlmConfig) -> CacheScope:
        if str(llm) not in self._caches:
            self._caches[str(llm)] = CacheScope(self._cache_directory, llm)
            if self._runner:
                self._caches[str(llm)].register_if_reachable()
        return self._caches[str(llm)]

    def _request_pending(
        self, runner: Runner, llm: LlmConfig, prompts: Prompts, pending: dict[str, int], stats: RequestStats, label: str
    ) -> set[str]:
        """Request the `pending` prompts (key: index) and update `stats`. Returns the keys that the server failed."""
        cache = self._open_cache(llm)
        if str(llm) not in self._checked:
            load_backend_class(llm).check(llm)
            self._checked.add(str(llm))
            initialize_cache(self._cache_directory)
        # Retries count as calls, so the remaining calls are divided among the prompts.
        keys = list(pending)[: self._remaining_calls]
        calls_per_prompt = (
            llm.settings.attempts if self._remaining_calls is None else self._remaining_calls // len(keys)
        )
        used_attempts = [cache.responses.invalid_counts[key] for key in keys]
        max_attempts = [min(count + calls_per_prompt, llm.settings.attempts) for count in used_attempts]
        rows = pa.table(
            {
                "index": [pending[key] for key in keys],
                "key": keys,
                "attempt": used_attempts,
                "max_attempts": max_attempts,
            }
        )

        server_failures: set[str] = set()
        with create_progress_bar(label, len(keys), "prompt") as bar:
            for table in runner.map(self._build_stage(llm, prompts, runner), rows):
                records = table.to_pylist()
                cache.responses.add(records)
                if any(record["value"] for record in records):
                    cache.register()
                server_failures.update(
                    record["key"] for record in records if record["value"] is None and record["bad_reply"] is None
                )
                stats.done += sum(record["value"] is not None for record in records)
                stats.calls += len(records)
                if not stats.done and (
                    len(server_failures) >= MAX_CONSECUTIVE_FAILURES or stats.calls >= _MAX_CALLS_WITHOUT_SUCCESS
                ):
                    raise build_no_response_error(llm, records[-1]["error"])
                stats.prompt_tokens += sum(record["prompt_tokens"] for record in records)
                stats.reply_tokens += sum(record["reply_tokens"] for record in records)
                if self._remaining_calls is not None:
                    self._remaining_calls -= len(records)
                bar.update(len({record["key"] for record in records}))
        return server_failures

    def _build_stage(self, llm: LlmConfig, prompts: Prompts, runner: Runner) -> Stage:
        arguments = (llm, prompts, self._open_cache(llm).directory / uuid.uuid4().hex[:12])
        backend = load_backend_class(llm)
        return Stage(
            GenerationStage,
            arguments,
            backend.get_batch_size(llm),
            self._cache_directory,
            gpu_count=backend.get_gpu_count(llm, has_gpu=runner.has_gpu),
            is_compute_bound=backend.is_compute_bound,
        )
