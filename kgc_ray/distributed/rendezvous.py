"""File-based rendezvous for a process group. torch's default TCP store listens on every interface, unauthenticated."""

from dataclasses import dataclass
from typing import Any

from ray.train.torch import TorchConfig

from kgc_ray.distributed.ray_internals import start_process_group

_DefaultBackend: Any = TorchConfig().backend_cls


@dataclass
class FileRendezvousConfig(TorchConfig):
    """A `TorchConfig` for workers on one machine. `init_method` is the `file://` address of a nonexistent file."""

    @property
    def backend_cls(self) -> type:
        return _FileRendezvousBackend


class _FileRendezvousBackend(_DefaultBackend):
    def on_start(self, worker_group: Any, backend_config: FileRendezvousConfig) -> None:
        start_process_group(worker_group, backend_config.backend, backend_config.init_method, backend_config.timeout_s)
