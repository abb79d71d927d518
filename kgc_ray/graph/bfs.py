"""Breadth-first search over entities, along facts in both directions and ignoring their times."""

import numpy as np

from kgc_ray.graph.graph import Graph
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.time_expanded import UNREACHED


def compute_hop_distances(graph: Graph, sources: np.ndarray, max_hops: int | np.ndarray) -> np.ndarray:
    """Return uint8 [sources, entities]: the distance to each entity, or `UNREACHED` beyond `max_hops`.

    `max_hops` is one limit or [sources]. `NEW_ENTITY` reaches nothing.
    """
    edges = graph.adjacency.targets
    limits = np.full(len(sources), max_hops, np.int64)
    return np.asarray(_fill_distances(edges.starts, edges.lengths, edges.values, sources.astype(np.int64), limits))


def find_shortest_paths(graph: Graph, source: int, targets: np.ndarray, max_hops: int) -> list[list[int]]:
    """Return the fact indices of one shortest path from `source` to each target; empty beyond `max_hops`."""
    edges = graph.adjacency.targets
    distances = compute_hop_distances(graph, np.array([source]), max_hops)[0]
    paths = []
    for entity in targets:
        path = []
        while 0 < distances[entity] < UNREACHED:
            predecessors = np.flatnonzero(distances[edges[entity]] < distances[entity])
            # Take the predecessor of lowest degree, because a path through a hub is weak evidence.
            edge = edges.starts[entity] + predecessors[graph.degrees[edges[entity][predecessors]].argmin()]
            path.append(int(graph.adjacency.fact_indices[edge]))
            entity = edges.values[edge]
        paths.append(path[::-1])
    return paths


# Separate from `time_expanded.run_bfs`, which also records paths and masks facts, and takes 1.4 times as long.
@kernel
def _fill_distances(
    edge_starts: np.ndarray, degrees: np.ndarray, targets: np.ndarray, sources: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    distances = np.full((len(sources), len(edge_starts)), UNREACHED, np.uint8)
    queue = np.empty(len(edge_starts), np.int32)
    for row, source in enumerate(sources):
        if source < 0:
            continue
        hops = distances[row]
        hops[source] = 0
        queue[0] = source
        queue_start, queue_end = 0, 1
        while queue_start < queue_end and hops[queue[queue_start]] < limits[row]:
            entity = queue[queue_start]
            queue_start += 1
            for target in targets[edge_starts[entity] : edge_starts[entity] + degrees[entity]]:
                if hops[target] == UNREACHED:
                    hops[target] = hops[entity] + 1
                    queue[queue_end] = target
                    queue_end += 1
    return distances
