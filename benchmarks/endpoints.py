"""The latency of each route of a served model, one request at a time."""

import json
import time
import urllib.request
from collections import defaultdict
from urllib.parse import urlencode

import numpy as np

from benchmarks.serving import run_server, sample_distinct_queries, wait_until
from kgc_ray.inference.model_directory import read_model
from kgc_ray.storage import Directory

_BATCH_SIZE = 16  # queries in one request to predict/batch


def run_benchmark(model, rounds):
    """Call each route `rounds` times, and return its median latency."""
    queries = sample_distinct_queries(read_model(Directory(model)).graph, (_BATCH_SIZE + 1) * rounds)
    latencies = defaultdict(list)
    start_time = time.perf_counter()
    with run_server(model) as url:
        result = {"seconds_to_start": round(time.perf_counter() - start_time, 1)}

        def call_route(route, body=None, **parameters):
            content = body and json.dumps(body).encode()
            route_url = f"{url}/v1/{route}?{urlencode(parameters)}"
            request = urllib.request.Request(route_url, content, {"Content-Type": "application/json"})
            send_time = time.perf_counter()
            with urllib.request.urlopen(request) as response:
                value = json.load(response)
            latencies[route].append(time.perf_counter() - send_time)
            return value

        for round_index in range(rounds):
            query, *batch = queries[round_index::rounds]
            answer = call_route("predict", query)["answers"][0]
            call_route("predict/batch", {"queries": batch})
            call_route("score", {"facts": [{"head": answer["id"], "tail": answer["id"]} | query]})
            call_route("entities", q=answer["name"][:4])
            call_route("entity", id=answer["id"])
            call_route("entity/missing", id=answer["id"])
            call_route("relations")
        start_time = time.perf_counter()
        wait_until(lambda: call_route("review/suggestions")["ready"], timeout=900, interval=0.5)
        result["seconds_to_first_suggestions"] = round(time.perf_counter() - start_time, 1)
    return result | {"median_ms": {route: round(1_000 * np.median(seconds)) for route, seconds in latencies.items()}}
