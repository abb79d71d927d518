"""Deterministic sampling of training batches, in which the answers of one query are grouped."""

from dataclasses import dataclass

import numpy as np

from kgc_ray.graph.facts import Facts


@dataclass(frozen=True)
class QueryBatch:
    """One step's (query, answer) examples. A group is one query with some of its answers."""

    query_indices: np.ndarray  # [groups] index of each group's query in `QueryGroupSampler.queries`
    group_indices: np.ndarray  # [examples] index of each example's group
    answers: np.ndarray  # [examples] entity indices


class QueryGroupSampler:
    """Maps a step to a batch of at most `batch_size` examples. An epoch holds each fact once in each direction.

    Up to `group_size` answers of one query are adjacent in an epoch, so that the query is encoded once for them.
    """

    def __init__(self, facts: Facts, batch_size: int, group_size: int, seed: int) -> None:
        self._group_size = group_size
        self._seed = seed
        example_queries, self._answers = facts.to_queries()
        self.queries, self._query_indices = example_queries.deduplicate()
        self.steps_per_epoch = -(-len(self._answers) // batch_size)
        # `_shuffle_epoch` sets these three.
        self._epoch = -1
        self._example_order = np.empty(0, np.int64)
        self._group_indices = np.empty(0, np.int64)

    @property
    def occurrences_per_query(self) -> np.ndarray:
        """[queries] How often each query puts its entity in an epoch: once per group, and once per inverse fact."""
        answer_counts = np.bincount(self._query_indices)
        group_counts = -(-answer_counts // self._group_size)
        return answer_counts + group_counts

    def __getitem__(self, step: int) -> QueryBatch:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle_epoch(epoch)
        # Batch sizes differ by at most 1, because a short last batch would have few in-batch negatives.
        start = batch_index * len(self._example_order) // self.steps_per_epoch
        stop = (batch_index + 1) * len(self._example_order) // self.steps_per_epoch
        examples = self._example_order[start:stop]
        _, group_starts, group_indices = np.unique(
            self._group_indices[examples], return_index=True, return_inverse=True
        )
        return QueryBatch(self._query_indices[examples[group_starts]], group_indices, self._answers[examples])

    def _shuffle_epoch(self, epoch: int) -> None:
        """Split each query's examples at random into groups of at most `group_size`, and shuffle the groups."""
        random = np.random.default_rng([self._seed, epoch])
        shuffled_examples = random.permutation(len(self._answers))
        sorted_examples = shuffled_examples[np.argsort(self._query_indices[shuffled_examples], kind="stable")]
        sorted_queries = self._query_indices[sorted_examples]
        offsets_in_query = np.arange(len(sorted_queries)) - np.searchsorted(sorted_queries, sorted_queries)
        is_group_start = offsets_in_query % self._group_size == 0
        self._group_indices = np.empty(len(sorted_queries), np.int64)
        self._group_indices[sorted_examples] = random.permutation(is_group_start.sum())[np.cumsum(is_group_start) - 1]
        self._example_order = np.argsort(self._group_indices, kind="stable")
        self._epoch = epoch
