"""Lookup of facts in a graph, at a cost that does not grow with the graph's size."""

import numpy as np

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import find_sorted


def find_known(graph: Graph, facts: Facts) -> np.ndarray:
    """Return whether each of `facts` is a fact of `graph`."""
    queries, query_indices = facts.to_queries()[0][: len(facts)].deduplicate()
    tails = graph.get_answers(queries)
    return find_sorted(np.sort(tails.row_indices << 32 | tails.values), query_indices << 32 | facts.tails) >= 0
