"""The Ray Serve deployment. `serve deploy` imports `application`."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from fastapi import FastAPI
from pydantic import SecretStr
from ray import serve

from kgc_ray.distributed.ray_internals import delete_kv_value, get_kv_value, list_kv_keys, put_kv_value
from kgc_ray.distributed.resources import ClusterResources
from kgc_ray.distributed.session import is_embedded
from kgc_ray.errors import ClusterError
from kgc_ray.inference.model_directory import read_manifest
from kgc_ray.progress import show_logs
from kgc_ray.serve.app import build_app
from kgc_ray.serve.metrics import Metrics
from kgc_ray.serve.service import Service, suppress_progress_logs
from kgc_ray.serve.settings import TOKEN_VARIABLE, ServeSettings
from kgc_ray.storage import Directory

_APPLICATION_NAME = "kgc"
_EXTRA_ONGOING_REQUESTS = 64  # for health checks, scrapes and searches while a replica is full
_TARGET_ONGOING_REQUESTS = 16  # per replica; above it the autoscaler adds replicas
_UPSCALE_DELAY_SECONDS = 10  # minimum duration of high load before a replica is added
_HEALTH_CHECK_INTERVAL_SECONDS = 2
_SNAPSHOT_TTL_SECONDS = 20  # age at which a stopped replica's metrics are deleted


@serve.deployment(
    logging_config={"log_level": "WARNING", "enable_access_log": False},
    health_check_period_s=_HEALTH_CHECK_INTERVAL_SECONDS,
    max_surge_percent=100,
)
@serve.ingress()
class RankerService:
    """One replica: a `Service` behind the HTTP application. An empty `token` disables authentication."""

    def __init__(self, settings: ServeSettings, token: SecretStr, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        show_logs()
        suppress_progress_logs()
        self._token = token
        replica_id = serve.get_replica_context().replica_id.unique_id
        self._service = Service(settings, Metrics(replica_id, _exchange_snapshots))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._service, self._token.get_secret_value() or None)


def application(settings: ServeSettings) -> Any:
    """Return the Ray Serve application for `settings`. Serve config files import this function by its name."""
    manifest = read_manifest(Directory(settings.model))
    resources = ClusterResources.from_cluster()
    gpus_per_replica = float(resources.max_gpus > 0 and manifest.uses_gpu) if settings.gpus is None else settings.gpus
    max_replicas = settings.max_replicas
    if gpus_per_replica * max_replicas > resources.max_gpus:
        raise ClusterError(
            f"{max_replicas} replica(s) need {gpus_per_replica * max_replicas:g} GPUs, and this cluster can have "
            f"{resources.max_gpus}."
        )
    scaling_options: dict[str, Any] = {"num_replicas": max_replicas}
    if max_replicas > settings.workers:
        scaling_options = {
            "autoscaling_config": {
                "min_replicas": settings.workers,
                "max_replicas": max_replicas,
                "target_ongoing_requests": _TARGET_ONGOING_REQUESTS,
                "upscale_delay_s": _UPSCALE_DELAY_SECONDS,
            }
        }
    deployment = RankerService.options(  # type: ignore[attr-defined]
        **scaling_options,
        # A replica runs `thread_count` threads but reserves one CPU, so that other jobs can still be scheduled.
        ray_actor_options={"num_cpus": 1, "num_gpus": gpus_per_replica},
        # Above the replica's own limits, or the proxy would queue health checks behind stalled uploads.
        max_ongoing_requests=settings.queue + settings.max_uploads + _EXTRA_ONGOING_REQUESTS,
        max_queued_requests=settings.queue,
    )
    thread_count = resources.allocate_workers(max_replicas, 0, is_compute_bound=True).cpus_per_worker
    return deployment.bind(settings, SecretStr(os.environ.get(TOKEN_VARIABLE, "")), thread_count)


@contextmanager
def deploy_application(settings: ServeSettings, host: str, port: int) -> Iterator[None]:
    """Serve the application at `host`:`port` for the duration of the block."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    bound_application = application(settings)
    with ExitStack() as cleanup:
        try:
            # At a lower level the proxy logs a warning for every rejected request.
            serve.start(http_options={"host": host, "port": port}, logging_config={"log_level": "ERROR"})
            # Registered first, because a cluster would complete and keep an interrupted deployment.
            cleanup.callback(_delete_application)
            serve.run(bound_application, name=_APPLICATION_NAME)
        except (RuntimeError, serve.exceptions.RayServeException) as error:
            last_line = str(error).strip().rpartition("\n")[2]
            raise ClusterError(f"Serving failed: {last_line}") from error
        yield


def _delete_application() -> None:
    """Delete the application, and shut Serve down on a cluster that has no other application."""
    if is_embedded() or serve.status().applications.keys() - {_APPLICATION_NAME}:
        serve.delete(_APPLICATION_NAME)  # an embedded Ray's shutdown stops Serve, with less log output
    else:
        serve.shutdown()


def _exchange_snapshots(replica_id: str, snapshot: str) -> dict[str, str]:
    """A `SnapshotExchange` through the cluster's key-value store. Expired snapshots are deleted."""
    prefix = f"kgc-metrics/{serve.get_replica_context().app_name}/"
    put_kv_value(prefix + replica_id, json.dumps([time.time(), snapshot]))
    snapshots = {}
    for key in list_kv_keys(prefix):
        timestamp, text = json.loads(get_kv_value(key) or "[0, null]")  # another replica may have deleted `key`
        if timestamp > time.time() - _SNAPSHOT_TTL_SECONDS:
            snapshots[key.removeprefix(prefix)] = text
        else:
            delete_kv_value(key)
    return snapshots
