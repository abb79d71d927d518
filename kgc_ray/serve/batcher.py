"""Admission, dynamic batching and fair scheduling of requests on a single scoring thread."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import batched

from kgc_ray.errors import OverloadError
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.resolution import ResolvedQuery
from kgc_ray.inference.schemas import Prediction
from kgc_ray.serve.metrics import Metrics

_MAX_BATCH_SIZE = 64  # queries per call of the ranker
_MAX_SMALL_REQUEST_SIZE = 16  # queries or facts in a small request; a larger one is a bulk request
_BULK = "bulk"  # the task kind of a bulk request's chunks


class Batcher:
    """Batches without a timer: a single query starts immediately, and those that arrive meanwhile form the next batch.

    Other work is scheduled round-robin by kind, so a request waits for at most one task of each other kind.
    The methods are not thread-safe: call them only on the event loop.

    Attributes:
        executor: The scoring thread. Every call of a served ranker's scoring methods runs on it.
    """

    def __init__(self, capacity: int, metrics: Metrics) -> None:
        self.executor = ThreadPoolExecutor(1, "scoring")
        self._capacity = capacity
        self._request_count = 0
        self._bulk_query_count = 0
        self._metrics = metrics
        self._pending: deque[tuple[Ranker, ResolvedQuery, Future[Prediction]]] = deque()
        self._locks_by_kind: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextmanager
    def reserve_capacity(self, query_count: int = 1) -> Iterator[None]:
        """Admit one request that lists `query_count` queries or facts, or raise `OverloadError`.

        The capacity bounds the number of requests and, separately, the queries of bulk requests. So bulk requests
        cannot exclude small ones. The first bulk request may have any size.
        """
        bulk_count = query_count if query_count > _MAX_SMALL_REQUEST_SIZE else 0
        if self._request_count >= self._capacity:
            raise OverloadError(f"The server's queue is full (--queue {self._capacity}). Try again shortly.")
        if bulk_count and self._bulk_query_count and self._bulk_query_count + bulk_count > self._capacity:
            raise OverloadError(
                f"The server's queue has no capacity for a batch of {query_count} (--queue {self._capacity}). "
                "Try again shortly."
            )
        self._request_count += 1
        self._bulk_query_count += bulk_count
        self._metrics.queued_queries.inc(query_count)
        try:
            yield
        finally:
            self._request_count -= 1
            self._bulk_query_count -= bulk_count
            self._metrics.queued_queries.dec(query_count)

    async def predict(self, ranker: Ranker, queries: Sequence[ResolvedQuery]) -> list[Prediction]:
        """Return one prediction per query. `ranker` resolved them, so it scores them even after a model reload."""
        if len(queries) <= _MAX_SMALL_REQUEST_SIZE:
            return await self._join_batch(ranker, queries)
        predictions = []
        for chunk in batched(queries, _MAX_BATCH_SIZE):
            async with self._locks_by_kind[_BULK]:
                predictions += await self._join_batch(ranker, chunk)
        return predictions

    async def run[T](self, function: Callable[[], T], kind: str = "small") -> T:
        """Call `function` on the scoring thread, after earlier tasks of the same `kind`, and return its result."""
        async with self._locks_by_kind[kind]:
            return await asyncio.wrap_future(self.executor.submit(function))

    async def run_in_chunks[T, R](self, function: Callable[[Sequence[T]], list[R]], facts: Sequence[T]) -> list[R]:
        """Return the concatenated results of `function` on chunks of `facts`. Other requests run between chunks."""
        if len(facts) <= _MAX_SMALL_REQUEST_SIZE:
            return await self.run(partial(function, facts))
        results = []
        for chunk in batched(facts, _MAX_BATCH_SIZE // 2):  # a fact takes two queries
            results += await self.run(partial(function, chunk), _BULK)
        return results

    async def _join_batch(self, ranker: Ranker, queries: Sequence[ResolvedQuery]) -> list[Prediction]:
        """Add at most `_MAX_BATCH_SIZE` `queries` to the pending ones, and wait for their predictions."""
        futures = [Future[Prediction]() for _ in queries]
        self._pending.extend((ranker, query, future) for query, future in zip(queries, futures, strict=True))
        self.executor.submit(self._process_next_batch)
        return await asyncio.gather(*map(asyncio.wrap_future, futures))

    def _process_next_batch(self) -> None:
        batches: dict[Ranker, list[tuple[ResolvedQuery, Future[Prediction]]]] = {}
        for _ in range(min(len(self._pending), _MAX_BATCH_SIZE)):
            ranker, query, future = self._pending.popleft()
            if future.set_running_or_notify_cancel():  # false if the client has disconnected
                batches.setdefault(ranker, []).append((query, future))
        for ranker, batch in batches.items():
            self._metrics.batch_sizes.observe(len(batch))
            _complete_futures(ranker, batch)


def _complete_futures(ranker: Ranker, batch: list[tuple[ResolvedQuery, Future[Prediction]]]) -> None:
    """Score `batch`. If that raises, retry each query alone, so that only the one that caused the error fails."""
    try:
        predictions = ranker.predict_resolved([query for query, _ in batch])
    except Exception as error:
        if len(batch) == 1:
            batch[0][1].set_exception(error)
        else:
            for item in batch:
                _complete_futures(ranker, [item])
    else:
        for (_, future), prediction in zip(batch, predictions, strict=True):
            future.set_result(prediction)
