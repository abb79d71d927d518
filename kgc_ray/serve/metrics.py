"""Prometheus metrics. A scrape reaches one replica, which also reports the latest snapshots of the others."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Publishes (replica id, snapshot), and returns every replica's snapshot by id. A snapshot is in Prometheus text format.
SnapshotExchange = Callable[[str, str], dict[str, str]]
_BATCH_SIZE_BUCKETS = [1, 2, 4, 8, 16, 32, 64]  # upper bounds of the histogram's buckets


def _return_local_snapshot(replica_id: str, snapshot: str) -> dict[str, str]:
    return {replica_id: snapshot}


# `ray.serve.metrics` exports through each node's dashboard agent only, so it cannot supply the `/metrics` route.
class Metrics:
    """The metrics of one replica. `exchange` connects it to the others; by default there are none."""

    def __init__(self, replica_id: str = "0", exchange: SnapshotExchange = _return_local_snapshot) -> None:
        self._replica_id = replica_id
        self._exchange = exchange
        self._registry = registry = CollectorRegistry()
        self.request_count = Counter("kgc_requests", "Responses sent.", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "kgc_request_seconds", "Time from a request to its response.", ["route"], registry=registry
        )
        self.batch_sizes = Histogram(
            "kgc_batch_queries", "Queries per scored batch.", registry=registry, buckets=_BATCH_SIZE_BUCKETS
        )
        self.queued_queries = Gauge("kgc_queued_queries", "Queries admitted and not yet answered.", registry=registry)
        self.model_info = Gauge("kgc_model_info", "The loaded model.", ["version"], registry=registry)
        self.failed_loads = Counter("kgc_failed_loads", "New model versions that failed to load.", registry=registry)

    def publish_snapshot(self) -> dict[str, str]:
        """Publish this replica's metrics, and return the latest snapshot of every replica by id."""
        return self._exchange(self._replica_id, generate_latest(self._registry).decode())

    def render_all_replicas(self) -> bytes:
        """Return every replica's metrics in Prometheus text format, with a `replica` label on each sample."""
        return generate_latest(_SnapshotCollector(self.publish_snapshot()))


@dataclass(frozen=True)
class _SnapshotCollector:
    """A Prometheus collector that merges the metric families of several replicas."""

    snapshots: dict[str, str]  # by replica id

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for replica_id, snapshot in self.snapshots.items():
            for family in text_string_to_metric_families(snapshot):
                if family.name.endswith("_created"):
                    continue
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [
                    sample._replace(labels=sample.labels | {"replica": replica_id}) for sample in family.samples
                ]
        return families.values()


class MetricsMiddleware:
    """ASGI middleware that records the status and latency of each HTTP response in `metrics`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's template, because raw paths would give the label an unbounded number of values.
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.request_count.labels(route, message["status"]).inc()
                self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)
            await send(message)

        await self._app(scope, receive, record_and_send)
