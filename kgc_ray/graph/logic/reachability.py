"""Kernels that find the nodes at the end of a path of two or more edges. The edges are the fields of a `Ragged`."""

import numpy as np

from kgc_ray.graph.jit import kernel


# SciPy's breadth-first search takes time proportional to the whole graph for each source.
@kernel
def _search_from(
    starts: np.ndarray, degrees: np.ndarray, targets: np.ndarray, source: int, is_reached: np.ndarray, queue: np.ndarray
) -> np.ndarray:
    """Mark in `is_reached` the nodes that are reachable from a successor of `source`, and return them."""
    successor_count = degrees[source]
    for index in range(successor_count):
        queue[index] = targets[starts[source] + index]
    queue_start, queue_end = 0, successor_count
    while queue_start < queue_end:
        node = queue[queue_start]
        queue_start += 1
        for target in targets[starts[node] : starts[node] + degrees[node]]:
            if not is_reached[target]:
                is_reached[target] = True
                queue[queue_end] = target
                queue_end += 1
    return queue[successor_count:queue_end]


@kernel
def list_reachable(starts: np.ndarray, degrees: np.ndarray, targets: np.ndarray, source: int) -> np.ndarray:
    """Return the nodes that are reachable from `source`."""
    queue = np.empty(2 * len(starts), np.int64)
    return np.asarray(_search_from(starts, degrees, targets, source, np.zeros(len(starts), np.bool_), queue))


@kernel
def check_reachable(
    starts: np.ndarray, degrees: np.ndarray, targets: np.ndarray, sources: np.ndarray, destinations: np.ndarray
) -> np.ndarray:
    """Return whether each of `destinations` is reachable from its node in `sources`, which is sorted."""
    is_reached = np.zeros(len(starts), np.bool_)
    queue = np.empty(2 * len(starts), np.int64)
    reached = queue[:0]
    is_reachable = np.empty(len(sources), np.bool_)
    for row in range(len(sources)):
        if row == 0 or sources[row] != sources[row - 1]:
            for node in reached:
                is_reached[node] = False
            reached = _search_from(starts, degrees, targets, sources[row], is_reached, queue)
        is_reachable[row] = is_reached[destinations[row]]
    return is_reachable
