"""Batch stages: callable classes from one Arrow batch to another, which a runner calls in a loop or on Ray Data."""

import gc
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from kgc_ray.storage import Directory


class BatchStage(ABC):
    """The base class of batch stages. A runner constructs one instance in each worker process."""

    @abstractmethod
    def __call__(self, batch: pa.Table) -> pa.Table:
        """Return the output rows for the input rows in `batch`."""

    def close(self) -> None:  # noqa: B027 (most stages hold no resource)
        """Release the stage's processes and models. Called after the last batch and after an error."""


@dataclass(frozen=True)
class Stage:
    """How to construct a batch stage, `cls(*arguments)`, and the resources that each instance needs."""

    cls: type[BatchStage]
    arguments: tuple[Any, ...]
    batch_size: int  # maximum input rows per call
    output_directory: Directory | None = None  # written by the stage, so every worker must have access to it
    gpu_count: int = 0
    is_compute_bound: bool = True  # False if the stage mostly waits for a server


# (stage class, constructor arguments, input rows, batch size) -> the output batches, in any order.
MapStage = Callable[[type[BatchStage], tuple[Any, ...], pa.Table, int], Iterator[pa.Table]]


def map_locally(
    cls: type[BatchStage], arguments: tuple[Any, ...], rows: pa.Table, batch_size: int
) -> Iterator[pa.Table]:
    """Yield the output of the stage `cls(*arguments)` for each `batch_size` of `rows`, computed in this process."""
    stage = cls(*arguments)
    try:
        for start in range(0, len(rows), batch_size):
            yield stage(rows.slice(start, batch_size))
    finally:
        stage.close()
        if cls.close is not BatchStage.close:  # a full garbage collection is wasted if nothing was released
            release_cuda_memory()


def release_cuda_memory() -> None:
    """Return this process's unreferenced and cached CUDA memory to the driver, for other processes to use."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
