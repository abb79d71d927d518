"""The `neighbours` signal: the answers of the entities that share the most facts with the query entity."""

from functools import cached_property

import numpy as np
from scipy import sparse

from kgc_ray.graph.facts import Queries
from kgc_ray.signals.base import Signal, SignalOutput
from kgc_ray.signals.linear_algebra import compute_sparse_products, weight_terms
from kgc_ray.signals.similarity import score_by_similarity

_MAX_DOCUMENT_FREQUENCY = 5_000  # a (relation, target) pair of more entities is uninformative and slow to match


class NeighbourSignal(Signal):
    """Nearest neighbours by the cosine of IDF-weighted (relation, target) pairs."""

    name = "neighbours"

    def score_queries(self, queries: Queries) -> SignalOutput:
        term_weights, inverted_index = self._term_matrices
        cosines = compute_sparse_products(term_weights, queries.entities, inverted_index)
        return score_by_similarity(self.graph, queries, np.sqrt(cosines, out=cosines))

    @cached_property
    def _term_matrices(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The L2-normalized IDF weights, [entities, (relation, target) pairs], and their transpose."""
        adjacency = self.graph.relation_adjacency
        row_offsets = adjacency.edge_offsets[adjacency.group_offsets]
        shape = (len(self.graph.entities), len(adjacency.relations))
        terms = sparse.csr_array((np.ones(len(adjacency.targets)), adjacency.reverse_groups, row_offsets), shape)
        frequencies = adjacency.group_sizes
        idf = np.log(1 + (self.graph.degrees > 0).sum() / frequencies) * (frequencies <= _MAX_DOCUMENT_FREQUENCY)
        term_weights = weight_terms(terms, idf)
        return term_weights, term_weights.T.tocsr()
