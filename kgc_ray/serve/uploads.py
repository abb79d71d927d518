"""Keeps stalled and disconnected clients from holding a replica's capacity."""

import asyncio
from functools import partial

import anyio
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

BODY_TIMEOUT_SECONDS = 30  # bounds the time from a request's headers to the end of its body


class UploadMiddleware:
    """Receives a request's whole body before `app` runs, and cancels `app` if the client disconnects.

    A body that takes longer than `BODY_TIMEOUT_SECONDS` gets a 408. So does the oldest incomplete one when there are
    more than `max_uploads`, so that new requests are never refused because of stalled ones.
    """

    def __init__(self, app: ASGIApp, max_uploads: int) -> None:
        self._app = app
        self._max_uploads = max_uploads
        self._upload_scopes: dict[anyio.CancelScope, None] = {}  # an ordered set, oldest first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        receive = partial(_receive_or_disconnect, receive)
        message = await self._receive_body(receive)
        if message is None:
            detail = f"The request's body did not arrive in time (at most {BODY_TIMEOUT_SECONDS} s). Send it again."
            await JSONResponse({"detail": detail}, 408, {"Connection": "close"})(scope, receive, send)
        elif message["type"] == "http.request":
            await self._run_until_disconnect(scope, message, receive, send)

    async def _receive_body(self, receive: Receive) -> Message | None:
        """Return one message with the whole body, or the disconnect message, or None after a timeout or eviction."""
        if len(self._upload_scopes) >= self._max_uploads:
            oldest_scope = next(iter(self._upload_scopes))
            del self._upload_scopes[oldest_scope]
            oldest_scope.cancel()
        body = bytearray()
        with anyio.move_on_after(BODY_TIMEOUT_SECONDS) as cancel_scope:
            self._upload_scopes[cancel_scope] = None
            try:
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    if not message.get("more_body"):
                        return {"type": "http.request", "body": bytes(body)}
                return message
            finally:
                self._upload_scopes.pop(cancel_scope, None)
        return None

    async def _run_until_disconnect(self, scope: Scope, body_message: Message, receive: Receive, send: Send) -> None:
        messages = asyncio.Queue[Message]()
        messages.put_nowait(body_message)

        async def cancel_on_disconnect() -> None:
            messages.put_nowait(await receive())  # after the body, the only message is `http.disconnect`
            cancel_scope.cancel()

        async def stop_listening_and_send(message: Message) -> None:
            listener.cancel()  # a finished response also ends `receive`, which must not cancel the app's cleanup
            await send(message)

        with anyio.CancelScope() as cancel_scope:
            listener = asyncio.create_task(cancel_on_disconnect())
            try:
                await self._app(scope, messages.get, stop_listening_and_send)
            finally:
                listener.cancel()


async def _receive_or_disconnect(receive: Receive) -> Message:
    """Return the next message. Ray Serve may report a disconnect by raising its own cancellation error instead."""
    try:
        return await receive()
    except HTTPException:  # the body exceeds the size limit
        raise
    except Exception:
        return {"type": "http.disconnect"}
