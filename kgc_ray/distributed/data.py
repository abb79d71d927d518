"""Execution of a batch stage on a pool of Ray Data actors."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import nullcontext

import pyarrow as pa
import ray.data
from ray.data.exceptions import ExecutionTimeoutError

from kgc_ray import errors
from kgc_ray.distributed.errors import (
    MAX_CONSECUTIVE_FAILURES,
    WORKER_KILLED_MESSAGE,
    create_unshared_storage_error,
    describe_failure,
)
from kgc_ray.distributed.ray_internals import delete_kv_value, get_kv_value, put_kv_value
from kgc_ray.distributed.resources import SCHEDULING_TIMEOUT_SECONDS, WorkerAllocation
from kgc_ray.stages import BatchStage, Stage

_ERROR_COLUMNS = ["error_class", "error_message"]


def map_on_actors(stage: Stage, rows: pa.Table, allocation: WorkerAllocation) -> Iterator[pa.Table]:
    """Yield the output batches of `stage` for all `rows`, in any order, from the workers of `allocation`.

    A stage's `KgcError` is raised again here. Any other failure raises `ClusterError`.
    """
    try:
        yield from _map_batches(stage, rows, allocation)
    except ExecutionTimeoutError:
        raise errors.ClusterError(
            f"No batch has finished for {SCHEDULING_TIMEOUT_SECONDS / 60:.0f} minutes: the cluster has no free "
            "resources, or its workers are unresponsive. See `ray status`, and run this again."
        ) from None
    except ray.exceptions.RayError as error:
        raise errors.ClusterError(f"A worker failed. {describe_failure(error)}\nRun this again to resume.") from error


def _map_batches(stage: Stage, rows: pa.Table, allocation: WorkerAllocation) -> Iterator[pa.Table]:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = SCHEDULING_TIMEOUT_SECONDS

    block_size = min(stage.batch_size, -(-len(rows) // allocation.worker_count))
    # `take` copies. A slice would serialize the whole table's buffers with every block.
    blocks = [
        rows.take(pa.array(range(start, min(start + block_size, len(rows)))))
        for start in range(0, len(rows), block_size)
    ]
    # Execution starts with the first actor. With one task in flight it cannot queue the batches of pending actors.
    actor_count = min(allocation.worker_count, len(blocks))
    pool = ray.data.ActorPoolStrategy(
        min_size=1, initial_size=actor_count, max_size=actor_count, max_tasks_in_flight_per_actor=1
    )
    with stage.output_directory.create_marker() if stage.output_directory else nullcontext("") as marker:
        # Unlike `from_arrow`, `from_blocks` runs no task, which would block indefinitely while no CPU is free.
        results = ray.data.from_blocks(blocks).map_batches(
            _StageActor,
            fn_constructor_args=(stage, marker, MAX_CONSECUTIVE_FAILURES),
            batch_size=block_size,  # one block per batch; Ray Data rejects None together with `num_gpus`
            batch_format="pyarrow",
            compute=pool,
            num_cpus=allocation.cpus_per_worker,
            num_gpus=allocation.gpus_per_worker,
        )
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            if table.column_names == _ERROR_COLUMNS:
                class_name, message = (column[0].as_py() for column in table.columns)
                raise getattr(errors, class_name)(message)
            yield table


class _StageActor:
    """Runs one instance of a stage. A `KgcError` is returned as a row, since Ray would retry and wrap an exception."""

    def __init__(self, stage: Stage, marker: str, max_failures: int) -> None:
        # Arguments are in Ray's read-only object store, and stages do not write to them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self._stage: BatchStage | None = None
        self._error: errors.KgcError | None = None
        # Ray restarts an actor without limit, under the same id and with the batch that killed it. This counter holds
        # the starts since the last completed batch.
        self._start_count_key = f"kgc-starts/{ray.get_runtime_context().get_actor_id()}"
        self._has_completed_batch = False
        failure_count = int(get_kv_value(self._start_count_key) or 0)
        put_kv_value(self._start_count_key, str(failure_count + 1))
        try:
            if failure_count >= max_failures:
                raise errors.ClusterError(
                    f"A worker died {failure_count} time(s) in a row, and finished no batch. {WORKER_KILLED_MESSAGE}\n"
                    "Lower --workers, or use larger nodes, and run this again."
                )
            if stage.output_directory and not stage.output_directory.has_file(marker):
                raise create_unshared_storage_error(stage.output_directory)
            self._stage = stage.cls(*stage.arguments)
        except errors.KgcError as error:
            self._error = error

    def __call__(self, batch: pa.Table) -> pa.Table:
        if self._stage is not None and self._error is None:
            try:
                result = self._stage(batch)
            except errors.KgcError as error:
                self._error = error
            else:
                if not self._has_completed_batch:
                    delete_kv_value(self._start_count_key)
                    self._has_completed_batch = True
                return result
        return pa.table([[type(self._error).__name__], [str(self._error)]], _ERROR_COLUMNS)

    def __del__(self) -> None:
        """Ray Data's only shutdown hook: it deletes this object before the actor exits and its GPUs are reassigned."""
        if self._stage is not None:
            self._stage.close()
