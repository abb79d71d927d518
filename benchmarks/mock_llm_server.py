"""A mock OpenAI-compatible server on loopback, with hooks that inject faults."""

import asyncio
import json
import threading
import zlib
from collections.abc import Callable
from typing import Any, Self

from aiohttp import web

MODEL = "stand-in"  # part of the cache keys in the archives of tests/stored
_STALL_SECONDS = 3_600  # longer than any client's timeout


def make_completion(text: str, finish_reason: str = "stop") -> web.Response:
    """Return a chat completion response whose content is `text`."""
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text}}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 40}})


class MockLlmServer:
    """A context manager that answers each chat request with deterministic JSON in the requested schema.

    Attributes that a test may set:
        intercept: `intercept(request)` may return the response to a request for any path, before the key is checked.
        fault: `fault(body)` may return a response that replaces the valid completion.
        should_stall: if `should_stall(body)` is true, the request gets no timely response.
        key: the required API key, if any.
        delay: seconds before each completion.
    """

    def __init__(self, *, keep_prompts: bool = True, port: int = 0, base_path: str = "/v1") -> None:
        self.port = port
        self.intercept: Callable[[web.Request], web.Response | None] = lambda request: None
        self.fault: Callable[[dict[str, Any]], web.Response | None] = lambda body: None
        self.should_stall: Callable[[dict[str, Any]], bool] = lambda body: False
        self.key: str | None = None
        self.delay = 0.0
        self.prompts: list[str] = []
        self.calls = 0
        self.max_in_flight = 0
        self._in_flight = 0
        self._base_path = base_path
        self._keep_prompts = keep_prompts

    def __enter__(self) -> Self:
        app = web.Application(middlewares=[self._check_key])
        app.router.add_get(f"{self._base_path}/models", self._list_models)
        app.router.add_post(f"{self._base_path}/chat/completions", self._complete_chat)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", self.port).start())
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}{self._base_path}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def disconnect_clients(self) -> None:
        """Close every connection and stop listening. Call it from `fault`, which runs on the server's event loop."""
        for site in self._runner.sites:
            site._server.close()
        for connection in self._runner.server.connections:
            connection.force_close()

    @web.middleware
    async def _check_key(self, request: web.Request, handler: Any) -> web.Response:
        if (response := self.intercept(request)) is not None:
            return response
        received_key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.key and received_key != self.key:
            return web.json_response({"error": {"message": f"Incorrect key: {received_key}"}}, status=401)
        return await handler(request)

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL}, {"id": f"{MODEL}-large"}]})

    async def _complete_chat(self, request: web.Request) -> web.Response:
        body = await request.json()
        prompt = body["messages"][-1]["content"]
        self.calls += 1
        if self._keep_prompts:
            self.prompts.append(prompt)
        self._in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self._in_flight)
        try:
            await asyncio.sleep(_STALL_SECONDS if self.should_stall(body) else self.delay)
        finally:
            self._in_flight -= 1
        if (fault_response := self.fault(body)) is not None:
            return fault_response
        checksum = zlib.crc32(prompt.encode())
        fields = body["response_format"]["json_schema"]["schema"]["properties"]
        content = {
            name: [f"answer {index}" for index in range(5)] if field["type"] == "array" else f"{name} {checksum}"
            for name, field in fields.items()
        }
        return make_completion(json.dumps(content))
