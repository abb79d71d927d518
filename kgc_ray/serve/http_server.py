"""The HTTP server of a replica that runs without Ray: uvicorn, with timeouts for connections that make no progress."""

import asyncio

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_IDLE_TIMEOUT_SECONDS = 90  # bounds a connection's time without a request; the same as in Ray Serve's proxy
_SHUTDOWN_TIMEOUT_SECONDS = 10  # bounds the wait for requests in flight after a signal


def create_http_server(app: ASGIApp) -> uvicorn.Server:
    """Return a server for `app`. Its `run` method takes the listening sockets, and ends on SIGINT or SIGTERM."""
    config = uvicorn.Config(
        app,
        http=_TimeoutProtocol,
        ws="none",
        lifespan="off",
        log_level="error",  # at a lower level every malformed request is logged
        access_log=False,
        timeout_keep_alive=_IDLE_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


class _TimeoutProtocol(HttpToolsProtocol):
    """Aborts a connection whose client stops sending headers or reading a response, which uvicorn keeps forever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_progress_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._progress_timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        is_uploading = self.cycle is not None and self.cycle.more_body and not self.cycle.response_complete
        self.loop.call_later(0 if is_uploading else _SHUTDOWN_TIMEOUT_SECONDS, self.transport.abort)

    def _schedule_progress_check(self) -> None:
        self._progress_timer = self.loop.call_later(_IDLE_TIMEOUT_SECONDS, self._check_progress, self._get_progress())

    def _get_progress(self) -> object:
        """Return a value that changes with each request, response and flushed write."""
        return self.cycle, self.cycle and self.cycle.response_complete, self.transport.get_write_buffer_size()

    def _check_progress(self, previous_progress: object) -> None:
        awaits_client = self.cycle is None or self.cycle.response_complete or self.flow.write_paused
        if awaits_client and self._get_progress() == previous_progress:
            self.transport.abort()
        else:
            self._schedule_progress_check()
