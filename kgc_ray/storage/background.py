"""Batching slow writes on a background thread."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def write_in_background(write: Callable[[bytes], None]) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that enqueues bytes for `write`, which a background thread calls.

    Bytes enqueued during one write are concatenated into the next. The block ends when everything is written, and a
    failed write raises in the caller's thread.
    """
    pending_chunks = deque[bytes]()
    futures = deque[Future[None]]()

    def write_pending_chunks() -> None:
        if content := b"".join(pending_chunks.popleft() for _ in range(len(pending_chunks))):
            write(content)

    def enqueue_bytes(content: bytes) -> None:
        pending_chunks.append(content)
        futures.append(writer.submit(write_pending_chunks))
        while futures and futures[0].done():
            futures.popleft().result()

    with ThreadPoolExecutor(1) as writer:
        yield enqueue_bytes
    for future in futures:
        future.result()
