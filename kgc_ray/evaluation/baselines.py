"""Scores that need no training, against which a model's metrics are judged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph

_MAX_BATCH_SCORES = 2**22  # queries × entities of one batch


@dataclass(frozen=True)
class Baseline:
    """A function from queries to [queries, entities] scores, in the form that `compute_filtered_ranks` takes."""

    compute_scores: Callable[[Queries], np.ndarray]
    batch_size: int

    def score_all(self, queries: Queries) -> torch.Tensor:
        """Return float32 [queries, entities] scores, which the caller may overwrite."""
        return torch.from_numpy(self.compute_scores(queries).astype(np.float32, copy=False))


def build_baselines(graph: Graph) -> dict[str, Baseline]:
    """Return the baselines by name. They read only the facts of `graph`, and ignore times.

    - `degree`: the candidate's number of facts.
    - `relation_frequency`: the number of facts in which the candidate answers the query's directed relation.
    - `common_neighbours`: the Adamic-Adar index, the sum of 1 / log(degree) over the two entities' common neighbours.
    """
    entity_count = len(graph.entities)
    neighbours = graph.neighbours
    index = (neighbours.row_indices, neighbours.values)
    adjacency = sparse.csr_array((np.ones(len(neighbours.values), np.float32), index), (entity_count, entity_count))
    functions: dict[str, Callable[[Queries], np.ndarray]] = {
        "degree": lambda queries: np.tile(graph.degrees.astype(np.float32), (len(queries), 1)),
        "relation_frequency": lambda queries: graph.answer_counts[queries.relations].toarray(),
        "common_neighbours": partial(
            _score_common_neighbours, adjacency, 1 / np.log(np.maximum(neighbours.lengths, 2))
        ),
    }
    return {name: Baseline(function, max(_MAX_BATCH_SCORES // entity_count, 1)) for name, function in functions.items()}


def _score_common_neighbours(adjacency: sparse.csr_array, weights: np.ndarray, queries: Queries) -> np.ndarray:
    rows = adjacency[queries.entities]
    rows.data = weights[rows.indices].astype(np.float32)
    scores = np.asarray((rows @ adjacency).toarray())
    scores[np.arange(len(queries)), queries.entities] = 0  # an entity has all its neighbours in common with itself
    return scores
