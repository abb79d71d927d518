"""The compatibility of an entity with a relation, estimated from the entity's types and other relations."""

import numpy as np
from scipy import sparse

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.facts import Facts, encode_node_keys
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.vocabulary import Vocabulary

# Pseudo-count in the denominator of a conditional probability.
_SMOOTHING = 2
# Minimum conditional probability. It is added to each, so that logarithms are finite.
_MIN_PROBABILITY = 1e-3
# The probability and the log probability for a node with no features.
_DEFAULT_PROBABILITY = 0.05
_DEFAULT_LOG_PROBABILITY = -3.0  # approximately the logarithm of `_DEFAULT_PROBABILITY`


class RelationCooccurrence:
    """Estimates P(a node has a directed relation | the node has a feature) by counting.

    A node is an entity or an (entity, time) pair. Its binary features are its directed relations, and either the
    entity's types or the entity's relations at the adjacent times.
    """

    def __init__(self, relations: sparse.csr_array, extra_features: list[sparse.csr_array]) -> None:
        """`relations` is [nodes, directed relations], and each of `extra_features` is [nodes, features]."""
        self._features = sparse.hstack([relations, *extra_features], format="csr")
        self._joint_counts = (relations.T @ self._features).tocsr()
        self._feature_counts = self._features.sum(axis=0)

    def score_compatibility(self, relation: int, nodes: np.ndarray) -> np.ndarray:
        """Return [3, nodes]: the log of the mean, maximum and geometric mean of P(`relation` | feature).

        They pool over each node's features other than `relation`. Node -1 has no features.
        """
        entries = slice(*self._joint_counts.indptr[relation : relation + 2])
        features = self._joint_counts.indices[entries]
        probabilities = np.zeros(len(self._feature_counts))
        probabilities[features] = self._joint_counts.data[entries] / (self._feature_counts[features] + _SMOOTHING)
        probabilities += _MIN_PROBABILITY
        pooled = _pool_probabilities(
            self._features.indptr, self._features.indices, probabilities, np.log(probabilities), relation, nodes
        )
        np.log(pooled[:2], out=pooled[:2])
        return np.asarray(pooled)


def count_entity_cooccurrence(
    adjacency: RelationAdjacency, entities: Vocabulary, relation_count: int
) -> RelationCooccurrence:
    """Return the co-occurrence counts whose nodes are the `entities`."""
    types = entities.types
    return RelationCooccurrence(
        _build_indicators(adjacency.group_entities, adjacency.relations, (len(entities), 2 * relation_count)),
        [_build_indicators(types.row_indices, types.values, (len(entities), len(entities.type_names)))],
    )


def count_temporal_cooccurrence(facts: Facts, relation_count: int) -> tuple[np.ndarray, RelationCooccurrence]:
    """Return the sorted `encode_node_keys` of the nodes, and their co-occurrence counts.

    An entity has a node at the time of each of its `facts`, and at the graph's previous and next time.
    """
    queries, _ = facts.to_queries()
    times, time_indices = np.unique(queries.times, return_inverse=True)
    shifted_keys = [
        encode_node_keys(queries.entities, times[np.clip(time_indices + shift, 0, len(times) - 1)])
        for shift in (0, -1, 1)
    ]
    node_keys, shifted_nodes = np.unique(shifted_keys, return_inverse=True)
    shape = (len(node_keys), 2 * relation_count)
    relations, *adjacent_relations = (_build_indicators(nodes, queries.relations, shape) for nodes in shifted_nodes)
    return node_keys, RelationCooccurrence(relations, adjacent_relations)


def _build_indicators(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape).sign()


@kernel
def _pool_probabilities(
    feature_offsets: np.ndarray,
    features: np.ndarray,
    probabilities: np.ndarray,
    log_probabilities: np.ndarray,
    relation: int,
    nodes: np.ndarray,
) -> np.ndarray:
    """Return [3, nodes]: the mean and maximum probability, and the mean log probability, of each node's features."""
    pooled = np.empty((3, len(nodes)), np.float32)
    for column, node in enumerate(nodes):
        total = log_total = 0.0
        maximum = _MIN_PROBABILITY
        count = 0
        for feature in features[feature_offsets[node] : feature_offsets[node + 1]] if node >= 0 else features[:0]:
            if feature != relation:
                total += probabilities[feature]
                maximum = max(maximum, probabilities[feature])
                log_total += log_probabilities[feature]
                count += 1
        pooled[0, column] = total / count if count else _DEFAULT_PROBABILITY
        pooled[1, column] = maximum if count else _DEFAULT_PROBABILITY
        pooled[2, column] = log_total / count if count else _DEFAULT_LOG_PROBABILITY
    return pooled
