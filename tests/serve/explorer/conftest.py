"""Chromium, and two replicas behind one address, on a static graph and on a graph with dates."""

import itertools
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.serving import wait_until
from kgc_ray.inference.review import ReviewStore
from kgc_ray.serve.app import build_app
from kgc_ray.serve.service import Service
from kgc_ray.serve.settings import ServeSettings
from kgc_ray.storage import Directory
from tests.chromium import launch_chromium
from tests.serve.explorer.graphs import DAY, build_extended_model

expect.set_options(timeout=60_000)


@dataclass
class Site:
    """A served model."""

    url: str
    model: Path
    services: list[Service]

    @property
    def ranker(self):
        return self.services[0].sync_decisions().ranker

    @property
    def time(self):
        return DAY if self.ranker.graph.full_graph.is_temporal else None

    def name_fact(self, head, relation, tail):
        return {"head": head, "relation": relation, "tail": tail, "time": self.time}

    def read_store(self):
        return ReviewStore(Directory(self.model))

    def wait_for_reload(self):
        wait_until(lambda: all(service.loaded_model.is_current() for service in self.services))


def start_replicas(stack, model, **options):
    """Return two services of `model`, which `stack` stops."""
    services = [Service(ServeSettings(model=str(model), **options)) for _ in range(2)]
    for service in services:
        stack.callback(service.stop)
    return services


def build_round_robin_app(services):
    """Return an ASGI application that sends successive requests to successive `services`."""
    apps = itertools.cycle([build_app(service, None) for service in services])

    async def dispatch_request(scope, receive, send):
        await next(apps)(scope, receive, send)

    return dispatch_request


@pytest.fixture(scope="session", params=["fused_directory", "temporal_directory"], ids=["static", "dated"])
def extended_model(request, tmp_path_factory):
    return build_extended_model(request.getfixturevalue(request.param), tmp_path_factory.mktemp("extended"))


@pytest.fixture(scope="module")
def shared_replicas(extended_model, tmp_path_factory):
    model = shutil.copytree(extended_model, tmp_path_factory.mktemp("served") / "model")
    with ExitStack() as stack:
        services = start_replicas(stack, model)
        yield model, services, build_round_robin_app(services)


@pytest.fixture
def site(shared_replicas, serve_app):
    """The module's replicas, with no decision stored."""
    model, services, app = shared_replicas
    Directory(model).get_sibling(".review").delete_tree()
    return Site(serve_app(app), model, services)


@pytest.fixture
def make_site(extended_model, tmp_path, serve_app, cleanup):
    """Returns a function that serves a private copy of the model, with the given settings."""

    def start_site(**options):
        model = shutil.copytree(extended_model, tmp_path / "model")
        services = start_replicas(cleanup, model, **options)
        return Site(serve_app(build_round_robin_app(services)), model, services)

    return start_site


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def open_page(browser):
    """Returns a function that opens a page as a new reviewer. A script error or an external request fails the test."""
    pages, errors = [], []

    def create_page(**options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
        pages.append(page)
        return page

    yield create_page
    for page in pages:
        assert page.evaluate("window.ran") is None
        page.close()
    assert not errors


@pytest.fixture
def page(open_page):
    return open_page()
