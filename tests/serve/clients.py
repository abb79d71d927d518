"""Bounded client workloads, which the tests send to a server of their own on loopback."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import aiohttp

QUERY = {"head": "Lisbon", "relation": "part of"}
FACT = QUERY | {"tail": "Spain"}
_TIMEOUT_SECONDS = 120  # bounds each wait for the server
_MIXED_REQUESTS = [
    ("GET", "/v1/entity/missing?id=Lisbon&top=8", None),
    ("GET", "/v1/entity?id=Lisbon", None),
    ("GET", "/v1/entities?q=lis", None),
    ("POST", "/v1/predict", QUERY),
    ("POST", "/v1/predict/batch", {"queries": [QUERY] * 3}),
    ("POST", "/v1/score", {"facts": [FACT] * 2}),
    ("GET", "/v1/model", None),
    ("GET", "/healthz", None),
]


def count_statuses(url, requests):
    """Send every (method, path, body) of `requests` simultaneously, and count the responses by status."""

    async def send_request(session, method, path, body):
        async with session.request(method, url + path, json=body) as response:
            await response.read()
            return response.status

    async def send_requests():
        timeout = aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
            return await asyncio.gather(*(send_request(session, *request) for request in requests))

    return Counter(asyncio.run(send_requests()))


def open_connection(url, content):
    """Return a socket that is connected to `url` and has sent the bytes `content`."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), _TIMEOUT_SECONDS)
    connection.sendall(content)
    return connection


@contextmanager
def start_upload(url):
    """Send a query's headers and the first byte of its body. Yield the socket and the rest of the body."""
    body = json.dumps(QUERY).encode()
    headers = b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with open_connection(url, headers + b"Content-Length: %d\r\n\r\n" % len(body) + body[:1]) as connection:
        yield connection, body[1:]


def read_until_closed(connection):
    """Return all that the server sends before it closes or resets `connection`."""
    content = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(4096):
            content += chunk
    return content


def assert_mixed_requests_succeed(url):
    """Assert that 200 simultaneous light requests, with 25 entity pages among them, all get a 200."""
    assert count_statuses(url, _MIXED_REQUESTS * 25) == {200: 200}


def assert_stalled_uploads_block_nothing(url, upload_count):
    """Assert that other requests succeed during `upload_count` stalled uploads, and that one can still finish."""
    with ExitStack() as stack:
        uploads = [stack.enter_context(start_upload(url)) for _ in range(upload_count)]
        requests = [*_MIXED_REQUESTS, ("GET", "/metrics", None)]
        assert count_statuses(url, requests) == {200: len(requests)}
        # A 408 here would mean that the other requests had waited for the uploads to time out.
        connection, remaining_body = uploads[len(uploads) // 2]
        connection.sendall(remaining_body)
        assert connection.recv(12) == b"HTTP/1.1 200"
