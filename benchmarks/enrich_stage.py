"""Throughput of the enrichment stage on Ray Data: every query of a graph, against a mock server with no latency."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import psutil

import kgc_ray
from benchmarks.mock_llm_server import MODEL, MockLlmServer

_SAMPLING_INTERVAL_SECONDS = 5  # between memory measurements


def run_benchmark(graph, settings, workers):
    """Enrich `graph` on `workers` actors, and return the throughput and the memory use over time."""
    split_graph = kgc_ray.load_graph(graph)
    memory_samples = []
    with (
        MockLlmServer(keep_prompts=False) as server,
        tempfile.TemporaryDirectory() as output_directory,
        ThreadPoolExecutor() as pool,
    ):
        options = {"llm": f"openai:{MODEL}", "llm_url": server.url, "settings": settings, "workers": workers}
        start_time = time.perf_counter()
        future = pool.submit(kgc_ray.enrich, split_graph, output_directory, **options)
        while not wait([future], timeout=_SAMPLING_INTERVAL_SECONDS).done:
            memory_samples.append((server.calls, measure_process_tree_gib()))
        report = future.result()
        seconds = time.perf_counter() - start_time
    call_counts, gib = np.array(memory_samples).T
    return {
        "queries_per_second": round(report.queries.done / seconds),
        "graph": graph,
        "queries": report.queries.done,
        "failed": report.queries.failed,
        "server_calls": server.calls,
        "seconds_with_start_up": round(seconds),
        "peak_gib": round(gib.max(), 2),
        "gib_by_quarter": [
            round(float(gib[call_counts <= server.calls * quarter / 4].max(initial=0)), 2) for quarter in (1, 2, 3, 4)
        ],
    }


def measure_process_tree_gib():
    """Return the memory of this process and its descendants in GiB, counting shared pages once."""
    total_bytes = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss
    return total_bytes / 2**30
