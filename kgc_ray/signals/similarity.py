"""Nearest-neighbour scores and features for any entity similarity: similar entities have similar answers.

A source is a query's entity. Its peers are the most similar entities that have an answer for the query's relation.
"""

import numpy as np

from kgc_ray.graph.adjacency import RelationAdjacency, TemporalAdjacency
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.jit import compile_kernel, kernel
from kgc_ray.graph.lookups import compute_stride, get_answer_span, get_edge_span, get_window_span
from kgc_ray.signals.base import SignalOutput, compute_soft_log, gather_candidates

# Maximum number of peers of a query.
PEER_COUNT = 30
# Maximum number of a candidate's edges that are sampled: of the query's relation, and of any relation.
_MAX_RELATION_EDGES = 256
_MAX_NEIGHBOUR_EDGES = 64
# Maximum number of vectors that a candidate's vector is compared with: by default, and of the source's neighbours.
_MAX_COMPARED_VECTORS = 16
_MAX_COMPARED_NEIGHBOURS = 8
# Maximum distance from the query's time, in time units: for the "near_time" features, and for the decayed sums.
_NEAR_WINDOW = 3
_DECAY_WINDOW = 6

# Feature names, in the order of the rows that the kernels return.
_QUERY_ENTITY_FEATURES = (
    "same_answer_similarity_max",
    "same_answer_similarity_mean",
    "candidate_neighbour_similarity_max",
    "candidate_neighbour_similarity_mean",
)
_ANSWER_FEATURES = (
    "known_answer_similarity_max",
    "known_answer_similarity_mean",
    "query_neighbour_similarity_max",
    "query_neighbour_similarity_mean",
)
_TEMPORAL_QUERY_ENTITY_FEATURES = (
    "candidate_neighbour_similarity_same_time_max",
    "candidate_neighbour_similarity_near_time_max",
    "candidate_neighbour_similarity_decayed_sum",
    "same_answer_similarity_same_time_max",
    "same_answer_similarity_near_time_max",
    "same_answer_similarity_decayed_sum",
)
_TEMPORAL_NEIGHBOUR_FEATURES = (
    "query_neighbour_similarity_same_time_max",
    "query_neighbour_similarity_same_time_mean",
    "query_neighbour_similarity_near_time_max",
    "query_neighbour_similarity_near_time_mean",
)


def score_by_similarity(
    graph: Graph, queries: Queries, similarity: np.ndarray, vectors: np.ndarray | None = None
) -> SignalOutput:
    """Return the dense scores and candidate features that follow from a similarity measure.

    `similarity` [queries, entities], at most 1, compares each query's entity with every entity. With L2-normalized
    `vectors` [entities, dim], candidates are also compared with the query's known answers and neighbours.
    """
    adjacency = graph.relation_adjacency
    sources, relations = queries.entities, queries.relations
    counts = graph.answer_counts
    peer_scores = score_peer_answers(adjacency, counts.indptr, counts.indices, sources, relations, similarity)

    def compute_features(candidates: np.ndarray) -> dict[str, np.ndarray]:
        features = {"peer_answer_score": gather_candidates(peer_scores, candidates)}
        features |= compute_query_entity_similarity(adjacency, sources, relations, candidates, similarity)
        if vectors is not None:
            values = _pool_answer_similarity(adjacency, sources, relations, candidates, vectors)
            features.update(zip(_ANSWER_FEATURES, values, strict=True))
        if graph.is_temporal:
            temporal = graph.temporal_adjacency
            values = _pool_temporal_source_similarity(
                temporal, sources, relations, candidates, queries.times, similarity
            )
            features.update(zip(_TEMPORAL_QUERY_ENTITY_FEATURES, values, strict=True))
            if vectors is not None:
                values = _pool_temporal_neighbour_similarity(temporal, sources, candidates, queries.times, vectors)
                features.update(zip(_TEMPORAL_NEIGHBOUR_FEATURES, values, strict=True))
        return features

    dense_scores = {"peer_answers": compute_soft_log(peer_scores, 1e-2), "similarity": similarity}
    return SignalOutput(dense_scores, compute_features)


