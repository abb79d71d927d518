"""`kgc serve` as a process, without Ray and on Ray Serve."""

import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
import pytest
import torch

import kgc_ray
from benchmarks.serving import find_free_port, is_healthy, wait_for_server, wait_until
from tests.helpers import assert_processes_exit, assert_same_answers, kill_process_tree, post_json
from tests.serve.clients import (
    QUERY,
    assert_mixed_requests_succeed,
    assert_stalled_uploads_block_nothing,
    count_statuses,
    start_upload,
)

pytestmark = pytest.mark.slow
ON_RAY = ("--address", "local")


@contextmanager
def run_server(model, *options, **environment):
    """Run `kgc serve` with a low limit on open files. Afterwards, assert that it stops cleanly on SIGTERM."""
    port = find_free_port()
    command = [sys.executable, "-m", "kgc_ray", "serve", str(model), "--port", str(port), *options]
    log_path = model.with_name("server.log")
    with log_path.open("w") as log_file:
        shell_command = ["sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh", *command]
        process = psutil.Popen(shell_command, stderr=log_file, env=os.environ | environment)
    process.url, process.model, process.log_path = f"http://127.0.0.1:{port}", model, log_path
    try:
        wait_for_server(process, f"{process.url}/healthz")
        yield process
        if process.poll() is None:
            descendants = process.children(recursive=True)
            process.terminate()
            assert process.wait(60) == 0
            assert_processes_exit(descendants)
    finally:
        if process.poll() is None:
            kill_process_tree(process)
        print(log_path.read_text()[-5_000:])


@pytest.fixture(scope="module", params=[(), ON_RAY], ids=["in_process", "on_ray"])
def served(request, fused_directory, tmp_path_factory):
    with run_server(
        shutil.copytree(fused_directory, tmp_path_factory.mktemp("served") / "model"), *request.param
    ) as process:
        process.is_on_ray = request.param == ON_RAY
        yield process


def test_simultaneous_mixed_requests_succeed(served):
    assert_mixed_requests_succeed(served.url)


@pytest.mark.parametrize("upload_count", [600, 1_300])
def test_stalled_uploads_block_nothing(served, upload_count):
    assert_stalled_uploads_block_nothing(served.url, upload_count)
    assert served.log_path.read_text().count("Traceback") == 0


def test_model_reload_fails_no_request(served):
    url, statuses = f"{served.url}/v1/predict", []

    def is_reloaded():
        status, response = post_json(url, QUERY | {"include_known": True})
        statuses.append(status)
        return status != 200 or any(answer["known"] and answer["name"] == "Italy" for answer in response["answers"])

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(wait_until, is_reloaded) for _ in range(4)]
        updated = kgc_ray.update(served.model, [("Lisbon", "part of", "Italy")], served.model, force=True)
        assert not wait(clients, timeout=120).not_done
    assert set(statuses) == {200}
    assert_same_answers(post_json(url, QUERY)[1], updated.predict(**QUERY).model_dump())


def test_only_ray_starts_replica_processes_and_replaces_a_killed_one(served):
    replicas = [child for child in served.children(recursive=True) if "ServeReplica" in str(child.cmdline())]
    assert len(replicas) == served.is_on_ray
    url = f"{served.url}/v1/predict"
    before = post_json(url, QUERY)
    for replica in replicas:
        replica.kill()
    while (after := post_json(url, QUERY))[0] != 200:
        assert after[0] in (500, 503)
    assert after == before


def test_one_replica_loads_no_ray_checks_the_token_and_stops_cleanly(model_copy):
    with run_server(model_copy, "--gpus", "0", "--allow-host", "graph.test", KGC_TOKEN="secret") as server:
        if sys.platform == "linux":
            assert not [region.path for region in server.memory_maps() if Path(region.path).stem == "_raylet"]
        url = f"{server.url}/v1/predict"
        assert post_json(url, QUERY)[0] == 401
        assert post_json(url, QUERY, Authorization="Bearer secret", Host="graph.test")[0] == 200
        assert count_statuses(server.url, [("GET", "/metrics", None), ("GET", "/", None)]) == {401: 1, 200: 1}
        for queue in ("suggestions", "findings"):  # each starts a background job
            request = Request(f"{server.url}/v1/review/{queue}", headers={"Authorization": "Bearer secret"})
            urlopen(request, timeout=60).close()
        with start_upload(server.url):
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
    assert not is_healthy(f"{server.url}/healthz")
    assert [line.split()[0] for line in server.log_path.read_text().splitlines()] == ["Serving"]


def test_port_in_use_is_reported(kgc, fused_directory):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        result = kgc("serve", fused_directory, "--port", other_server.getsockname()[1])
    assert result.code == 2
    assert "Choose another --port" in result.err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu_is_reported(kgc, fused_directory):
    result = kgc("serve", fused_directory, "--port", find_free_port(), "--gpus", 0.5)
    assert result.code == 2
    assert "--gpus 0.5 needs a GPU" in result.err
