"""Parallel processing of batches on a thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from kgc_ray.memory import keep_freed_memory, release_surplus_memory


def map_on_threads[T, R](function: Callable[[T], R], batches: Sequence[T]) -> list[R]:
    """Return `function(batch)` for each of `batches`, in order, computed on `torch.get_num_threads()` threads.

    `function` should release the GIL. Torch's intra-op parallelism is disabled meanwhile, because its threads would
    busy-wait on the same cores.
    """

    def process_batch(batch: T) -> R:
        release_surplus_memory()
        with keep_freed_memory():
            return function(batch)

    thread_count = torch.get_num_threads()
    if thread_count == 1 or len(batches) <= 1:
        return list(map(process_batch, batches))
    torch.set_num_threads(1)
    try:
        with keep_freed_memory(), ThreadPoolExecutor(thread_count) as pool:
            return list(pool.map(process_batch, batches))
    finally:
        torch.set_num_threads(thread_count)
