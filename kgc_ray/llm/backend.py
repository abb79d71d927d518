"""The interface of LLM back ends, and its request and response types."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Protocol, cast

from kgc_ray.llm.registry import BACKENDS
from kgc_ray.llm.settings import LlmConfig

MAX_CONSECUTIVE_FAILURES = 12  # server failures after which a run stops
TRUNCATED_ERROR = "the reply was cut short at max_tokens"  # cached records are matched against this exact text
PROMPT_TOO_LONG_ERROR = "the prompt is longer than context_tokens allows"


@dataclass(frozen=True)
class Request:
    """One attempt at `prompt`, whose cache key is `key`."""

    key: str
    prompt: str
    attempt: int  # from 0; also the sampling seed, so that a retry differs


@dataclass(frozen=True)
class Response:
    """The unvalidated output for `request`, or an `error`, with the tokens that it cost."""

    request: Request
    text: str = ""
    error: str | None = None
    is_model_output: bool = True  # False if the server, not the model, failed
    prompt_tokens: int = 0
    response_tokens: int = 0


class Backend(Protocol):
    """Generates responses that follow a JSON schema. Implementations are listed in `registry.BACKENDS`."""

    is_compute_bound: ClassVar[bool]  # False if a worker mostly waits for a server

    def __init__(self, llm: LlmConfig) -> None: ...

    @staticmethod
    def get_batch_size(llm: LlmConfig) -> int:
        """Return the number of prompts in one batch of a `GenerationStage`."""

    @staticmethod
    def get_gpu_count(llm: LlmConfig, *, has_gpu: bool) -> int:
        """Return the number of GPUs that one worker needs. `has_gpu` is whether the runner has any."""

    @staticmethod
    def check(llm: LlmConfig) -> None:
        """Raise `LlmError` within seconds if `llm` has a wrong key, model name or address."""

    def stream(self, pending: deque[Request], schema: dict[str, Any]) -> Iterator[list[Response]]:
        """Yield responses as they finish, until `pending` is empty and no request is in flight.

        The caller may add to `pending` between yields. No request starts while the generator is suspended, so an
        interruption loses only the requests in flight.
        """

    def close(self) -> None:
        """Release the back end's engine, model or connections."""


def load_backend_class(llm: LlmConfig) -> type[Backend]:
    """Import and return the back-end class that `llm.backend` names."""
    return cast(type[Backend], resolve_name(BACKENDS[llm.backend].class_path))


def build_messages(request: Request) -> list[dict[str, str]]:
    """Return the chat messages for `request`."""
    return [{"role": "user", "content": request.prompt}]  # some chat templates have no system role
