"""Every import of Ray's private modules. Review this file when the Ray version changes.

All imports are inside functions: Ray reads environment variables on import, so it must load after a session has set
them, and `ray.train` loads torch.
"""

from typing import Any


def reload_environment() -> None:
    """Apply the current authentication and cluster environment variables to a Ray that is already imported."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config

    variable_name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(variable_name, not ray_constants.IS_WINDOWS_OR_OSX)
    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")


def get_cpu_count() -> int:
    """Return the number of CPUs that Ray detects on this machine, within a container's limit."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus())


def get_kv_value(key: str) -> bytes | None:
    """Return the value of `key` in the cluster's key-value store, or None if it is absent."""
    from ray.experimental.internal_kv import _internal_kv_get

    value: bytes | None = _internal_kv_get(key)
    return value


def put_kv_value(key: str, value: str) -> None:
    """Set `key` to `value` in the cluster's key-value store."""
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value)


def delete_kv_value(key: str) -> None:
    """Delete `key` from the cluster's key-value store, if it is present."""
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(key)


def list_kv_keys(prefix: str) -> list[str]:
    """Return the keys of the cluster's key-value store that start with `prefix`."""
    from ray.experimental.internal_kv import _internal_kv_list

    return [key.decode() for key in _internal_kv_list(prefix)]


def start_process_group(worker_group: Any, backend: str | None, init_method: str, timeout_seconds: int) -> None:
    """Call `torch.distributed.init_process_group` with these arguments on every worker of a Ray Train group."""
    import ray
    from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group

    worker_group.execute(_set_torch_distributed_env_vars)
    world_size = len(worker_group)
    options = {"backend": backend, "world_size": world_size, "init_method": init_method, "timeout_s": timeout_seconds}
    ray.get(
        [
            worker_group.execute_single_async(rank, _setup_torch_process_group, world_rank=rank, **options)
            for rank in range(world_size)
        ]
    )


def filter_train_callbacks(callbacks: list[Any]) -> list[Any]:
    """Return Ray Train's `callbacks`, without the placement group cleaner if the cluster has no dashboard.

    The cleaner polls the dashboard. Without one it looks for any other Ray on the machine, and prints a traceback.
    """
    from ray._private.worker import get_dashboard_url
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    if get_dashboard_url():
        return callbacks
    return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]


def is_startup_timeout(error: BaseException) -> bool:
    """Return whether `error` is Ray Train's timeout for scheduling a worker group."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)
