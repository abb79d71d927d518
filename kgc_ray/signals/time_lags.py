"""Lag buckets, and the temporal edges to which time rules apply. Gaps are in the graph's time units."""

import numpy as np

from kgc_ray.graph.adjacency import TemporalAdjacency
from kgc_ray.graph.jit import inlined, kernel
from kgc_ray.graph.lookups import get_window_span

# Number of values that `get_lag_bucket` returns.
LAG_BUCKET_COUNT = 8
# A window radius that covers all times.
UNBOUNDED_RADIUS = 2**22
# Maximum number of an entity's edges that are read on each side of a query's time.
_MAX_EDGES_PER_SIDE = 8_192


@inlined
def get_lag_bucket(gap: float) -> int:
    """Map `gap`, an edge's time minus the query's, to a lag bucket.

    Bucket 0 is the same time, 1 is up to one unit before and 2 is up to one unit after. Buckets 3 to 7 are absolute
    gaps of up to 3, 8, 24, 80 and more units.
    """
    if abs(gap) <= 1:
        return 0 if gap == 0 else 1 if gap < 0 else 2
    return 3 + (abs(gap) > 3) + (abs(gap) > 8) + (abs(gap) > 24) + (abs(gap) > 80)


@kernel
def compute_lag_buckets(gaps: np.ndarray) -> np.ndarray:
    """Apply `get_lag_bucket` to each of `gaps` [n]."""
    buckets = np.empty(len(gaps), np.int64)
    for index, gap in enumerate(gaps):
        buckets[index] = get_lag_bucket(gap)
    return buckets


@inlined
def get_nearest_edge_span(adjacency: TemporalAdjacency, entity: int, time: int) -> tuple[int, int]:
    """Return the span of the edges of `entity` nearest to `time`, at most `_MAX_EDGES_PER_SIDE` on each side."""
    start, end = get_window_span(adjacency, entity, time, UNBOUNDED_RADIUS)
    middle, _ = get_window_span(adjacency, entity, time, 0)
    return max(start, middle - _MAX_EDGES_PER_SIDE), min(end, middle + _MAX_EDGES_PER_SIDE)
