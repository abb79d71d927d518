"""Short messages for the failures of Ray workers."""

from ray.exceptions import ActorDiedError, ActorUnavailableError, OutOfMemoryError, RayTaskError

from kgc_ray.errors import ClusterError
from kgc_ray.storage import Directory

MAX_CONSECUTIVE_FAILURES = 4  # worker failures without progress between them, after which a run stops
WORKER_KILLED_MESSAGE = "Its process was killed, possibly for lack of memory, or its node was lost."
_MAX_MESSAGE_LENGTH = 300  # characters quoted from a worker's exception


def create_unshared_storage_error(directory: Directory) -> ClusterError:
    """Return the error for a worker that cannot see the driver's `directory`, where its output would be lost."""
    return ClusterError(
        f"A worker on another node cannot see {directory}. "
        "Write to shared storage: a mounted disk, or s3://BUCKET/PATH."
    )


def describe_failure(error: BaseException) -> str:
    """Return a one-line description of the root cause of `error`, without Ray's wrappers and tracebacks."""
    while cause := error.cause if isinstance(error, RayTaskError) else getattr(error, "health_check_failure", None):
        error = cause
    if isinstance(error, OutOfMemoryError):
        return "Its node ran out of memory. Lower --workers, or batch_size."
    if isinstance(error, ActorDiedError | ActorUnavailableError):
        return WORKER_KILLED_MESSAGE
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_MAX_MESSAGE_LENGTH]}"
