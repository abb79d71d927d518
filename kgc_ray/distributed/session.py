"""Ray sessions: starting an embedded Ray that uses only loopback, or joining a cluster."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from kgc_ray.distributed.ray_internals import get_cpu_count, reload_environment
from kgc_ray.errors import ClusterError
from kgc_ray.progress import log

EMBEDDED_ADDRESS = "local"
_MIN_EMBEDDED_CPUS = 2  # logical CPUs of an embedded Ray, so that two workers fit on any machine
_CONNECT_TIMEOUT_SECONDS = 5  # bounds the check that a head node is listening

_COMMON_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # Ray may send one report even with statistics off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would build a second environment
    "RAY_DEDUP_LOGS": "0",
}
_EMBEDDED_FLAG_VARIABLE = "KGC_EMBEDDED_RAY"
_EMBEDDED_VARIABLES = {
    _EMBEDDED_FLAG_VARIABLE: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback and looks up no address, on Linux too
    "RAY_AUTH_MODE": "token",  # Serve replicas listen on every interface
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # an extra process, unnecessary on one machine
    "RAY_worker_niceness": "0",  # at Ray's low priority, workers never finish starting on a busy machine
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray warns about its internal calls
}


@contextmanager
def open_ray_session(address: str | None) -> Iterator[None]:
    """Join the cluster at `address` for the block, or start an embedded Ray if `address` is None or `local`.

    A session that the caller has already initialized is reused, and left open.
    """
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # stdout is for results; Ray forwards worker logs to it
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            stack.enter_context(override_environment(_COMMON_VARIABLES))
            should_embed = address in (None, EMBEDDED_ADDRESS)
            stack.enter_context(_start_embedded_ray() if should_embed else _join_cluster(str(address)))
        yield


def is_embedded() -> bool:
    """Return whether this process is the driver or a worker of an embedded Ray."""
    return _EMBEDDED_FLAG_VARIABLE in os.environ


@contextmanager
def _start_embedded_ray() -> Iterator[None]:
    variables = _EMBEDDED_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with ExitStack() as stack:
        stack.callback(reload_environment)
        stack.enter_context(override_environment(variables))
        # Ray probes cloud metadata addresses unless its HOME holds this file. Workers use the real HOME.
        private_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="kgc-ray-"))
        Path(private_home, "ray_bootstrap_config.yaml").write_text("{}")
        worker_environment = {"env_vars": {"HOME": str(Path.home())}}

        import ray

        reload_environment()
        stack.callback(ray.shutdown)
        log.info("Starting an embedded Ray.")
        with override_environment({"HOME": private_home, "PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                EMBEDDED_ADDRESS,
                num_cpus=max(_MIN_EMBEDDED_CPUS, get_cpu_count()),
                include_dashboard=False,
                logging_level=logging.ERROR,
                runtime_env=worker_environment,
            )
        yield


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    if "://" in address:  # Ray Data and Ray Train do not work through Ray Client
        raise ClusterError(f"Give the head's HOST:PORT, not {address}. From outside a cluster, use `ray job submit`.")
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:  # `ray.init` would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_TIMEOUT_SECONDS).close()
        except (OSError, ValueError, OverflowError):
            raise ClusterError(f"No Ray head answers at {address}. Give its HOST:PORT, or `auto` on a node.") from None

    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise ClusterError(f"Cannot join Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def override_environment(values: dict[str, str]) -> Iterator[None]:
    """Set the environment variables `values` for the block."""
    previous_values = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous_values)
