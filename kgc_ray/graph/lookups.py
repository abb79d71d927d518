"""Lookups in the adjacency indexes, inlined into other kernels. A span is a half-open range of edge indices."""

import numpy as np

from kgc_ray.graph.adjacency import RelationAdjacency, TemporalAdjacency
from kgc_ray.graph.jit import inlined


@inlined
def binary_search(keys: np.ndarray, start: int, stop: int, key: int) -> int:
    """Return the index of `key` within the sorted `keys[start:stop]`, or -1."""
    end = stop
    while start < stop:
        middle = (start + stop) >> 1
        if keys[middle] < key:
            start = middle + 1
        else:
            stop = middle
    return start if start < end and keys[start] == key else -1


@inlined
def get_answer_span(adjacency: RelationAdjacency, entity: int, relation: int) -> tuple[int, int]:
    """Return the span of the edges of `entity` with the directed `relation`. It is empty for `NEW_ENTITY`."""
    if entity < 0:
        return 0, 0
    offsets = adjacency.group_offsets
    group = binary_search(adjacency.relations, offsets[entity], offsets[entity + 1], relation)
    return (0, 0) if group < 0 else (adjacency.edge_offsets[group], adjacency.edge_offsets[group + 1])


@inlined
def get_edge_span(adjacency: RelationAdjacency, entity: int) -> tuple[int, int]:
    """Return the span of all edges of `entity`. It is empty for `NEW_ENTITY`."""
    if entity < 0:
        return 0, 0
    first_group, end_group = adjacency.group_offsets[entity], adjacency.group_offsets[entity + 1]
    return adjacency.edge_offsets[first_group], adjacency.edge_offsets[end_group]


@inlined
def get_window_span(adjacency: TemporalAdjacency, entity: int, time: int, radius: int) -> tuple[int, int]:
    """Return the span of the edges of `entity` within `radius` time units of `time`. It is empty for `NEW_ENTITY`."""
    if entity < 0:
        return 0, 0
    first = adjacency.edge_offsets[entity]
    times = adjacency.times[first : adjacency.edge_offsets[entity + 1]]
    days = radius * adjacency.time_unit
    return first + np.searchsorted(times, time - days), first + np.searchsorted(times, time + days + 1)


@inlined
def compute_stride(start: int, stop: int, limit: int) -> int:
    """Return the smallest step with which `range(start, stop, step)` has at most `limit` elements."""
    return max(1, (stop - start + limit - 1) // limit)
