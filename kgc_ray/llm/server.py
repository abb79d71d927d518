"""The back end for any OpenAI-compatible server. It adapts to the server's request dialect and rate limit."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import openai
from anyio.from_thread import start_blocking_portal

from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import MAX_CONSECUTIVE_FAILURES, Request, Response, build_messages
from kgc_ray.llm.completions import parse_completion
from kgc_ray.llm.connection import Connection
from kgc_ray.llm.rate_limit import RateLimiter
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.progress import log

_BATCH_ROUNDS = 16  # batch size in units of `concurrency`: request slots are idle at the end of each batch
_MAX_LISTED_MODELS = 10  # in an error message
_LOG_INTERVAL_SECONDS = 60.0  # minimum time between two warnings about the rate limit


@dataclass(frozen=True)
class _Call:
    """One HTTP call for `request`, as it was sent."""

    request: Request
    schema: dict[str, Any]
    body: dict[str, Any]
    headers: dict[str, str]
    sent_at: float


class ServerBackend:
    """Calls that the server rate-limits, or that lead to a change of `llm.dialect`, are resent as the same attempt."""

    is_compute_bound: ClassVar[bool] = False

    def __init__(self, llm: LlmConfig) -> None:
        self._llm = llm
        self._connection = Connection(llm)
        self._rate_limiter = RateLimiter(llm.settings.concurrency)
        self._rate_limit_message = ""
        self._next_log_at = 0.0
        self._consecutive_failures = 0
        self._truncated_responses: dict[str, list[Response]] = {}  # by key: resent, but their tokens were paid for

    @staticmethod
    def check(llm: LlmConfig) -> None:
        """Raise `LlmError` within seconds if `llm` has a wrong address, key or model name."""
        connection = Connection(llm)
        entries = connection.fetch_models()
        # Azure lists its catalog of base models, but requests name a deployment. It answers a wrong name with a 404.
        is_catalog = "/openai/" in f"{connection.endpoint.path}/" or any("lifecycle_status" in item for item in entries)
        served = [] if is_catalog else [str(entry.get("id")) for entry in entries]
        # Some servers accept any model name and use their only model, so a request would not reveal a wrong name.
        if llm.settings.check_model and served and not any(llm.model.lower() in name.lower() for name in served):
            raise LlmError(
                f"{connection.endpoint} does not list the model {llm.model}. "
                f"It has: {', '.join(served[:_MAX_LISTED_MODELS])}. "
                "If it serves the model unlisted, add --set check_model=false."
            )

    @staticmethod
    def get_batch_size(llm: LlmConfig) -> int:
        """Return the number of prompts in one batch of a `GenerationStage`."""
        return llm.settings.concurrency * _BATCH_ROUNDS

    @staticmethod
    def get_gpu_count(llm: LlmConfig, *, has_gpu: bool) -> int:
        """Return 0: the server runs the model."""
        return 0

    def stream(self, pending: deque[Request], schema: dict[str, Any]) -> Iterator[list[Response]]:
        """Yield the responses to the requests in `pending` as they finish, constrained to the JSON `schema`."""
        client = self._connection.create_async_client()
        # The event loop runs in a separate thread, since the caller's thread may already run one, as in a notebook.
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
            loop = portal.call(asyncio.get_running_loop)
            running: dict[Future[object], _Call] = {}
            last_response_at = time.monotonic()
            try:
                while pending or running:
                    pause_seconds = max(self._rate_limiter.resume_at - time.monotonic(), 0)
                    if pause_seconds and not running:
                        self._wait_for_rate_limit(pause_seconds, last_response_at)
                        continue
                    # One request probes the dialect, so that a rejected or truncated call is not made many times.
                    concurrency = self._rate_limiter.concurrency if self._llm.dialect.is_probed else 1
                    while pending and not pause_seconds and len(running) < concurrency:
                        call = self._build_call(pending.popleft(), schema)
                        # The typed `chat.completions.create` spends more time converting than sending.
                        post = client.post(
                            "/chat/completions", body=call.body, cast_to=object, options={"headers": call.headers}
                        )
                        running[asyncio.run_coroutine_threadsafe(post, loop)] = call
                    done, _ = wait(running, timeout=pause_seconds or None, return_when=FIRST_COMPLETED)
                    responses, fatal_error = self._collect_responses({f: running.pop(f) for f in done}, pending)
                    if responses:
                        yield responses
                        last_response_at = time.monotonic()
                    if fatal_error:  # raised only now that the caller has stored the responses
                        raise fatal_error
            finally:
                for future in running:
                    future.cancel()

    def close(self) -> None:
        """Do nothing: each call of `stream` closes its own connections."""

    def _build_call(self, request: Request, schema: dict[str, Any]) -> _Call:
        settings = self._llm.settings
        body = {"model": self._llm.model, "messages": build_messages(request)}
        body |= self._llm.dialect.build_parameters(schema, settings.temperature, settings.max_tokens, request.attempt)
        return _Call(request, schema, body, self._connection.build_headers(), time.monotonic())

    def _is_outdated(self, call: _Call) -> bool:
        return self._build_call(call.request, call.schema).body != call.body

    def _collect_responses(
        self, finished: dict[Future[object], _Call], pending: deque[Request]
    ) -> tuple[list[Response], LlmError | None]:
        """Return the final responses and any fatal error. Requests to resend go to the front of `pending`."""
        responses, fatal_error = [], None
        for future, call in finished.items():
            try:
                response = self._handle_result(future, call)
            except LlmError as error:
                fatal_error = error
                continue
            if response is None:
                pending.appendleft(call.request)
                continue
            self._llm.dialect.is_probed = True
            billed = [response, *self._truncated_responses.pop(call.request.key, ())]
            prompt_tokens, response_tokens = (
                sum(r.prompt_tokens for r in billed),
                sum(r.response_tokens for r in billed),
            )
            responses.append(replace(response, prompt_tokens=prompt_tokens, response_tokens=response_tokens))
        return responses, fatal_error

    def _handle_result(self, future: Future[object], call: _Call) -> Response | None:
        """Return the response of `call`, or None if its request must be resent."""
        try:
            response, needs_more_tokens = parse_completion(call.request, future.result())
        except openai.APIStatusError as error:
            return self._handle_status_error(error, call)
        except openai.OpenAIError as error:
            return self._record_server_failure(call.request, self._connection.format_error(error))
        except (ValueError, LookupError, TypeError, AttributeError):
            return self._record_server_failure(
                call.request, "the server's response is not a chat completion; check --llm-url"
            )
        self._consecutive_failures = 0
        self._rate_limiter.record_success()
        if needs_more_tokens and not self._is_outdated(call):
            self._llm.dialect.raise_token_limit()
        if needs_more_tokens and self._is_outdated(call):
            self._truncated_responses.setdefault(call.request.key, []).append(response)
            return None
        return response

    def _handle_status_error(self, error: openai.APIStatusError, call: _Call) -> Response | None:
        status, message = error.status_code, self._connection.format_error(error)
        if status == 402 or "insufficient_quota" in (error.code, error.type):
            raise LlmError(f"{self._connection.endpoint} has no credit left for this key. Responses so far are stored.")
        if status == 401 and self._connection.adapt_authentication(call.headers):
            return None
        if status in (401, 404) or (status == 403 and not self._connection.endpoint.is_secure):
            raise self._connection.build_fatal_error(error)
        if status in (400, 422):
            if not self._is_outdated(call):
                self._llm.dialect.adapt_to_rejection(str(error), call.schema)
            return None if self._is_outdated(call) else Response(call.request, error=message, is_model_output=False)
        # "Request too large" is a 429 for one prompt that exceeds the tokens-per-minute limit; waiting cannot fix it.
        if status == 429 and "request too large" not in message.lower():
            self._record_rate_limit(error, call)
            return None
        return self._record_server_failure(call.request, message)

    def _record_rate_limit(self, error: openai.APIStatusError, call: _Call) -> None:
        self._rate_limiter.record_rate_limit(call.sent_at, error.response.headers)
        self._rate_limit_message = self._connection.format_error(error)
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + _LOG_INTERVAL_SECONDS
            log.warning(
                f"{self._connection.endpoint} is rate-limiting requests (429). "
                f"Waiting, then continuing with concurrency={self._rate_limiter.concurrency}."
            )

    def _wait_for_rate_limit(self, pause_seconds: float, last_response_at: float) -> None:
        timeout = self._llm.settings.rate_limit_timeout
        if self._rate_limiter.resume_at - last_response_at > timeout:
            raise LlmError(
                f"{self._connection.endpoint} still rate-limits every request, and a retry in {pause_seconds:.1f} s "
                f"would exceed rate_limit_timeout={timeout:g} s: {self._rate_limit_message}\n"
                "Responses so far are stored. Run this again later, or raise llm.rate_limit_timeout."
            )
        time.sleep(pause_seconds)

    def _record_server_failure(self, request: Request, error: str) -> Response:
        self._consecutive_failures += 1
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            raise LlmError(
                f"{self._connection.endpoint} failed {MAX_CONSECUTIVE_FAILURES} calls in a row: {error}\n"
                "Responses so far are stored. Fix the server and run this again."
            )
        return Response(request, error=error, is_model_output=False)
