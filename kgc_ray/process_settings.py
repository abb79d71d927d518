"""Process-wide settings that apply only while some thread needs them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps


def share_across_threads(
    apply_setting: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """Add a reference count to a context manager that changes process-wide state.

    The first block to start enters `apply_setting()`, and the last to end exits it. Blocks that overlap on several
    threads therefore never restore the state under one another.
    """
    lock = threading.Lock()
    exit_stack = ExitStack()
    block_count = 0
    if hasattr(os, "register_at_fork"):  # a child must not inherit the lock while another thread holds it
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    @wraps(apply_setting)
    @contextmanager
    def enter_setting() -> Iterator[None]:
        nonlocal block_count
        with lock:
            if not block_count:
                exit_stack.enter_context(apply_setting())
            block_count += 1
        try:
            yield
        finally:
            with lock:
                block_count -= 1
                if not block_count:
                    exit_stack.close()

    return enter_setting
