"""Kernels for the time signal's candidate features: edges between a pair, common neighbours, and activity.

A source is a query's entity. `sources`, `relations` and `times` are [queries], and `candidates` is [queries, k].
Gaps and radii are in the graph's time units. Each `*_FEATURES` tuple names the rows that a kernel returns.
"""

import numpy as np

from kgc_ray.graph.adjacency import TemporalAdjacency
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.lookups import compute_stride, get_window_span
from kgc_ray.signals.time_lags import LAG_BUCKET_COUNT, UNBOUNDED_RADIUS, get_lag_bucket, get_nearest_edge_span

# Time constants of the exponential decay of edge counts. The last is effectively no decay.
_DECAY_SCALES = (0.3, 2.0, 10.0, 60.0, 1e9)
_DECAY_NAMES = ("decay_0_3", "decay_2", "decay_10", "decay_60", "no_decay")
# The coarser group of each lag bucket.
_LAG_GROUPS = (0, 1, 1, 2, 2, 3, 3, 3)
_LAG_GROUP_NAMES = ("lag_0", "lag_1", "lag_2_to_8", "lag_over_8")
# Radii of the windows in which common neighbours are counted.
_NEIGHBOUR_RADII = (0, 5, UNBOUNDED_RADIUS)
_NEIGHBOUR_WINDOW_NAMES = ("same_time", "within_5", "any_time")
# Maximum number of a candidate's edges that are sampled in one of those windows.
_MAX_CANDIDATE_EDGES = 64
# Radii of the windows in which an entity's edges are counted. The first three are also counted by relation.
_ACTIVITY_RADII = (0, 1, 5, 30)

# First rows of the blocks of `compute_pair_features`. Decayed edge counts, with one row for each decay scale:
ANY_RELATION = 0
SAME_DIRECTION = 5
SAME_RELATION = 10
INVERSE_RELATION = 15
# Rule confidences, with one row for each lag group:
BEST_BY_LAG = 20
TOTAL_BY_LAG = 24
# The decayed count of earlier edges:
EARLIER = 28
# 10 / the gap to the nearest earlier and later edge of any relation, and then of the query's relation:
PROXIMITY = 29
_PAIR_FEATURE_COUNT = 33

PAIR_FEATURES = (
    *(
        f"{edges}_count_{decay}"
        for edges in ("any_relation", "same_direction", "same_relation", "inverse_relation")
        for decay in _DECAY_NAMES
    ),
    *(f"{statistic}_{lag}" for statistic in ("best_confidence", "confidence_sum") for lag in _LAG_GROUP_NAMES),
    "earlier_count_decay_2",
    "previous_edge_proximity",
    "next_edge_proximity",
    "previous_same_relation_proximity",
    "next_same_relation_proximity",
)
COMMON_NEIGHBOUR_FEATURES = tuple(
    f"common_neighbours_query_{query_window}_candidate_{candidate_window}"
    for query_window in _NEIGHBOUR_WINDOW_NAMES
    for candidate_window in _NEIGHBOUR_WINDOW_NAMES
)
ACTIVITY_FEATURES = (
    *(f"edge_count_within_{radius}" for radius in _ACTIVITY_RADII),
    *(f"relation_count_within_{radius}" for radius in _ACTIVITY_RADII[:3]),
)


