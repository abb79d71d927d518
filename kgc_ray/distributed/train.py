"""Execution of a training function on Ray Train, which forms an NCCL or gloo process group."""

import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import ray.train
from ray import cloudpickle
from ray.train.torch import TorchConfig, TorchTrainer

from kgc_ray.distributed.errors import MAX_CONSECUTIVE_FAILURES, create_unshared_storage_error, describe_failure
from kgc_ray.distributed.ray_internals import filter_train_callbacks, is_startup_timeout
from kgc_ray.distributed.rendezvous import FileRendezvousConfig
from kgc_ray.distributed.resources import SCHEDULING_TIMEOUT_SECONDS, ClusterResources, WorkerAllocation
from kgc_ray.distributed.session import is_embedded
from kgc_ray.distributed.task import run_pickled_function
from kgc_ray.errors import ClusterError, KgcError
from kgc_ray.progress import log
from kgc_ray.storage import Directory
from kgc_ray.training.distributed_context import DistributedContext

_MIN_PROGRESS_SECONDS = 600  # a longer attempt has saved a checkpoint, and resets the count of consecutive failures


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        return filter_train_callbacks(super()._create_default_callbacks())


# Ray Train's elastic `num_workers` starts below `--workers` on a busy cluster, and has no timeout on a full one.
def train_on_workers[T](function: Callable[[], T], directory: Directory, allocation: WorkerAllocation) -> T:
    """Call `function` on every worker of one process group, and return the result of rank 0.

    After a worker failure the group is restarted, with fewer workers if a lost node cannot be replaced. `function`
    is then called again, and must resume from its checkpoint in `directory`.
    """
    failure_count = 0
    waited_seconds = 0.0
    while True:
        start_time = time.monotonic()
        try:
            return _run_trainer(function, directory, allocation)
        except ray.train.TrainingFailedError as error:
            causes = [*getattr(error, "worker_failures", {}).values()] or [getattr(error, "controller_failure", error)]
        for cause in causes:
            if isinstance(cause, KgcError):  # deterministic, so a restart would raise it again
                raise cause from None
        elapsed_seconds = time.monotonic() - start_time
        if is_startup_timeout(causes[0]):
            waited_seconds += elapsed_seconds
            if waited_seconds > SCHEDULING_TIMEOUT_SECONDS:
                raise ClusterError(
                    f"The cluster has had no free resources for {allocation.worker_count} worker(s) for "
                    f"{waited_seconds / 60:.0f} minutes. See `ray status`, and run this again to resume."
                )
        else:
            waited_seconds = 0.0
            failure_count = 1 if elapsed_seconds > _MIN_PROGRESS_SECONDS else failure_count + 1
            reason = describe_failure(causes[0])
            if failure_count == MAX_CONSECUTIVE_FAILURES:
                raise ClusterError(f"Training failed {failure_count} times: {reason}\nRun this again to resume.")
            log.warning(f"A worker failed, so training resumes from its last checkpoint. {reason}")
        allocation = ClusterResources.from_cluster().reallocate_workers(allocation)


def _run_trainer[T](function: Callable[[], T], directory: Directory, allocation: WorkerAllocation) -> T:
    """Make one attempt, with Ray Train's retries disabled."""
    scaling_config = ray.train.ScalingConfig(
        num_workers=allocation.worker_count,
        use_gpu=allocation.gpus_per_worker > 0,
        resources_per_worker={"CPU": allocation.cpus_per_worker},
    )
    run_config = ray.train.RunConfig(
        name=f"ray-train-{uuid.uuid4().hex[:8]}",
        storage_path=directory.path,
        storage_filesystem=directory.filesystem,
        failure_config=ray.train.FailureConfig(max_failures=0, controller_failure_limit=0),
        logging_config=ray.train.LoggingConfig(log_level="CRITICAL"),
    )
    backend = "nccl" if allocation.gpus_per_worker else "gloo"
    interrupt_handler = signal.getsignal(signal.SIGINT)
    pickled_function = cloudpickle.dumps(function)
    with (
        directory.create_marker() as marker,
        tempfile.TemporaryDirectory(prefix="kgc-rendezvous-") as temporary_directory,
    ):
        store_address = f"file://{Path(temporary_directory, 'store')}"
        trainer = _Trainer(
            lambda: _run_worker(pickled_function, directory, marker, allocation.cpus_per_worker),
            torch_config=FileRendezvousConfig(backend, store_address) if is_embedded() else TorchConfig(backend),
            scaling_config=scaling_config,
            run_config=run_config,
        )
        try:
            return cast(T, trainer.fit().return_value)
        except SystemExit:  # Ray Train handles SIGINT by exiting with status 0
            raise KeyboardInterrupt from None
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, interrupt_handler)


def _run_worker(pickled_function: bytes, directory: Directory, marker: str, thread_count: int) -> Any:
    # All workers raise if any cannot see the marker; the others would otherwise block in a collective.
    if DistributedContext.from_process_group().all_reduce_sum(not directory.has_file(marker)):
        raise create_unshared_storage_error(directory)
    return run_pickled_function(pickled_function, thread_count)
