"""The time from starting `kgc serve` until it is healthy, and its memory, without Ray and on an embedded Ray."""

import sys
import time

import psutil

from benchmarks.serving import find_free_port, wait_for_server

_OPTIONS_BY_MODE = {"without_ray": [], "on_ray": ["--address", "local"]}


def run_benchmark(model):
    """Start and stop a server of `model` in each mode, and return the seconds and GiB of each."""
    results = {}
    for mode, options in _OPTIONS_BY_MODE.items():
        port = find_free_port()
        start_time = time.perf_counter()
        server = psutil.Popen([sys.executable, "-m", "kgc_ray", "serve", str(model), "--port", str(port), *options])
        try:
            wait_for_server(server, f"http://127.0.0.1:{port}/healthz")
            seconds = time.perf_counter() - start_time
            unique_bytes = sum(process.memory_full_info().uss for process in (server, *server.children(recursive=True)))
            results[mode] = {"seconds": round(seconds, 1), "gib": round(unique_bytes / 2**30, 2)}
        finally:
            server.terminate()
            server.wait()
    return results
