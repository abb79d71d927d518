"""Batching of (query, answer) pairs, so that a query with several answers is scored once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged


@dataclass(frozen=True)
class EvaluationBatch:
    """A batch of distinct queries, and the (query, answer) pairs that belong to them."""

    queries: Queries
    known: Ragged  # per query, all of its answers in the filter graph
    input_indices: np.ndarray  # [pairs] index of the pair in the arguments of `iterate_batches`
    rows: np.ndarray  # [pairs] index of the pair's query in `queries`
    answers: np.ndarray  # [pairs] entity index of the pair's answer


def iterate_batches(
    queries: Queries, answers: np.ndarray, filter_graph: Graph, batch_size: int
) -> Iterator[EvaluationBatch]:
    """Group the pairs (`queries[i]`, `answers[i]`) into batches of `batch_size` distinct queries, sorted by relation.

    `filter_graph` supplies each batch's known answers.
    """
    distinct_queries, query_indices = queries.deduplicate()
    relation_order = distinct_queries.argsort_by_relation()
    distinct_queries = distinct_queries[relation_order]
    query_indices = np.argsort(relation_order)[query_indices]
    pair_order = np.argsort(query_indices, kind="stable")
    offsets = np.searchsorted(query_indices[pair_order], np.arange(0, len(distinct_queries) + batch_size, batch_size))
    for batch_index, start in enumerate(range(0, len(distinct_queries), batch_size)):
        batch_queries = distinct_queries[start : start + batch_size]
        input_indices = pair_order[offsets[batch_index] : offsets[batch_index + 1]]
        yield EvaluationBatch(
            queries=batch_queries,
            known=filter_graph.get_answers(batch_queries),
            input_indices=input_indices,
            rows=query_indices[input_indices] - start,
            answers=answers[input_indices],
        )
