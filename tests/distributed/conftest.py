"""Two Ray nodes of one CPU each, with separate directories, and an S3 server. All are on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HOME
from ray.job_submission import JobSubmissionClient

from benchmarks.serving import find_free_port, wait_until
from kgc_ray.distributed.ray_internals import reload_environment
from kgc_ray.storage import Directory
from tests.helpers import CHECKOUT, kill_process_tree, make_s3_environment

WEED = os.environ.get("WEED") or shutil.which("weed")


class Cluster:
    """A head and one worker node, whose processes end when `stack` closes."""

    def __init__(self, stack):
        self._stack = stack
        self.directories = []
        self.llm_key = f"sk-{secrets.token_hex(16)}"
        port = find_free_port()
        dashboard_port = find_free_port()
        self.address = f"127.0.0.1:{port}"
        self.dashboard_url = f"http://127.0.0.1:{dashboard_port}"
        system_config = json.dumps({"health_check_period_ms": 1_000, "health_check_initial_delay_ms": 1_000})
        options = f"--head --block --port={port} --dashboard-port={dashboard_port} --num-cpus=1 --num-gpus=0".split()
        self._start_process(
            lambda directory: ["ray", "start", *options, f"--temp-dir={directory}", f"--system-config={system_config}"],
            OPENAI_API_KEY=self.llm_key,
        )
        self._job_client = wait_until(lambda: _call_or_none(lambda: JobSubmissionClient(self.dashboard_url)))
        self.add_node()

    def _start_process(self, make_command, **environment):
        directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        environment |= dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR", "KGC_CACHE"), str(directory))
        process = psutil.Popen(make_command(directory), cwd=directory, env=os.environ | environment)
        self._stack.callback(lambda: process.poll() is not None or kill_process_tree(process))
        self.directories.append(directory)
        return process

    def add_node(self, gpu_count=0):
        script = CHECKOUT / "tests/distributed/node.py"
        self.node = self._start_process(
            lambda directory: [sys.executable, script, self.address, directory, str(gpu_count)]
        )
        wait_until(lambda: _call_or_none(self._count_nodes) == 2)

    def kill_node(self):
        kill_process_tree(self.node)

    def replace_node(self, gpu_count):
        self.kill_node()
        wait_until(lambda: _call_or_none(self._count_nodes) == 1)
        self.add_node(gpu_count)

    def _count_nodes(self):
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{self.dashboard_url}/api/v0/nodes", headers=headers)
        ) as response:
            return sum(node["state"] == "ALIVE" for node in json.load(response)["data"]["result"]["result"])

    def run_job_command(self, *arguments):
        command = ["ray", "job", arguments[0], "--address", self.dashboard_url, *map(str, arguments[1:])]
        result = subprocess.run(command, capture_output=True, text=True, cwd=CHECKOUT)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def submit_job(self, job, *arguments):
        """Submit `jobs/{job}.py` with `arguments`, and return the job id."""
        job_id = f"{job}-{secrets.token_hex(4)}"
        options = ("--no-wait", "--submission-id", job_id, "--working-dir", ".")
        self.run_job_command("submit", *options, "--", "python", f"jobs/{job}.py", *arguments)
        return job_id

    def has_job_ended(self, job_id):
        return self._job_client.get_job_status(job_id).is_terminal()

    def get_job_logs(self, job_id):
        return self._job_client.get_job_logs(job_id)

    def wait_for_job(self, job_id):
        """Wait until the job has succeeded, and return its logs."""
        wait_until(lambda: self.has_job_ended(job_id), timeout=400, interval=0.5)
        output = self.get_job_logs(job_id)
        assert self._job_client.get_job_status(job_id) == "SUCCEEDED", output
        return output

    def run_job(self, job, *arguments):
        return self.wait_for_job(self.submit_job(job, *arguments))


def _call_or_none(function):
    """Return `function()`, or None if the server that it calls is not ready."""
    with suppress(OSError, KeyError):
        return function()


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not WEED:
        pytest.skip("needs SeaweedFS's weed, on the path or in WEED")
    directory = tmp_path_factory.mktemp("weed")
    ports = {
        f"{service}.port{suffix}": find_free_port()
        for service in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    }
    options = ports | {"ip": "127.0.0.1", "dir": directory, "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 512}
    options |= {"master.telemetry": "false", "master.electionTimeout": "1s", "volume.max": 40}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in make_s3_environment(ports["s3.port"]).items():
            patch.setenv(name, value)
        command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        process = psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            root = Directory("s3://runs?allow_bucket_creation=true")
            wait_until(lambda: _call_or_none(lambda: root.filesystem.create_dir("runs") or True), interval=0.5)
            wait_until(lambda: _call_or_none(lambda: root.write_bytes("ready", b"yes") or True), interval=0.5)
            yield "s3://runs"
        finally:
            kill_process_tree(process)


@pytest.fixture(scope="module")
def cluster(bucket):
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_HOME": HF_HOME,
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
    }
    with ExitStack() as stack:
        stack.callback(reload_environment)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in variables.items():
            patch.setenv(name, value)
        reload_environment()
        yield Cluster(stack)


@pytest.fixture(scope="module")
def graph(bucket, europe_directory):
    for path in europe_directory.iterdir():
        Directory(f"{bucket}/europe").write_bytes(path.name, path.read_bytes())
    return f"{bucket}/europe"
