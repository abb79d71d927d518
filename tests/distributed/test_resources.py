"""Worker allocation, on mocked cluster resources."""

from types import SimpleNamespace

import pytest
import ray

from kgc_ray.distributed.resources import ClusterResources, WorkerAllocation
from kgc_ray.errors import ClusterError
from tests.helpers import CHECKOUT

HEAD_NODE = {"CPU": 8}


@pytest.fixture(autouse=True)
def free_resources(monkeypatch):
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 12})


def make_fixed_cluster(*nodes):
    return ClusterResources(list(nodes), [(node, 1) for node in nodes])


def test_allocation_includes_gpus_that_the_autoscaler_can_add(monkeypatch, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_bytes((CHECKOUT / "cluster.yaml").read_bytes())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray, "nodes", lambda: [{"Resources": HEAD_NODE, "Alive": True}])
    resources = ClusterResources.from_cluster()
    assert resources.reallocate_workers(WorkerAllocation(32, 1, 1)).worker_count == 32
    expected = WorkerAllocation(worker_count=4, cpus_per_worker=1, gpus_per_worker=1)
    assert resources.allocate_workers(None, 1, is_compute_bound=True) == expected
    assert resources.allocate_workers(16, 2, is_compute_bound=True).worker_count == 16
    for worker_count, gpus_per_worker in ((33, 1), (1, 8)):
        with pytest.raises(ClusterError, match="GPU"):
            resources.allocate_workers(worker_count, gpus_per_worker, is_compute_bound=True)


def test_cpu_workers_get_the_most_cpus_that_fit_on_the_nodes():
    resources = make_fixed_cluster(HEAD_NODE, {"CPU": 4})
    for worker_count, expected_cpus in ((1, 8), (2, 4), (5, 2), (12, 1)):
        assert resources.allocate_workers(worker_count, 0, is_compute_bound=True).cpus_per_worker == expected_cpus
    assert resources.allocate_workers(40, 0, is_compute_bound=False).cpus_per_worker == 0


def test_reallocation_shrinks_to_the_remaining_nodes_of_a_fixed_cluster(monkeypatch):
    monkeypatch.setattr("kgc_ray.distributed.resources._RELEASE_TIMEOUT_SECONDS", 0)
    previous = WorkerAllocation(4, 1, 1)
    assert make_fixed_cluster(HEAD_NODE, {"CPU": 4, "GPU": 2}).reallocate_workers(previous) == WorkerAllocation(2, 1, 1)
    with pytest.raises(ClusterError, match="lost every node"):
        make_fixed_cluster(HEAD_NODE).reallocate_workers(previous)


def test_wait_for_release_waits_for_the_previous_stage_and_only_once_for_other_jobs(monkeypatch):
    node = {"CPU": 8, "GPU": 8}
    free_gpu_counts = []  # each sleep advances to the next value, and the last one persists
    sleep_durations = []

    def mock_sleep(seconds):
        sleep_durations.append(seconds)
        if len(free_gpu_counts) > 1:
            del free_gpu_counts[0]

    monkeypatch.setattr(ray, "available_resources", lambda: node | {"GPU": free_gpu_counts[0]})
    mock_time = SimpleNamespace(sleep=mock_sleep, monotonic=lambda: sum(sleep_durations))
    monkeypatch.setattr("kgc_ray.distributed.resources.time", mock_time)
    resources = make_fixed_cluster(node)
    cases = [([1, 3, 8], 8, 0.2), ([0, 8], 8, 0.1), ([6], 6, 10), ([6, 7], 6, 0)]
    for counts, expected_worker_count, expected_seconds in cases:
        free_gpu_counts[:] = counts
        sleep_durations.clear()
        resources.wait_for_release()
        assert resources.allocate_workers(None, 1, is_compute_bound=True).worker_count == expected_worker_count
        assert sum(sleep_durations) == pytest.approx(expected_seconds, abs=0.11)
