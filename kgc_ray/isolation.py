"""Isolation of the public API from the calling program's torch state, in both directions."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from kgc_ray.memory import keep_freed_memory, trim_heap_on_exit
from kgc_ray.process_settings import share_across_threads

if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, and the child's first parallel operation would wait for them indefinitely.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@contextmanager
def isolate_from_caller() -> Iterator[None]:
    """Run a block or a decorated function under torch's default modes, then restore the caller's.

    The modes are gradient tracking, inference mode, autocast, and the default dtype and device.
    """
    with ExitStack() as stack:
        for context in (trim_heap_on_exit(), keep_freed_memory(), _use_float32_by_default()):
            stack.enter_context(context)
        stack.enter_context(torch.inference_mode(False))  # which also enables gradients
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # this mode intercepts every operation, so only where needed
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def preserve_random_state(device: torch.device | None = None) -> Iterator[None]:
    """After the block, restore torch's CPU generator, and that of `device` if it is a GPU."""
    with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
        yield


@share_across_threads
@contextmanager
def _use_float32_by_default() -> Iterator[None]:
    caller_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(caller_dtype)
