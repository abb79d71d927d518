"""HTTP access to an OpenAI-compatible server: clients, credentials, and errors with the credentials redacted."""

from typing import Any
from urllib.parse import quote_plus

import openai

from kgc_ray.errors import LlmError
from kgc_ray.llm.endpoint import Endpoint
from kgc_ray.llm.settings import LlmConfig

_CONNECT_TIMEOUT_SECONDS = 5.0  # also bounds the request for the model list
_MIN_SECRET_LENGTH = 6  # redacting a shorter placeholder, such as "x", would garble messages
_MAX_MESSAGE_LENGTH = 300  # characters of a server's error that are shown and cached


class Connection:
    """Sends the key over HTTPS or to this machine only. Raises `LlmError` for an invalid or unsafe `llm.url`."""

    def __init__(self, llm: LlmConfig) -> None:
        self._llm = llm
        self.endpoint = Endpoint.from_url(llm.url)
        self._key = llm.key.get_secret_value() if self.endpoint.is_secure else ""
        if not self.endpoint.is_secure and (names := ", ".join(self.endpoint.secret_parameters)):
            raise LlmError(
                f"--llm-url has a credential in its query ({names}), which is never sent over plain HTTP to the "
                f"remote host {self.endpoint.host}. Use an https:// address."
            )

    def create_async_client(self) -> openai.AsyncOpenAI:
        """Return a client that retries 5xx responses and timeouts, and leaves 429 responses to the caller."""

        async def protect_key(request: Any) -> None:
            _remove_redirected_key(request)

        async def disable_rate_limit_retry(response: Any) -> None:
            if response.status_code == 429:
                response.headers["x-should-retry"] = "false"

        hooks: dict[str, list[Any]] = {"request": [protect_key], "response": [disable_rate_limit_retry]}
        return openai.AsyncOpenAI(
            **self._client_options,
            timeout=openai.Timeout(self._llm.settings.timeout, connect=_CONNECT_TIMEOUT_SECONDS),
            max_retries=self._llm.settings.server_retries,
            http_client=openai.DefaultAioHttpClient(trust_env=self._allows_proxy, event_hooks=hooks),
        )

    def build_headers(self) -> dict[str, str]:
        """Return the headers that a request needs besides the client's `Authorization`."""
        return {"api-key": self._key} if self._key and self._llm.dialect.sends_api_key_header else {}

    def fetch_models(self) -> list[dict[str, Any]]:
        """Return the entries of `GET /models`, or none if the server has no such list.

        Raises `LlmError` if the server is unreachable or rejects the key.
        """
        hooks = {"request": [_remove_redirected_key]}
        http_client = openai.DefaultHttpxClient(trust_env=self._allows_proxy, event_hooks=hooks)
        headers = self.build_headers()
        try:
            with openai.OpenAI(
                **self._client_options, timeout=_CONNECT_TIMEOUT_SECONDS, max_retries=0, http_client=http_client
            ) as client:
                listing = client.get("/models", cast_to=object, options={"headers": headers})
        except openai.APIConnectionError:
            raise LlmError(f"No server answers at {self.endpoint}. Start it, or correct --llm-url.") from None
        except openai.AuthenticationError as error:
            if self.adapt_authentication(headers):
                return self.fetch_models()
            raise self.build_fatal_error(error) from None
        except (openai.APIStatusError, ValueError):
            return []
        entries = listing.get("data") if isinstance(listing, dict) else None
        return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []

    def adapt_authentication(self, rejected_headers: dict[str, str]) -> bool:
        """After a 401, send the key in Azure's `api-key` header too. Returns whether a retry would differ."""
        self._llm.dialect.sends_api_key_header = True
        return self.build_headers() != rejected_headers

    def build_fatal_error(self, error: openai.APIStatusError) -> LlmError:
        """Return the error for a 401, 403 or 404 response, with its remedy."""
        if error.status_code == 404:
            remedy = "Check the model's name and --llm-url."
        elif not self.endpoint.is_secure:
            remedy = (
                f"OPENAI_API_KEY is never sent over plain HTTP to the remote host {self.endpoint.host}. "
                "Use an https:// address, or a tunnel to 127.0.0.1 such as `ssh -L`."
            )
        else:
            remedy = "Check OPENAI_API_KEY."
        return LlmError(
            f"{self.endpoint} rejected the request for {self._llm.model}. {remedy} "
            f"Server message: {self.format_error(error)}"
        )

    def format_error(self, error: Exception) -> str:
        """Return the start of `error`'s message, with the key and the URL's credentials redacted."""
        message = str(error)
        for secret in (self._llm.key.get_secret_value(), *self.endpoint.secret_parameters.values()):
            if len(secret) >= _MIN_SECRET_LENGTH:
                message = message.replace(secret, "<key>").replace(quote_plus(secret), "<key>")
        return message[:_MAX_MESSAGE_LENGTH]

    @property
    def _client_options(self) -> dict[str, Any]:
        return {"base_url": str(self.endpoint), "default_query": self.endpoint.query, "api_key": self._key or "none"}

    @property
    def _allows_proxy(self) -> bool:
        """HTTP_PROXY would receive a plain HTTP request to this machine, with its key, in clear text."""
        return not (self.endpoint.scheme == "http" and self.endpoint.is_loopback)


def _remove_redirected_key(request: Any) -> None:
    """httpx removes `Authorization` from a redirect to another origin, but keeps `api-key`."""
    if "authorization" not in request.headers:
        request.headers.pop("api-key", None)
