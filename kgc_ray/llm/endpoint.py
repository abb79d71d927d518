"""An LLM server's URL: where requests go, whether they may carry a key, and the server's identity."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Self
from urllib.parse import parse_qsl, urlencode, urlsplit

from kgc_ray.errors import LlmError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SECRET_PARAMETER = re.compile(r"key|token|secret|password|auth|^sig|^code$", re.IGNORECASE)
_LOCALHOST_ALIASES = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A parsed `--llm-url`. `str()` gives the base URL without the query, which may hold a secret."""

    scheme: str
    host: str
    port: int | None  # None for the scheme's default
    path: str
    query: dict[str, str]

    @classmethod
    def from_url(cls, url: str | None) -> Self:
        """Parse a base URL or a full `/chat/completions` URL. Raises `LlmError` unless it is a valid HTTP(S) URL."""
        try:
            parts = urlsplit(url or "")
            has_credentials = parts.username is not None
            if parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.port != 0 and not has_credentials:
                port = None if parts.port == _DEFAULT_PORTS[parts.scheme] else parts.port
                path = parts.path.rstrip("/").removesuffix("/chat/completions")
                return cls(parts.scheme, parts.hostname, port, path, dict(parse_qsl(parts.query)))
        except ValueError:
            pass
        raise LlmError(
            "An openai: model needs its server's address in --llm-url, like http://127.0.0.1:8000/v1. "
            "A key goes in OPENAI_API_KEY."
        )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"

    @property
    def authority(self) -> str:
        """The host, with the port unless that is the scheme's default."""
        return (f"[{self.host}]" if ":" in self.host else self.host) + (f":{self.port}" if self.port else "")

    @property
    def is_loopback(self) -> bool:
        """Whether the host is this machine. DNS is not consulted: its answer can change between requests."""
        try:
            return self.host in _LOCALHOST_ALIASES or ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def is_secure(self) -> bool:
        """Whether requests may carry a key: they are encrypted, or stay on this machine."""
        return self.scheme == "https" or self.is_loopback

    @property
    def secret_parameters(self) -> dict[str, str]:
        """The query parameters whose names denote a credential."""
        return {name: value for name, value in self.query.items() if _SECRET_PARAMETER.search(name)}

    @property
    def identity(self) -> str:
        """A string that is equal for URLs that differ only in scheme, localhost alias, API version or credentials."""
        host = "localhost" if self.host in _LOCALHOST_ALIASES else self.host.rstrip(".")
        ignored = {"api-version", *self.secret_parameters}
        query = sorted(item for item in self.query.items() if item[0] not in ignored)
        return f"{host}:{self.port or ''}{self.path}?{urlencode(query)}"
