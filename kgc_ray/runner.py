"""The `Runner` protocol, which executes batch stages and training loops, and its single-process implementation."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import pyarrow as pa

from kgc_ray.stages import BatchStage, MapStage, Stage, map_locally, release_cuda_memory
from kgc_ray.storage import Directory


class Runner(Protocol):
    """Executes work in this process or on a cluster. The work must be picklable; a runner itself is not."""

    @property
    def has_gpu(self) -> bool:
        """Whether any worker has a GPU."""

    def map(self, stage: Stage, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield the output batches of `stage` for all `rows`, in any order."""

    def train[T](self, function: Callable[[], T], directory: Directory) -> T:
        """Call `function` on every worker of one process group, and return the result of rank 0.

        Every worker must have access to `directory`, which holds the checkpoints.
        """

    def call[T](self, function: Callable[[], T], directory: Directory) -> T:
        """Return `function()` from a process that has access to `directory`, and a GPU if the runner has one."""


class LocalRunner:
    """A `Runner` that executes everything in this process."""

    @property
    def has_gpu(self) -> bool:
        import torch

        return torch.cuda.is_available()

    def map(self, stage: Stage, rows: pa.Table) -> Iterator[pa.Table]:
        return map_locally(stage.cls, stage.arguments, rows, stage.batch_size)

    def train[T](self, function: Callable[[], T], directory: Directory) -> T:
        return self.call(function, directory)

    def call[T](self, function: Callable[[], T], directory: Directory) -> T:
        try:
            return function()
        finally:
            release_cuda_memory()  # the next stage may run in another process on the same GPU


def make_stage_mapper(runner: Runner, *, uses_gpu: bool) -> MapStage:
    """Return a `MapStage` on `runner`, for compute-bound stages that write no files.

    With `uses_gpu`, each instance of a stage gets one GPU if the runner has any.
    """

    def map_stage(
        cls: type[BatchStage], arguments: tuple[Any, ...], rows: pa.Table, batch_size: int
    ) -> Iterator[pa.Table]:
        return runner.map(Stage(cls, arguments, batch_size, gpu_count=int(uses_gpu and runner.has_gpu)), rows)

    return map_stage