@kernel
def compute_pair_features(
    adjacency: TemporalAdjacency,
    rules: np.ndarray,
    sources: np.ndarray,
    relations: np.ndarray,
    times: np.ndarray,
    candidates: np.ndarray,
) -> np.ndarray:
    """Return `PAIR_FEATURES` as [33, queries, k]: statistics of the edges from the source to each candidate.

    `rules` [queries, directed relations × lag buckets] holds the rule confidences for each query's relation.
    """
    features = np.zeros((*candidates.shape, _PAIR_FEATURE_COUNT), np.float32)
    decays = np.empty(len(_DECAY_SCALES))
    candidate_columns = np.full(len(adjacency.edge_offsets), -1)
    for row in range(len(sources)):
        for column, candidate in enumerate(candidates[row]):
            candidate_columns[candidate] = column
        start, end = get_nearest_edge_span(adjacency, sources[row], times[row])
        for edge in range(start, end):
            relation = adjacency.relations[edge]
            gap = (adjacency.times[edge] - times[row]) / adjacency.time_unit
            if edge == start or adjacency.times[edge] != adjacency.times[edge - 1]:
                for scale in range(len(_DECAY_SCALES)):
                    decays[scale] = np.exp(-abs(gap) / _DECAY_SCALES[scale])
            column = candidate_columns[adjacency.targets[edge]]
            if column < 0:
                continue
            values = features[row, column]
            lag_bucket = get_lag_bucket(gap)
            lag_group = _LAG_GROUPS[lag_bucket]
            confidence = rules[row, relation * LAG_BUCKET_COUNT + lag_bucket]
            values[BEST_BY_LAG + lag_group] = max(values[BEST_BY_LAG + lag_group], confidence)
            values[TOTAL_BY_LAG + lag_group] += confidence
            values[EARLIER] += decays[1] * (gap < 0)
            if gap:
                for feature in range(PROXIMITY + (gap > 0), PROXIMITY + 2 + 2 * (relation == relations[row]), 2):
                    values[feature] = max(values[feature], 10 / abs(gap))
            for scale in range(len(_DECAY_SCALES)):
                values[ANY_RELATION + scale] += decays[scale]
                values[SAME_DIRECTION + scale] += decays[scale] * (relation & 1 == relations[row] & 1)
                values[SAME_RELATION + scale] += decays[scale] * (relation == relations[row])
                values[INVERSE_RELATION + scale] += decays[scale] * (relation == relations[row] ^ 1)
        for candidate in candidates[row]:
            candidate_columns[candidate] = -1
    return features.transpose(2, 0, 1)


@kernel
def compute_common_neighbour_features(
    adjacency: TemporalAdjacency, sources: np.ndarray, times: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return `COMMON_NEIGHBOUR_FEATURES` as [9, queries, k].

    Each is a degree-normalized count of the neighbours that the source has in one window and the candidate in another.
    """
    features = np.zeros((9, *candidates.shape), np.float32)
    # The fraction of the source's edges in each window that lead to each entity.
    fractions = np.zeros((len(adjacency.edge_offsets), 3), np.float32)
    for row in range(len(sources)):
        for window, radius in enumerate(_NEIGHBOUR_RADII):
            start, end = get_window_span(adjacency, sources[row], times[row], radius)
            for edge in range(start, end):
                fractions[adjacency.targets[edge], window] += 1 / (end - start)
        for column, candidate in enumerate(candidates[row]):
            for window, radius in enumerate(_NEIGHBOUR_RADII):
                start, end = get_window_span(adjacency, candidate, times[row], radius)
                step = compute_stride(start, end, _MAX_CANDIDATE_EDGES)
                for edge in range(start, end, step):
                    for source_window in range(3):
                        features[3 * source_window + window, row, column] += (
                            fractions[adjacency.targets[edge], source_window] * step / np.sqrt(end - start)
                        )
        start, end = get_window_span(adjacency, sources[row], times[row], UNBOUNDED_RADIUS)
        for edge in range(start, end):
            fractions[adjacency.targets[edge]] = 0
    return features


@kernel
def count_activity(
    adjacency: TemporalAdjacency, entities: np.ndarray, relations: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return `ACTIVITY_FEATURES` as [7, queries, k]: edge counts of `entities` [queries, k] near each query's time."""
    counts = np.zeros((7, *entities.shape), np.float32)
    for row in range(len(entities)):
        for column in range(entities.shape[1]):
            for window, radius in enumerate(_ACTIVITY_RADII):
                start, end = get_window_span(adjacency, entities[row, column], times[row], radius)
                counts[window, row, column] = end - start
                for edge in range(start, end if window < 3 else start):
                    counts[4 + window, row, column] += adjacency.relations[edge] == relations[row]
    return counts
