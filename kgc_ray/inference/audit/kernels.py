"""Compiled kernels that compute features of given pairs, without scoring any other entity.

The peers of a query (entity, directed relation) and its answer are the other entities that have that answer.
"""

import numpy as np

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.jit import compile_kernel, kernel

PATH_KEY_COUNT = 2**22  # hash buckets for (relation, path type)
_MAX_PATH_KEYS = 48  # per fact
_MAX_COMPARED_PEERS = 32  # per pair, for the nearest peer
_SMOOTHING_COUNT = 3.0  # pseudo-count that shrinks a rule's confidence toward the answer's frequency


@kernel
def compare_attributes(
    adjacency: RelationAdjacency,
    matrix: tuple[np.ndarray, np.ndarray, np.ndarray],
    column_count: int,
    query_entities: np.ndarray,
    entities: np.ndarray,
    peer_groups: np.ndarray,
) -> np.ndarray:
    """Return [pairs, 8]: how well the attributes of each of `entities` agree with those of its peers.

    `matrix` is the CSR (offsets, columns, weights) of each entity's attributes. All pairs have one directed relation,
    whose sorted distinct `query_entities` are given. `peer_groups` [pairs] is sorted, and -1 for a pair without peers.
    """
    offsets, columns, weights = matrix
    base_counts, base_weights = np.zeros(column_count, np.float32), np.zeros(column_count, np.float32)
    counts, peer_weights = np.zeros(column_count, np.float32), np.zeros(column_count, np.float32)
    _add_rows(matrix, query_entities, 1.0, base_counts, base_weights)
    features = np.zeros((len(entities), 8), np.float32)
    peers = adjacency.targets[:0]
    for row, entity in enumerate(entities):
        group = peer_groups[row]
        if group >= 0 and (row == 0 or group != peer_groups[row - 1]):
            _add_rows(matrix, peers, 0.0, counts, peer_weights)
            peers = adjacency.targets[adjacency.edge_offsets[group] : adjacency.edge_offsets[group + 1]]
            _add_rows(matrix, peers, 1.0, counts, peer_weights)
        index = np.searchsorted(query_entities, entity)
        own_count = 1.0 if index < len(query_entities) and query_entities[index] == entity else 0.0
        prior = (len(peers) + 0.5) / (len(query_entities) + 1)
        max_confidence = max_lift = min_lift = lift_sum = used_count = similarity = base_similarity = coverage = 0.0
        for position in range(offsets[entity], offsets[entity + 1]):
            column, weight = columns[position], weights[position]
            count, base_count = counts[column], base_counts[column] - own_count
            if base_count > 0:
                confidence = (count + _SMOOTHING_COUNT * prior) / (base_count + _SMOOTHING_COUNT)
                lift = np.log(confidence / prior)
                max_confidence = max(max_confidence, count / (base_count + 1))
                max_lift, min_lift, lift_sum = max(max_lift, lift), min(min_lift, lift), lift_sum + lift
                used_count += 1
                similarity += weight * peer_weights[column]
                base_similarity += weight * (base_weights[column] - own_count * weight)
                coverage += weight * weight * (count > 0)
        features[row, 0], features[row, 1], features[row, 2] = max_confidence, max_lift, min_lift
        features[row, 3], features[row, 4] = lift_sum / np.sqrt(max(used_count, 1.0)), coverage
        features[row, 5] = (similarity + 0.1 * prior) / (base_similarity + 0.1) / prior
        features[row, 6] = similarity / max(len(peers), 1)
        features[row, 7] = base_similarity / max(len(query_entities), 1)
    return features


@kernel
def _add_rows(
    matrix: tuple[np.ndarray, np.ndarray, np.ndarray],
    rows: np.ndarray,
    factor: float,
    counts: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    """Add `rows` of `matrix` to the column totals with `factor=1`, or reset their columns with `factor=0`."""
    offsets, columns, weights = matrix
    for row in rows:
        for position in range(offsets[row], offsets[row + 1]):
            column = columns[position]
            counts[column] = factor * (counts[column] + 1)
            weight_sums[column] = factor * (weight_sums[column] + weights[position])


@compile_kernel(fastmath=True)
def find_nearest_peers(
    adjacency: RelationAdjacency, embeddings: np.ndarray, entities: np.ndarray, peer_groups: np.ndarray
) -> np.ndarray:
    """Return [pairs]: the highest cosine between each of `entities` and a sample of its peers, or -1 without peers."""
    cosines = np.full(len(entities), -1.0, np.float32)
    for row, group in enumerate(peer_groups):
        if group < 0:
            continue
        start, stop = adjacency.edge_offsets[group], adjacency.edge_offsets[group + 1]
        embedding = embeddings[entities[row]]
        for edge in range(start, stop, (stop - start - 1) // _MAX_COMPARED_PEERS + 1):
            peer_embedding = embeddings[adjacency.targets[edge]]
            cosine = np.float32(0)
            for dim in range(len(embedding)):
                cosine += embedding[dim] * peer_embedding[dim]
            cosines[row] = max(cosines[row], cosine)
    return cosines


@kernel
def list_path_keys(
    offsets: np.ndarray, targets: np.ndarray, relations: np.ndarray, facts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the hashed types of the paths of one or two edges from each fact's head to its tail.

    The edges are in CSR form, sorted by source and target. Returns the concatenated keys, their number [facts], and
    [facts, 3]: the number of direct edges, of two-edge paths, and the resource allocation index.
    """
    keys = np.empty(len(facts) * _MAX_PATH_KEYS, np.int32)
    lengths, statistics = np.zeros(len(facts), np.int64), np.zeros((len(facts), 3), np.float32)
    last_rows = np.full(PATH_KEY_COUNT, -1, np.int32)
    key_count = 0
    for row in range(len(facts)):
        source, relation, target = facts[row, 0], 2 * facts[row, 1], facts[row, 2]
        is_swapped = offsets[source + 1] - offsets[source] > offsets[target + 1] - offsets[target]
        if is_swapped:  # iterate over the shorter edge list, and search the longer one
            source, target = target, source
        target_neighbours = targets[offsets[target] : offsets[target + 1]]
        for edge in range(offsets[source], offsets[source + 1]):
            middle = targets[edge]
            is_direct = middle == target
            start = offsets[target] + np.searchsorted(target_neighbours, middle)
            stop = start
            while stop < offsets[target + 1] and targets[stop] == middle and middle != source:
                stop += 1
            for other_edge in range(start, start + 1 if is_direct else stop):
                if is_direct:
                    first, second = relations[edge] ^ int(is_swapped), -1
                    statistics[row, 0] += 1
                else:
                    first, second = relations[edge], relations[other_edge]
                    if is_swapped:
                        first, second = second, first
                    statistics[row, 1] += 1
                    statistics[row, 2] += 1 / (offsets[middle + 1] - offsets[middle])
                key = (relation * 1_000_000_007 + first * 1_000_003 + second + 1) % (PATH_KEY_COUNT - 3)
                if last_rows[key] != row and lengths[row] < _MAX_PATH_KEYS:
                    last_rows[key], keys[key_count] = row, key
                    key_count += 1
                    lengths[row] += 1
    return keys[:key_count].copy(), lengths, statistics
