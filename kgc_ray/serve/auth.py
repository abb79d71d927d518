"""Access control by the Host, Origin and Authorization headers, before a request's body is read."""

import ipaddress
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kgc_ray.serve.settings import TOKEN_VARIABLE

_PUBLIC_PATHS = ("/", "/healthz", "/openapi.json")  # these and the explorer's files hold no graph data
_SECURITY_HEADERS = {
    # Trusted Types make the browser reject any conversion of a string to markup.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    address = _parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class AuthMiddleware:
    """Rejects unknown hosts, cross-origin requests and invalid tokens, and adds security headers to each response."""

    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Sequence[str]) -> None:
        self._app = app
        self._token = token
        self._allowed_hosts = {_strip_port(host) for host in allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        error_response = self._check_request(scope) if scope["type"] == "http" else None
        await (error_response or self._app)(scope, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> JSONResponse | None:
        """Return the error response for a rejected request, or None if it is allowed."""
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        is_public = path in _PUBLIC_PATHS or path.startswith("/explorer/")

        # A cluster's proxy may listen on more interfaces than this application was configured for.
        if not self._token and not is_loopback((scope.get("server") or ("localhost",))[0]):
            return _make_error(403, f"This address is not loopback, so the server needs a token in {TOKEN_VARIABLE}.")

        # DNS rebinding needs a host name, so a literal IP address is safe.
        host = headers.get("host", "").lower()
        name = _strip_port(host)
        if not (is_loopback(name) or name in self._allowed_hosts or (self._token and _parse_ip_address(name))):
            return _make_error(400, "Host: this name is not allowed. Start the server with --allow-host NAME.")

        origin = headers.get("origin")
        is_cross_origin = origin is not None and origin.lower().partition("://")[2] != host
        if is_cross_origin or (not is_public and headers.get("sec-fetch-site") in ("cross-site", "same-site")):
            return _make_error(403, "Origin: cross-origin requests are not allowed.")

        if self._token and not is_public:
            scheme, _, credentials = headers.get("authorization", "").partition(" ")
            is_valid = secrets.compare_digest(credentials.encode("latin-1"), self._token.encode())
            if scheme.lower() != "bearer" or not is_valid:
                return _make_error(401, "Authorization: send the server's token as `Bearer TOKEN`.")
        return None


def _strip_port(host: str) -> str:
    """Return `host` in lower case, without its port."""
    name, colon, port = host.lower().rpartition(":")
    return name if colon and port.isdigit() else host.lower()


def _make_error(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
