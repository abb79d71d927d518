"""Fixtures for the storage tests: an S3 server on loopback, and small stored models."""

import shutil

import boto3
import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication
from moto.s3.models import s3_backends
from moto.server import ThreadedMotoServer

from benchmarks.serving import find_free_port
from tests.helpers import CHECKOUT, make_s3_environment


@pytest.fixture
def bucket(monkeypatch):
    port = find_free_port()
    for name, value in make_s3_environment(port).items():
        monkeypatch.setenv(name, value)
    s3_server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    s3_server.start()
    boto3.client("s3").create_bucket(Bucket="runs")
    yield "s3://runs"
    s3_server.stop()
    s3_backends.reset()  # the objects are global to the process


@pytest.fixture
def stored_models(tmp_path):
    """A directory with the models `fused`, `kermit`, `cosign` and `dated`."""
    shutil.unpack_archive(CHECKOUT / "tests/stored/format-1.zip", tmp_path / "stored")
    return tmp_path / "stored"


@pytest.fixture
def before_s3_write(monkeypatch):
    """A list of callbacks that the S3 server runs before each write. It denies the request if one returns True."""
    callbacks, dispatch = [], DomainDispatcherApplication.__call__

    def dispatch_or_deny(application, environ, start_response):
        if environ["REQUEST_METHOD"] in ("GET", "HEAD") or not any(callback(environ) for callback in callbacks):
            return dispatch(application, environ, start_response)
        start_response("403 Forbidden", [("Content-Length", "0")])
        return []

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", dispatch_or_deny)
    return callbacks
