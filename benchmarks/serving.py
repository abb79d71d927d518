"""Shared by the serving benchmarks and the tests: a server on loopback, query samples and a load generator."""

import asyncio
import itertools
import json
import socket
import time
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple

import aiohttp
import numpy as np

from kgc_ray.distributed.session import open_ray_session
from kgc_ray.graph.facts import format_time
from kgc_ray.serve.settings import ServeSettings


class Response(NamedTuple):
    """The outcome of one request sent by `send_requests`."""

    request_index: int
    status: int  # 0 for a connection error
    latency: float  # seconds
    end_time: float  # seconds since the first request
    value: object  # the extracted JSON, or the start of an error's body


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=240, interval=0.05):
    """Poll `condition` every `interval` seconds, and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within timeout={timeout} seconds"
        time.sleep(interval)
    return result


def is_healthy(url):
    """Return whether a GET of `url` returns status 200."""
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return response.status == 200
    except OSError:
        return False


def wait_for_server(process, url):
    """Wait until `url` is healthy. Fail if `process` exits first."""
    wait_until(lambda: is_healthy(url) or process.poll() is not None)
    assert process.poll() is None, f"the server for {url} did not start"


@contextmanager
def run_server(model, **options):
    """Serve the `model` directory on an embedded Ray with `ServeSettings` options, and yield its base URL."""
    with open_ray_session(None):
        from kgc_ray.serve.deployment import deploy_application

        port = find_free_port()
        with deploy_application(ServeSettings(model=str(model), **options), "127.0.0.1", port):
            yield f"http://127.0.0.1:{port}"


def sample_distinct_queries(graph, count):
    """Return `count` random distinct queries of all splits, as bodies for /v1/predict."""
    queries = graph.full_graph.facts.to_queries()[0].deduplicate()[0]
    queries = queries[np.random.default_rng(0).permutation(len(queries))[:count]]
    return [
        {
            "tail" if relation % 2 else "head": graph.entities.ids[entity],
            "relation": graph.relations.ids[relation // 2],
            "time": format_time(day) or None,
        }
        for entity, relation, day in zip(queries.entities, queries.relations, queries.times, strict=True)
    ]


def send_requests(url, bodies, connection_count, seconds=None, extract=lambda request_index, content: content):
    """POST each body once, or cycle through them for `seconds`. Return the `Response`s in order of completion.

    `extract` maps a successful response's JSON to the value that is kept. After an error, a client waits one second.
    """
    request_indices = itertools.cycle(range(len(bodies))) if seconds else iter(range(len(bodies)))
    responses = []

    async def run_client(session, start_time):
        for request_index in request_indices:
            send_time = time.perf_counter()
            if seconds and send_time - start_time > seconds:
                return
            try:
                async with session.post(url, json=bodies[request_index]) as response:
                    status = response.status
                    content = await response.read()
            except (aiohttp.ClientError, TimeoutError):
                status = 0
                content = b""
            end_time = time.perf_counter()
            value = extract(request_index, json.loads(content)) if status == 200 else content[:80]
            responses.append(Response(request_index, status, end_time - send_time, end_time - start_time, value))
            if status != 200:
                await asyncio.sleep(1)

    async def run_clients():
        start_time = time.perf_counter()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(run_client(session, start_time) for _ in range(connection_count)))

    asyncio.run(run_clients())
    return responses


def get_answer_ids(request_index, content):
    """Return the answers' ids from a /v1/predict response; an `extract` function for `send_requests`."""
    return [answer["id"] for answer in content["answers"]]
