"""Admission, scheduling and timeouts, through real connections to a server on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from benchmarks.serving import is_healthy, wait_until
from tests.helpers import post_json
from tests.serve.clients import (
    FACT,
    QUERY,
    assert_mixed_requests_succeed,
    assert_stalled_uploads_block_nothing,
    open_connection,
    read_until_closed,
    start_upload,
)


@pytest.fixture
def start_blocked_server(make_app, serve_app, cleanup, fused_directory):
    """Returns a function that starts a server whose scoring thread is blocked until `release` is called."""

    def start(**options):
        app, service = make_app(fused_directory, **options)
        url = serve_app(app)
        pool = cleanup.enter_context(ThreadPoolExecutor(16))
        release_event = threading.Event()
        cleanup.callback(release_event.set)
        service.batcher.executor.submit(release_event.wait)

        def wait_for_admitted(request_count):
            wait_until(lambda: service.batcher._request_count == request_count, timeout=60)

        return SimpleNamespace(
            url=url,
            service=service,
            release=release_event.set,
            wait_for_admitted=wait_for_admitted,
            submit=lambda route, body: pool.submit(post_json, f"{url}/v1/{route}", body),
        )

    return start


def record_calls(ranker, *method_names):
    """Return a list that receives the name of each later call of these methods of `ranker`."""
    calls = []

    def record_and_call(method, *arguments, **options):
        calls.append(method.__name__)
        return method(*arguments, **options)

    for name in method_names:
        setattr(ranker, name, partial(record_and_call, getattr(ranker, name)))
    return calls


def test_simultaneous_mixed_requests_succeed(start_server, model_copy):
    assert_mixed_requests_succeed(start_server(model_copy))


def test_stalled_uploads_block_nothing(start_server, fused_directory):
    assert_stalled_uploads_block_nothing(start_server(fused_directory), 600)


def test_oldest_stalled_uploads_are_evicted(start_server, fused_directory, cleanup, monkeypatch):
    monkeypatch.setattr("kgc_ray.serve.settings._EXTRA_UPLOADS", 2)
    monkeypatch.setattr("kgc_ray.serve.uploads.BODY_TIMEOUT_SECONDS", 600)
    url = start_server(fused_directory, queue=2)
    uploads = []
    for _ in range(4):
        uploads.append(cleanup.enter_context(start_upload(url)))
        assert is_healthy(f"{url}/healthz")
    assert read_until_closed(uploads[0][0]).startswith(b"HTTP/1.1 408")
    connection, remaining_body = uploads[1]
    connection.sendall(remaining_body)
    assert connection.recv(12) == b"HTTP/1.1 200"


def test_stalled_connections_time_out(start_server, fused_directory, monkeypatch):
    monkeypatch.setattr("kgc_ray.serve.uploads.BODY_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("kgc_ray.serve.http_server._IDLE_TIMEOUT_SECONDS", 0.3)
    url = start_server(fused_directory)
    with (
        start_upload(url) as (upload, _),
        open_connection(url, b"") as silent,
        open_connection(url, b"GET /healthz HTTP/1.1\r\nHo") as partial_headers,
    ):
        assert read_until_closed(silent) == read_until_closed(partial_headers) == b""
        assert read_until_closed(upload).startswith(b"HTTP/1.1 408")


def test_bulk_requests_neither_exclude_nor_starve_small_ones(start_blocked_server):
    server = start_blocked_server(queue=100)
    calls = record_calls(server.service.loaded_model.ranker, "score", "predict_resolved")
    responses = [server.submit("score", {"facts": [FACT] * 100})]
    server.wait_for_admitted(1)
    assert server.submit("predict/batch", {"queries": [QUERY] * 17}).result()[0] == 503
    responses.append(server.submit("predict/batch", {"queries": [QUERY] * 16}))
    wait_until(lambda: len(server.service.batcher._pending) == 16)
    server.release()
    assert [response.result()[0] for response in responses] == [200, 200]
    assert len(responses[0].result()[1]["facts"]) == 100
    assert calls[-1] == "score"  # the earlier bulk request ends last


def test_entity_pages_do_not_starve_queries_and_are_dropped_on_disconnect(start_blocked_server):
    server = start_blocked_server()
    calls = record_calls(server.service.loaded_model.ranker, "discover", "predict_resolved")
    request = b"GET /v1/entity/missing?id=Lisbon HTTP/1.1\r\nHost: localhost\r\n\r\n"
    connections = [open_connection(server.url, request) for _ in range(20)]
    server.wait_for_admitted(20)
    for connection in connections[3:]:
        connection.close()
    server.wait_for_admitted(3)
    response = server.submit("predict", QUERY)
    wait_until(lambda: server.service.batcher._pending)
    server.release()
    assert response.result()[0] == 200
    for connection in connections[:3]:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert calls.count("discover") == 3
    assert calls.index("predict_resolved") <= 1
