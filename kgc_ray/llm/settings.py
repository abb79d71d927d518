"""LLM settings, and the parsed configuration of one LLM."""

import os
from dataclasses import dataclass, field

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr

from kgc_ray.errors import SettingsError
from kgc_ray.llm.dialect import Dialect
from kgc_ray.llm.registry import BACKENDS
from kgc_ray.settings import Settings


class LlmSettings(Settings):
    """Sampling, retries and resources of LLM requests."""

    temperature: float = Field(
        default=0.3, ge=0, le=2, description="Sampling temperature. It is part of the cache key."
    )
    max_tokens: PositiveInt = Field(
        default=256, description="Maximum tokens in a response. On a server, reasoning tokens are allowed on top."
    )
    attempts: PositiveInt = Field(default=3, description="Maximum attempts for a prompt whose responses are invalid.")
    concurrency: PositiveInt = Field(
        default=16, description="For each worker: requests in flight (`openai:`), or prompts in a batch (`hf:`)."
    )
    timeout: PositiveFloat = Field(default=120.0, description="`openai:`: timeout of one request, in seconds.")
    server_retries: NonNegativeInt = Field(
        default=6,
        description="`openai:`: retries, with backoff, after a 5xx response, a timeout or a connection error.",
    )
    rate_limit_timeout: PositiveFloat = Field(
        default=600.0,
        description="`openai:`: seconds of only 429 responses after which a run stops. At prediction time it is 2.",
    )
    check_model: bool = Field(
        default=True,
        description="`openai:`: reject a model that the server does not list. Azure deployments are not checked.",
    )
    tensor_parallel: PositiveInt = Field(default=1, description="`vllm:`: GPUs for one engine, all on one node.")
    context_tokens: PositiveInt = Field(
        default=4_096, description="`vllm:` and `hf:`: maximum of a prompt's tokens plus `max_tokens`."
    )
    gpu_memory_share: float = Field(
        default=0.9, gt=0, le=1, description="`vllm:`: fraction of each GPU's memory that the engine reserves."
    )


@dataclass(frozen=True)
class LlmConfig:
    """A back end, a model, a server's address and key, and the settings for requests to them."""

    backend: str
    model: str
    url: str | None = field(repr=False)  # its query may hold a secret
    key: SecretStr
    settings: LlmSettings
    # Mutable, so that what one back end learns about the server is known to the next in this process.
    dialect: Dialect = field(default_factory=Dialect, compare=False, repr=False)

    @classmethod
    def parse(cls, name: str, url: str | None, settings: LlmSettings) -> "LlmConfig":
        """Parse `name`, written as `BACKEND:MODEL`. The key comes from `OPENAI_API_KEY`."""
        backend, _, model = name.partition(":")
        if backend not in BACKENDS or not model:
            formats = " or ".join(", ".join(f"{prefix}:MODEL" for prefix in BACKENDS).rsplit(", ", 1))
            raise SettingsError(f"The LLM {name!r} must be written as {formats}.")
        if not BACKENDS[backend].is_server and os.path.isdir(model):
            model = os.path.abspath(model)  # Ray workers have other working directories
        return cls(backend, model, url, SecretStr(os.environ.get("OPENAI_API_KEY", "").strip()), settings)

    @property
    def is_server(self) -> bool:
        """Whether the model runs on the server at `url`, instead of being loaded by each worker."""
        return BACKENDS[self.backend].is_server

    def __str__(self) -> str:
        return f"{self.backend}:{self.model}"
