"""The items that await review. They are computed in the background, and cached until all are decided."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from kgc_ray.serve.review_ledger import Ledger, Subject

_MAX_PENDING_JOBS = 4  # unfinished jobs of one queue
_RERANK_WAIT_SECONDS = 1  # how long a request waits for a re-ranking, before it returns the previous order


@dataclass
class _Pool[T]:
    """The result of one job."""

    items: Future[list[T]]
    excluded_keys: set[Hashable]  # of the decisions that the job was told to leave out
    ranked_entries: object = None  # the log's `entries` for which `reranked` was started
    reranked: Future[list[T]] | None = None


class ReviewQueue[T: Subject]:
    """A pool of items for each relation index, and for None, which stands for every relation.

    Args:
        ledger: The decisions on the items.
        compute: Returns the items of a relation, best first, without the given decided ones.
        rerank: Returns a pool's items as the current decisions rank them. None if decisions change no rank.
    """

    def __init__(
        self,
        ledger: Ledger[Any],
        compute: Callable[[int | None, Sequence[Any]], list[T]],
        rerank: Callable[[list[T]], list[T]] | None = None,
    ) -> None:
        self._ledger = ledger
        self._compute = compute
        self._rerank = rerank
        self._pools: dict[int | None, _Pool[T]] = {}
        self._lock = threading.Lock()
        self._compute_lock = threading.Lock()

    def list_undecided(self, relation: int | None) -> tuple[list[T] | None, bool]:
        """Return the items without a decision, or None while they are computed, and whether their order is stale."""
        with self._lock:
            pool = self._get_finished_pool(relation)
            if not pool:
                return None, False
            reranked = self._start_reranking(pool)
        if reranked:
            wait([reranked], _RERANK_WAIT_SECONDS)
        with self._lock:
            if reranked and reranked is pool.reranked and reranked.done():
                pool.items, pool.reranked = reranked, None
            items = self._get_items(relation, pool)
            is_stale = bool(reranked) and (bool(pool.reranked) or pool.ranked_entries is not self._ledger.log.entries)
        return self._drop_decided(items), is_stale

    def _get_finished_pool(self, relation: int | None) -> _Pool[T] | None:
        """Return the pool of `relation`, or start a job if it is missing, exhausted, or omits an undecided item."""
        decided = [entry.record for entry in self._ledger.list_entries()]
        decided_keys: set[Hashable] = {record.key for record in decided}
        if pool := self._pools.get(relation):
            if not pool.items.done():
                return None
            items = self._get_items(relation, pool)
            has_withdrawals = not pool.excluded_keys <= decided_keys
            is_exhausted = items and pool.excluded_keys != decided_keys and not self._drop_decided(items)
            if not (has_withdrawals or is_exhausted):
                return pool
        if sum(not other.items.done() for other in self._pools.values()) < _MAX_PENDING_JOBS:
            self._pools[relation] = _Pool(_run_in_daemon_thread(self._run_job, relation, decided), decided_keys)
        return None

    def _start_reranking(self, pool: _Pool[T]) -> Future[list[T]] | None:
        """Return the running re-ranking of `pool`, starting one if the decisions have changed since the last."""
        entries = self._ledger.log.entries
        if self._rerank and not pool.reranked and pool.ranked_entries is not entries:
            pool.ranked_entries, pool.reranked = entries, _run_in_daemon_thread(self._rerank, pool.items.result())
        return pool.reranked

    def _get_items(self, relation: int | None, pool: _Pool[T]) -> list[T]:
        if pool.items.exception():  # `result` raises it once, and the next request starts a new job
            self._pools.pop(relation, None)
        return pool.items.result()

    def _drop_decided(self, items: list[T]) -> list[T]:
        return [item for item in items if not self._ledger.find_entry(item)]

    def _run_job(self, relation: int | None, decided: Sequence[Subject]) -> list[T]:
        with self._compute_lock:
            items = self._compute(relation, [item for record in decided for item in self._ledger.add_reverse(record)])
        distinct_items: dict[frozenset[Hashable], T] = {}  # a fact and its reverse are one item
        for item, is_applied in zip(items, self._ledger.mark_applied(items), strict=True):
            if not is_applied:
                distinct_items.setdefault(frozenset(self._ledger.list_keys(item)), item)
        return list(distinct_items.values())


def _run_in_daemon_thread[R](function: Callable[..., R], *arguments: Any) -> Future[R]:
    """Unlike a `ThreadPoolExecutor`, this does not delay the process's exit by the minutes that an audit can take."""
    future = Future[R]()

    def run_function() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="review-queue", daemon=True).start()
    return future
