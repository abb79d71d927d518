"""Execution of one function call on a worker, as a Ray task."""

import threading
from collections.abc import Callable
from typing import Any, cast

import ray
import torch
from ray import cloudpickle
from tqdm import tqdm

from kgc_ray.distributed.errors import MAX_CONSECUTIVE_FAILURES, create_unshared_storage_error, describe_failure
from kgc_ray.distributed.resources import SCHEDULING_TIMEOUT_SECONDS, WorkerAllocation
from kgc_ray.errors import ClusterError, KgcError
from kgc_ray.memory import keep_freed_memory
from kgc_ray.progress import log, show_logs
from kgc_ray.storage import Directory


def call_on_worker[T](function: Callable[[], T], directory: Directory, allocation: WorkerAllocation) -> T:
    """Return `function()` from one worker with the CPUs and GPUs of `allocation`, which must see `directory`.

    A failed worker's call is repeated from its start on another, so `function` must be safe to repeat.
    """
    # With max_calls=1 the process exits after the call, which frees its GPU memory.
    task = ray.remote(
        num_cpus=allocation.cpus_per_worker, num_gpus=allocation.gpus_per_worker, max_calls=1, max_retries=0
    )(_run_task)
    pickled_function = cloudpickle.dumps(function)
    with directory.create_marker() as marker:
        for _ in range(MAX_CONSECUTIVE_FAILURES):
            try:
                outputs = task.remote(pickled_function, directory, marker, allocation.cpus_per_worker)
                return cast(T, _wait_for_result(outputs))
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                if isinstance(cause, KgcError):
                    raise cause from None
                reason = describe_failure(error)
                log.warning(f"A worker failed. {reason}")
    raise ClusterError(f"A worker failed {MAX_CONSECUTIVE_FAILURES} times: {reason}\nRun this again to resume.")


def run_pickled_function(pickled_function: bytes, thread_count: int) -> Any:
    """Unpickle a function on a worker and return its result.

    Models move to the current CUDA device as they are unpickled, so this must follow the choice of that device.
    """
    prepare_worker(thread_count)
    with keep_freed_memory():
        return cloudpickle.loads(pickled_function)()


def prepare_worker(thread_count: int) -> None:
    """Set up the logs, progress bars and torch threads of a worker process."""
    show_logs()
    # tqdm's default lock starts a resource tracker process, which prints a warning when Ray kills it at exit.
    tqdm.set_lock(threading.RLock())
    torch.set_num_threads(thread_count)  # Ray's default is one


def _wait_for_result(outputs: Any) -> Any:
    """Return the result from `outputs`, the generator of one `_run_task`."""
    try:
        if not ray.wait([outputs], timeout=SCHEDULING_TIMEOUT_SECONDS)[0]:
            raise ClusterError(
                f"The cluster has had no free GPU for {SCHEDULING_TIMEOUT_SECONDS / 60:.0f} minutes. "
                "See `ray status`, and run this again to resume."
            )
        return cloudpickle.loads(ray.get(list(outputs))[-1])
    finally:
        ray.cancel(outputs)


def _run_task(pickled_function: bytes, directory: Directory, marker: str, thread_count: int) -> Any:
    """Yield once on starting, which ends the driver's timeout for scheduling, and then the pickled result."""
    yield None
    if not directory.has_file(marker):
        raise create_unshared_storage_error(directory)
    yield cloudpickle.dumps(run_pickled_function(pickled_function, thread_count))
