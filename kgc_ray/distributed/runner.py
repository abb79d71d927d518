"""The `Runner` that executes on Ray, and the choice between it and the local one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from kgc_ray.distributed.session import is_embedded, open_ray_session
from kgc_ray.errors import SettingsError
from kgc_ray.runner import LocalRunner, Runner
from kgc_ray.stages import Stage
from kgc_ray.storage import Directory

if TYPE_CHECKING:
    from kgc_ray.distributed.resources import ClusterResources, WorkerAllocation


class RayRunner:
    """A `Runner` that starts or joins Ray on first use, so that an invalid or finished job does not start it.

    Ray is imported only after the session opens, because it reads the session's environment variables on import.
    `exit_stack` closes the session.
    """

    def __init__(self, worker_count: int | None, address: str | None, exit_stack: ExitStack) -> None:
        self._worker_count = worker_count
        self._address = address
        self._exit_stack = exit_stack

    @cached_property
    def _resources(self) -> "ClusterResources":
        self._exit_stack.enter_context(open_ray_session(self._address))
        from kgc_ray.distributed.resources import ClusterResources

        return ClusterResources.from_cluster()

    @property
    def has_gpu(self) -> bool:
        return self._resources.max_gpus > 0

    def map(self, stage: Stage, rows: pa.Table) -> Iterator[pa.Table]:
        allocation = self._allocate_workers(stage.gpu_count, is_compute_bound=stage.is_compute_bound)
        from kgc_ray.distributed.data import map_on_actors

        return map_on_actors(stage, rows, allocation)

    def train[T](self, function: Callable[[], T], directory: Directory) -> T:
        allocation = self._allocate_workers(int(self.has_gpu), is_compute_bound=True)
        from kgc_ray.distributed.train import train_on_workers

        return train_on_workers(function, directory, allocation)

    def call[T](self, function: Callable[[], T], directory: Directory) -> T:
        if not self.has_gpu or is_embedded():  # no worker has better hardware than this process
            return LocalRunner().call(function, directory)
        from kgc_ray.distributed.task import call_on_worker

        return call_on_worker(function, directory, self._resources.allocate_gpu_task())

    def _allocate_workers(self, gpus_per_worker: int, *, is_compute_bound: bool) -> "WorkerAllocation":
        if is_compute_bound:
            self._resources.wait_for_release()
        return self._resources.allocate_workers(self._worker_count, gpus_per_worker, is_compute_bound=is_compute_bound)


@contextmanager
def open_runner(workers: int | None, address: str | None) -> Iterator[Runner]:
    """Yield a `RayRunner` if `workers` or `address` is given, and otherwise a `LocalRunner`."""
    if workers is not None and workers < 1:
        raise SettingsError(f"There must be at least one worker, but workers={workers}.")
    with ExitStack() as exit_stack:
        yield LocalRunner() if workers is None and address is None else RayRunner(workers, address, exit_stack)
