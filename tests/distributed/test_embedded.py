"""The embedded Ray with default settings, monitored by an audit hook in every Python process."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

import kgc_ray
from benchmarks.mock_llm_server import MODEL
from benchmarks.serving import find_free_port, is_healthy, wait_until
from tests.helpers import (
    QUICK_KERMIT,
    QUICK_KERMIT_OPTIONS,
    assert_processes_exit,
    assert_same_validations,
    kill_process_tree,
)

pytestmark = pytest.mark.slow

# Logs and blocks every connection or lookup of a non-local address.
AUDIT_HOOK = """
import os, sys

def audit_socket_event(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else "localhost"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] or "localhost"
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if not host.startswith("127.") and host not in ("localhost", "::1", "0.0.0.0", os.uname().nodename):
        with open(os.path.join(os.path.dirname(__file__), "external_hosts.txt"), "a") as log:
            print(event, host, sys.argv[0], file=log)
        raise OSError("blocked")

sys.addaudithook(audit_socket_event)
with open(os.path.join(os.path.dirname(__file__), "audited_pids.txt"), "a") as log:
    print(os.getpid(), file=log)
"""


@pytest.fixture
def start_kgc(tmp_path):
    """Starts `kgc` with two workers and no RAY_ or GLOO_ variables, so that the product must set its own."""
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK)
    (tmp_path / "home").mkdir()
    from huggingface_hub.constants import HF_HOME

    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    environment |= {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path / "home"), "HF_HOME": HF_HOME}
    processes = []

    def start_command(*arguments):
        command = [sys.executable, "-m", "kgc_ray", *map(str, arguments), "--workers", "2"]
        processes.append(psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0))
        return processes[-1]

    yield start_command
    for process in processes:
        if process.poll() is None:
            kill_process_tree(process)
    external_log = tmp_path / "external_hosts.txt"
    assert not external_log.exists(), external_log.read_text()
    assert len((tmp_path / "audited_pids.txt").read_text().split()) > 5


def find_children(process, title):
    child_ids = {child.pid for child in process.children(recursive=True)}
    processes = psutil.process_iter(["cmdline"])
    return [child for child in processes if child.pid in child_ids and title in str(child.info["cmdline"])]


def test_two_workers_resume_after_sigint_and_sigkill_and_equal_one_process(start_kgc, europe_directory, tmp_path):
    options = (*QUICK_KERMIT_OPTIONS, "--set", "epochs=6", "--json")
    arguments = ("train", europe_directory, "--out", tmp_path / "two", *options)
    checkpoint_path = tmp_path / "two.partial/latest.safetensors"
    job = start_kgc(*arguments)
    wait_until(lambda: checkpoint_path.exists() or job.poll() is not None)
    assert not find_children(job, "PlacementGroupCleaner")
    sockets = [connection for worker in find_children(job, "RayTrainWorker") for connection in worker.net_connections()]
    listening_hosts = {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host in listening_hosts} == {"127.0.0.1"}
    descendants = job.children(recursive=True)
    os.killpg(job.pid, signal.SIGINT)
    assert job.communicate(timeout=60)[0] == ""
    assert job.returncode == 130
    assert_processes_exit(descendants)
    assert not (tmp_path / "two").exists()

    previous_mtime = checkpoint_path.stat().st_mtime_ns
    job = start_kgc(*arguments)
    wait_until(lambda: job.poll() is not None or checkpoint_path.stat().st_mtime_ns > previous_mtime)
    find_children(job, "RayTrainWorker")[0].kill()
    descendants = job.children(recursive=True)
    assert job.communicate()[0].startswith('{"model"')
    assert job.returncode == 0
    assert_processes_exit(descendants)

    ranker = kgc_ray.load_model(tmp_path / "two")
    assert ranker.manifest.training["workers"] == 2
    expected = kgc_ray.train(europe_directory, tmp_path / "one", settings=QUICK_KERMIT | {"epochs": 6})
    assert_same_validations(ranker, expected)


def test_killing_an_actor_and_then_the_job_repeats_only_calls_in_flight(
    start_kgc, europe, europe_directory, server, tmp_path
):
    server.delay = 0.05
    concurrency = 2
    llm = {"llm": f"openai:{MODEL}", "llm_url": server.url}
    kgc_ray.enrich(europe, tmp_path / "text", max_calls=len(europe.relations), **llm)
    options = ("--llm", llm["llm"], "--llm-url", server.url, "--set", f"concurrency={concurrency}")
    job = start_kgc("enrich", europe_directory, "--out", tmp_path / "text", *options)
    wait_until(lambda: server.calls > 20 or job.poll() is not None)
    find_children(job, "MapWorker")[0].kill()
    wait_until(lambda: server.calls > 120 or job.poll() is not None)
    descendants = job.children(recursive=True)
    job.kill()
    assert_processes_exit(descendants, seconds=100)  # Ray's agents first retry reporting the failure for a minute

    server.delay = 0
    report = kgc_ray.enrich(europe, tmp_path / "text", **llm)
    assert report.complete
    assert 0 < report.queries.calls < report.queries.prompts - 100
    assert len(server.prompts) - len(set(server.prompts)) <= 2 * 2 * concurrency


def test_server_exits_without_a_traceback_during_startup(start_kgc, model_directory, capfd):
    port = find_free_port()
    job = start_kgc("serve", model_directory, "--port", port, "--address", "local")
    wait_until(lambda: find_children(job, "ServeReplica") or job.poll() is not None)
    descendants = job.children(recursive=True)
    job.terminate()
    job.communicate(timeout=60)
    assert_processes_exit(descendants)
    assert not is_healthy(f"http://127.0.0.1:{port}/healthz")
    assert not re.search("Traceback|SIGTERM received", capfd.readouterr().err)
