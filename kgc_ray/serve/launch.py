"""The `serve` command: serve a model, in this process or on Ray Serve, until SIGINT or SIGTERM."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from kgc_ray.distributed.session import EMBEDDED_ADDRESS, open_ray_session
from kgc_ray.errors import SettingsError
from kgc_ray.inference.model_directory import read_manifest
from kgc_ray.progress import log
from kgc_ray.serve.auth import is_loopback
from kgc_ray.serve.http_server import create_http_server
from kgc_ray.serve.settings import TOKEN_VARIABLE, ServeSettings
from kgc_ray.storage import Directory

_OPEN_FILE_LIMITS = (65_536, 10_240)  # soft limits on file descriptors to try; the second is macOS's maximum


def serve_model(settings: ServeSettings, host: str, port: int, address: str | None) -> None:
    """Serve `settings.model` at `host`:`port` until interrupted.

    A single replica runs in this process, unless `address` is given. Otherwise the replicas run on Ray Serve, on the
    cluster at `address` or on an embedded Ray.
    """
    manifest = read_manifest(Directory(settings.model))  # reject an invalid model before anything starts
    if not (is_loopback(host) or os.environ.get(TOKEN_VARIABLE)):
        raise SettingsError(
            f"Other machines could read the graph through {host}. Set {TOKEN_VARIABLE} to a secret first."
        )
    if address in (None, EMBEDDED_ADDRESS):
        _open_listening_socket(host, port).close()
    _raise_open_file_limit()
    settings = settings.model_copy(update={"allowed_hosts": (host, *settings.allowed_hosts)})
    if address or settings.max_replicas > 1:
        _serve_on_ray(settings, host, port, address)
    else:
        _select_device(settings.gpus, uses_gpu=manifest.uses_gpu)
        _serve_in_process(settings, host, port)


def _serve_in_process(settings: ServeSettings, host: str, port: int) -> None:
    from kgc_ray.serve.app import build_app
    from kgc_ray.serve.service import Service, suppress_progress_logs

    _interrupt_on_signals()
    suppress_progress_logs()
    service = Service(settings)
    try:
        server = create_http_server(build_app(service, os.environ.get(TOKEN_VARIABLE) or None))
        with _open_listening_socket(host, port) as listening_socket, suppress(KeyboardInterrupt):
            _log_url(settings, host, port)
            server.run([listening_socket])
    finally:
        service.stop()


def _serve_on_ray(settings: ServeSettings, host: str, port: int, address: str | None) -> None:
    with open_ray_session(address):
        from kgc_ray.serve.deployment import deploy_application

        _interrupt_on_signals()
        with deploy_application(settings, host, port), suppress(KeyboardInterrupt):
            _log_url(settings, host, port)
            threading.Event().wait()


def _select_device(gpus: float | None, *, uses_gpu: bool) -> None:
    """Apply the `gpus` setting to this process, as Ray does for a replica. Call it before CUDA is initialized."""
    import torch

    if gpus and not torch.cuda.is_available():
        raise SettingsError(f"--gpus {gpus:g} needs a GPU, and this machine has none. Leave --gpus out.")
    if gpus == 0 or (gpus is None and not uses_gpu):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _open_listening_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SettingsError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None


def _raise_open_file_limit() -> None:
    """Raise the soft limit on file descriptors. At the usual 256 or 1,024, idle connections would block new ones."""
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in _OPEN_FILE_LIMITS:
        limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, limit), hard_limit))
            return


def _interrupt_on_signals() -> None:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGINT.

    Ray's SIGTERM handler prints a stack dump, and a shell script's background process ignores SIGINT.
    """
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.default_int_handler)


def _log_url(settings: ServeSettings, host: str, port: int) -> None:
    url_host = f"[{host}]" if ":" in host else host
    log.info(f"Serving {settings.model}. The explorer is at http://{url_host}:{port}/. Ctrl-C stops it.")
