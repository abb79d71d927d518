"""Allocation of workers to a cluster's resources. An infeasible request raises, where Ray would wait indefinitely."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import ray
import yaml

from kgc_ray.distributed.session import is_embedded
from kgc_ray.errors import ClusterError
from kgc_ray.progress import log

SCHEDULING_TIMEOUT_SECONDS = 3_600  # bounds the wait for nodes to start or for other jobs to release resources
_RELEASE_TIMEOUT_SECONDS = 10  # bounds the wait for the previous stage's resources
_POLL_INTERVAL_SECONDS = 0.1  # between checks for released resources
_DEFAULT_CPU_WORKER_COUNT = 2  # bounds the workers of a stage without GPUs, if no count is given
_LAUNCHER_CONFIG_PATH = "~/ray_bootstrap_config.yaml"  # `ray up` writes it on the head node


@dataclass(frozen=True)
class WorkerAllocation:
    """A number of workers, and the resources that each reserves."""

    worker_count: int
    cpus_per_worker: int
    gpus_per_worker: int


@dataclass(frozen=True)
class ClusterResources:
    """The resources of a cluster's live nodes, and of those that its autoscaler can add."""

    nodes: list[dict[str, float]]  # the resources of each live node
    node_types: list[tuple[dict[str, float], int]]  # (resources of one node, maximum node count)
    _last_free_counts: dict[str, int] = field(default_factory=dict)  # by resource, after `wait_for_release`

    @classmethod
    def from_cluster(cls) -> "ClusterResources":
        """Return the resources of the connected cluster."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        autoscaler_node_types = [] if is_embedded() else read_node_types(Path(_LAUNCHER_CONFIG_PATH).expanduser())
        return cls(nodes, autoscaler_node_types or [(node, 1) for node in nodes])

    @property
    def max_gpus(self) -> int:
        """The number of GPUs at the cluster's maximum size."""
        return self._count_max_slots("GPU", 1)

    def allocate_workers(
        self, worker_count: int | None, gpus_per_worker: int, *, is_compute_bound: bool
    ) -> WorkerAllocation:
        """Return an allocation for `worker_count` workers, or raise `ClusterError` if the cluster cannot hold them.

        The default count fills the free GPUs, or one node's if none is free; on CPUs it is at most two. CPU workers
        divide the free CPUs. Workers that are not compute-bound reserve nothing.
        """
        if not is_compute_bound:
            return WorkerAllocation(worker_count or _DEFAULT_CPU_WORKER_COUNT, cpus_per_worker=0, gpus_per_worker=0)
        resource, amount = ("GPU", gpus_per_worker) if gpus_per_worker else ("CPU", 1)
        max_worker_count = self._count_max_slots(resource, amount)
        free_count = _get_free_count(resource)
        if worker_count is None and gpus_per_worker:
            free_slots = min(free_count // amount, self._count_live_slots("GPU", amount))
            slots_per_node = (int(resources.get("GPU", 0)) // amount for resources, _ in self.node_types)
            worker_count = free_slots or min(filter(None, slots_per_node), default=1)
        worker_count = worker_count or max(1, min(_DEFAULT_CPU_WORKER_COUNT, free_count))
        if worker_count > max_worker_count:
            raise ClusterError(
                f"{worker_count} worker(s) need {amount} {resource}(s) each, and this cluster can hold "
                f"{max_worker_count} such worker(s). Lower --workers, or add nodes."
            )
        if free_count < worker_count * amount:
            log.info(f"Waiting for {worker_count * amount} {resource}(s); {free_count} are free.")
        if gpus_per_worker:
            return WorkerAllocation(worker_count, cpus_per_worker=1, gpus_per_worker=gpus_per_worker)
        feasible_cpu_counts = (
            cpu_count
            for cpu_count in range(free_count // worker_count, 1, -1)
            if self._count_live_slots("CPU", cpu_count) >= worker_count
        )
        return WorkerAllocation(worker_count, cpus_per_worker=next(feasible_cpu_counts, 1), gpus_per_worker=0)

    def allocate_gpu_task(self) -> WorkerAllocation:
        """Return one worker with one GPU, and the smallest number of CPUs per GPU of any GPU node type."""
        gpu_nodes = [node for node in (*self.nodes, *(node for node, _ in self.node_types)) if node.get("GPU")]
        cpus_per_gpu = min(node.get("CPU", 0) // node["GPU"] for node in gpu_nodes)
        return WorkerAllocation(1, cpus_per_worker=max(1, int(cpus_per_gpu)), gpus_per_worker=1)

    def reallocate_workers(self, previous: WorkerAllocation) -> WorkerAllocation:
        """Return `previous`, or a smaller allocation if the cluster has lost nodes that it cannot replace."""
        if previous.gpus_per_worker:
            slot_count = max_worker_count = self._count_max_slots("GPU", previous.gpus_per_worker)
        else:
            slot_count = self._count_max_slots("CPU", previous.cpus_per_worker)
            max_worker_count = self._count_max_slots("CPU", 1)
        if slot_count >= previous.worker_count:
            return previous
        worker_count = min(previous.worker_count, max_worker_count)
        if not worker_count:
            raise ClusterError("The cluster has lost every node that could train. Add nodes, and run this again.")
        log.warning(f"The cluster has lost a node, so training continues with {worker_count} worker(s).")
        self.wait_for_release()
        return self.allocate_workers(worker_count, previous.gpus_per_worker, is_compute_bound=True)

    def wait_for_release(self) -> None:
        """Wait until the previous stage's resources are free, which Ray reports with a delay.

        Allocating earlier would give the next stage too few workers. Resources that other jobs hold are waited for
        only on the first call.
        """
        expected_counts = self._last_free_counts or {name: self._count_live_slots(name, 1) for name in ("CPU", "GPU")}
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        while time.monotonic() < deadline and any(
            _get_free_count(resource) < count for resource, count in expected_counts.items()
        ):
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._last_free_counts.update({resource: _get_free_count(resource) for resource in expected_counts})

    def _count_live_slots(self, resource: str, amount: int) -> int:
        """Return how many workers that each need `amount` of `resource` fit on the live nodes."""
        return sum(int(node.get(resource, 0)) // amount for node in self.nodes)

    def _count_max_slots(self, resource: str, amount: int) -> int:
        """Return how many workers that each need `amount` of `resource` fit at the cluster's maximum size."""
        slot_count = sum(int(node.get(resource, 0)) // amount * node_count for node, node_count in self.node_types)
        return max(slot_count, self._count_live_slots(resource, amount))


def _get_free_count(resource: str) -> int:
    return int(ray.available_resources().get(resource, 0))


def read_node_types(path: Path) -> list[tuple[dict[str, float], int]]:
    """Return (resources, maximum node count) for each node type in the cluster launcher's file `path`, if it exists.

    A running cluster does not report what its autoscaler can add.
    """
    config = yaml.safe_load(path.read_bytes()) if path.exists() else {}
    max_workers = config.get("max_workers", 0)
    node_types = []
    for name, node_type in config.get("available_node_types", {}).items():
        is_head = name == config["head_node_type"]
        max_count = 1 if is_head else min(node_type.get("max_workers", max_workers), max_workers)
        node_types.append((node_type.get("resources", {}), max_count))
    return node_types