def compute_query_entity_similarity(
    adjacency: RelationAdjacency,
    sources: np.ndarray,
    relations: np.ndarray,
    candidates: np.ndarray,
    similarity: np.ndarray,
) -> dict[str, np.ndarray]:
    """Pool `similarity` [queries, entities] over the entities adjacent to each of `candidates` [queries, k].

    Returns four [queries, k] features: the maximum and mean over the entities that have the candidate as an answer
    for the query's relation, and over all the candidate's neighbours. The source itself is excluded.
    """
    values = _pool_source_similarity(adjacency, sources, relations, candidates, similarity)
    return dict(zip(_QUERY_ENTITY_FEATURES, values, strict=True))


@kernel
def score_peer_answers(
    adjacency: RelationAdjacency,
    answer_offsets: np.ndarray,
    answer_entities: np.ndarray,
    sources: np.ndarray,
    relations: np.ndarray,
    similarity: np.ndarray,
) -> np.ndarray:
    """Return [queries, entities]: the answers of each source's peers, weighted by the peer's similarity and rank.

    `answer_offsets` and `answer_entities` are the CSR structure of `Graph.answer_counts`.
    """
    scores = np.zeros(similarity.shape, np.float32)
    peers = np.empty(PEER_COUNT + 1, np.int64)
    peer_similarity = np.empty(PEER_COUNT + 1, np.float32)
    for row in range(len(sources)):
        peer_count = 0
        threshold = np.float32(0)
        # The entities that have an answer for a relation are the answers of its inverse.
        inverse = relations[row] ^ 1
        for entity in answer_entities[answer_offsets[inverse] : answer_offsets[inverse + 1]]:
            value = similarity[row, entity]
            if value <= threshold or entity == sources[row]:
                continue
            rank = peer_count
            while rank and peer_similarity[rank - 1] < value:
                peers[rank] = peers[rank - 1]
                peer_similarity[rank] = peer_similarity[rank - 1]
                rank -= 1
            peers[rank] = entity
            peer_similarity[rank] = value
            peer_count = min(peer_count + 1, PEER_COUNT)
            threshold = peer_similarity[PEER_COUNT - 1] if peer_count == PEER_COUNT else threshold
        for rank in range(peer_count):
            start, end = get_answer_span(adjacency, peers[rank], relations[row])
            weight = (peer_similarity[rank] / peer_similarity[0]) ** 3 / (end - start) ** 0.25 / np.sqrt(rank + 1.0)
            for edge in range(start, end):
                scores[row, adjacency.targets[edge]] += weight
    return scores


@kernel
def _pool_source_similarity(
    adjacency: RelationAdjacency,
    sources: np.ndarray,
    relations: np.ndarray,
    candidates: np.ndarray,
    similarity: np.ndarray,
) -> np.ndarray:
    """Return `_QUERY_ENTITY_FEATURES` as [4, queries, k]."""
    features = np.zeros((4, *candidates.shape), np.float32)
    for row in range(len(sources)):
        for column in range(candidates.shape[1]):
            candidate = candidates[row, column]
            for any_relation in range(2):
                if any_relation:
                    start, end = get_edge_span(adjacency, candidate)
                else:
                    start, end = get_answer_span(adjacency, candidate, relations[row] ^ 1)
                step = compute_stride(start, end, _MAX_NEIGHBOUR_EDGES if any_relation else _MAX_RELATION_EDGES)
                maximum = total = 0.0
                count = 0
                for edge in range(start, end, step):
                    if adjacency.targets[edge] != sources[row]:
                        value = similarity[row, adjacency.targets[edge]]
                        maximum = max(maximum, value)
                        total += value
                        count += 1
                features[2 * any_relation, row, column] = maximum
                features[2 * any_relation + 1, row, column] = total / max(count, 1)
    return features


