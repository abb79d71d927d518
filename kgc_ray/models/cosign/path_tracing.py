"""The kernel that finds a shortest path from a query's entity through each selected candidate's best edge."""

import numpy as np

from kgc_ray.graph.jit import kernel
from kgc_ray.graph.time_expanded import UNREACHED, BfsState, reset_bfs_state, run_bfs
from kgc_ray.models.cosign.candidate_scores import NO_PREFIX, CandidateScores, PruningIndex
from kgc_ray.signals.path_enumeration import EDGE, ENTITY, LENGTH, PARENT


@kernel
def trace_paths(
    index: PruningIndex,
    source: int,
    time: int,
    is_masked: np.ndarray,
    prefixes: np.ndarray,
    scores: CandidateScores,
    bfs: BfsState,
    ends: np.ndarray,
    facts: np.ndarray,
    odds: np.ndarray,
    end_count: int,
) -> None:
    """Write the fact indices of a path to each of `ends[:end_count]` into `facts` [paths, hops], which holds -1.

    The path is a shortest unmasked one to the start of the end's best edge, followed by that edge. An end whose best
    edge is too far away is removed from `ends` and `odds` [paths], which are then padded with -1 and 0.
    """
    graph = index.time_expanded
    max_depth = facts.shape[1] - 1
    depth = 0
    for end in ends[:end_count]:
        prefix = scores.best_prefixes[end]
        # On a static graph the rule's own path is valid, so the search only looks for a shorter one.
        depth = max(
            depth, 1 if prefix == NO_PREFIX else max_depth if index.is_temporal else prefixes[prefix, LENGTH] - 1
        )
    reached_count = run_bfs(graph, source, time, min(depth, max_depth), is_masked, bfs)
    path_count = 0
    for rank in range(end_count):
        end = ends[rank]
        prefix = scores.best_prefixes[end]
        edge = scores.best_edges[end]
        path = facts[path_count]  # filled from the last fact to the first, and then reversed
        if index.is_temporal:
            temporal_edge = (
                edge
                if prefix == NO_PREFIX
                else _find_nearest_temporal_edge(index, prefixes[prefix, ENTITY], edge, time, is_masked, bfs)
            )
            if temporal_edge < 0 or bfs.hops[graph.sources[temporal_edge]] == UNREACHED:
                continue
            node = graph.sources[temporal_edge]
            path[0] = graph.adjacency.fact_indices[temporal_edge]
        else:
            node = graph.node_offsets[prefixes[prefix, ENTITY]]
            path[0] = index.adjacency.fact_indices[edge]
        length = 1
        if index.is_temporal or bfs.hops[node] < prefixes[prefix, LENGTH]:
            while node >= 0:
                if graph.entities[node] == end:  # the path passes through its end, so it is truncated there
                    path[:length] = -1
                    length = 0
                if bfs.facts[node] >= 0:
                    path[length] = bfs.facts[node]
                    length += 1
                node = bfs.parents[node]
        else:
            while prefix:
                path[length] = index.adjacency.fact_indices[prefixes[prefix, EDGE]]
                length += 1
                prefix = prefixes[prefix, PARENT]
        for step in range(length // 2):
            path[step], path[length - 1 - step] = path[length - 1 - step], path[step]
        ends[path_count] = end
        odds[path_count] = odds[rank]
        path_count += 1
    ends[path_count:] = -1
    odds[path_count:] = 0
    reset_bfs_state(graph, bfs, reached_count)


@kernel
def _find_nearest_temporal_edge(
    index: PruningIndex, entity: int, edge: int, time: int, is_masked: np.ndarray, bfs: BfsState
) -> int:
    """Return the dated instance of `entity`'s `edge` nearest to `time` that is unmasked and reached by `bfs`, or -1."""
    graph = index.time_expanded
    temporal = graph.adjacency
    target = index.adjacency.targets[edge]
    relation = index.adjacency.relations[index.adjacency.reverse_groups[edge]] ^ 1
    nearest = -1
    for temporal_edge in range(temporal.edge_offsets[entity], temporal.edge_offsets[entity + 1]):
        if (
            temporal.targets[temporal_edge] == target
            and temporal.relations[temporal_edge] == relation
            and bfs.hops[graph.sources[temporal_edge]] != UNREACHED
            and not is_masked[temporal.fact_indices[temporal_edge]]
            and (nearest < 0 or abs(temporal.times[temporal_edge] - time) < abs(temporal.times[nearest] - time))
        ):
            nearest = temporal_edge
    return nearest
