"""Fixtures that serve a model without Ray."""

import shutil
import socket
import threading
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from benchmarks.serving import wait_until
from kgc_ray.serve.app import build_app
from kgc_ray.serve.http_server import create_http_server
from kgc_ray.serve.service import Service
from kgc_ray.serve.settings import ServeSettings


@pytest.fixture
def model_copy(fused_directory, tmp_path):
    """A copy of the fused model, so that a test's review decisions do not affect others."""
    return shutil.copytree(fused_directory, tmp_path / "model")


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def make_app(cleanup):
    def build(model, token=None, **options):
        service = Service(ServeSettings(model=str(model), **options))
        cleanup.callback(service.stop)
        return build_app(service, token), service

    return build


@pytest.fixture
def make_client(make_app, cleanup):
    def start(*arguments, **options):
        app, service = make_app(*arguments, **options)
        client = cleanup.enter_context(TestClient(app, base_url="http://127.0.0.1"))
        client.service = service
        return client

    return start


@pytest.fixture
def serve_app(cleanup):
    """Returns a function that serves an application on a loopback port, in a thread, and returns its URL."""

    def start(app):
        listening_socket = socket.create_server(("127.0.0.1", 0))
        server = create_http_server(app)
        thread = threading.Thread(target=server.run, args=([listening_socket],), daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(setattr, server, "should_exit", True)
        wait_until(lambda: server.started)
        return f"http://127.0.0.1:{listening_socket.getsockname()[1]}"

    return start


@pytest.fixture
def start_server(make_app, serve_app):
    """Returns a function that takes the arguments of `make_app`, and returns the URL of a running server."""
    return lambda *arguments, **options: serve_app(make_app(*arguments, **options)[0])