@compile_kernel(fastmath=True)
def _pool_cosines(
    vectors: np.ndarray, references: np.ndarray, candidates: np.ndarray, maximum: np.ndarray, mean: np.ndarray
) -> None:
    """Fill `maximum` and `mean` [k] with each candidate's cosine to the `references` other than itself."""
    for column, candidate in enumerate(candidates):
        for reference in references:
            product = np.float32(0)
            for axis in range(vectors.shape[1]):
                product += vectors[candidate, axis] * vectors[reference, axis]
            if reference != candidate:
                maximum[column] = max(maximum[column], product)
                mean[column] += product / len(references)


@kernel
def _pool_answer_similarity(
    adjacency: RelationAdjacency,
    sources: np.ndarray,
    relations: np.ndarray,
    candidates: np.ndarray,
    vectors: np.ndarray,
) -> np.ndarray:
    """Return `_ANSWER_FEATURES` as [4, queries, k]: cosines to the known answers and to the source's neighbours."""
    features = np.zeros((4, *candidates.shape), np.float32)
    for row in range(len(sources)):
        for any_relation in range(2):
            if any_relation:
                start, end = get_edge_span(adjacency, sources[row])
            else:
                start, end = get_answer_span(adjacency, sources[row], relations[row])
            step = compute_stride(start, end, _MAX_COMPARED_NEIGHBOURS if any_relation else _MAX_COMPARED_VECTORS)
            references = adjacency.targets[start:end:step].copy()
            first = 2 * any_relation
            _pool_cosines(vectors, references, candidates[row], features[first, row], features[first + 1, row])
    return features


@kernel
def _pool_temporal_source_similarity(
    adjacency: TemporalAdjacency,
    sources: np.ndarray,
    relations: np.ndarray,
    candidates: np.ndarray,
    times: np.ndarray,
    similarity: np.ndarray,
) -> np.ndarray:
    """Return `_TEMPORAL_QUERY_ENTITY_FEATURES` as [6, queries, k].

    They pool the source's similarity to a candidate's neighbours near the query's time: rows 0-2 over edges of any
    relation, and rows 3-5 over edges of the query's relation.
    """
    features = np.zeros((6, *candidates.shape), np.float32)
    for row in range(len(sources)):
        for column in range(candidates.shape[1]):
            start, end = get_window_span(adjacency, candidates[row, column], times[row], _DECAY_WINDOW)
            for edge in range(start, end):
                if adjacency.targets[edge] == sources[row]:
                    continue
                value = similarity[row, adjacency.targets[edge]]
                gap = abs(adjacency.times[edge] - times[row]) // adjacency.time_unit
                for first in range(0, 6 if adjacency.relations[edge] == relations[row] ^ 1 else 3, 3):
                    features[first + 2, row, column] += max(value, 0) ** 3 / (1 + gap)
                    if gap <= _NEAR_WINDOW:
                        feature = first + (gap > 0)
                        features[feature, row, column] = max(features[feature, row, column], value)
    features[2::3] = np.log1p(20 * features[2::3])
    return features


@kernel
def _pool_temporal_neighbour_similarity(
    adjacency: TemporalAdjacency, sources: np.ndarray, candidates: np.ndarray, times: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Return `_TEMPORAL_NEIGHBOUR_FEATURES` as [4, queries, k]: cosines to the source's neighbours near its time."""
    features = np.zeros((4, *candidates.shape), np.float32)
    for row in range(len(sources)):
        for is_near in range(2):
            start, end = get_window_span(adjacency, sources[row], times[row], _NEAR_WINDOW * is_near)
            references = adjacency.targets[start : end : compute_stride(start, end, _MAX_COMPARED_VECTORS)].copy()
            first = 2 * is_near
            _pool_cosines(vectors, references, candidates[row], features[first, row], features[first + 1, row])
    return features
