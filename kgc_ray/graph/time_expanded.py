"""The time-expanded graph, whose nodes are (entity, time) pairs, and its breadth-first search.

A fact connects the nodes of its head and tail at its time, and all nodes of one entity are one hop apart. In a graph
without times, each entity with a fact has one node.
"""

from typing import NamedTuple

import numpy as np

from kgc_ray.graph.adjacency import TemporalAdjacency
from kgc_ray.graph.facts import TIME_BITS, encode_node_keys
from kgc_ray.graph.jit import inlined, kernel
from kgc_ray.graph.lookups import binary_search

# The uint8 distance of a node that a search did not reach.
UNREACHED = 255


class TimeExpandedGraph(NamedTuple):
    """Nodes sorted by entity and time. The edges are those of `adjacency`, in the same order."""

    adjacency: TemporalAdjacency
    node_offsets: np.ndarray  # [entities + 1]: each entity's first node
    edge_offsets: np.ndarray  # [nodes + 1]: each node's first edge
    entities: np.ndarray  # [nodes]
    times: np.ndarray  # [nodes]
    sources: np.ndarray  # [edges]: the node at which each edge starts
    targets: np.ndarray  # [edges]: the node at which each edge ends

    @classmethod
    def from_adjacency(cls, adjacency: TemporalAdjacency) -> "TimeExpandedGraph":
        """Create a node for each (entity, time) at which `adjacency` has an edge."""
        entity_range = np.arange(len(adjacency.edge_offsets))  # [entities + 1]
        source_keys = encode_node_keys(np.repeat(entity_range[:-1], np.diff(adjacency.edge_offsets)), adjacency.times)
        node_keys, first_edges, sources = np.unique(source_keys, return_index=True, return_inverse=True)
        targets = np.searchsorted(node_keys, encode_node_keys(adjacency.targets, adjacency.times))
        entities, times = np.divmod(node_keys, 2**TIME_BITS)
        arrays = (array.astype(np.int32) for array in (entities, times, sources, targets))
        node_offsets = np.searchsorted(entities, entity_range)
        return cls(adjacency, node_offsets, np.append(first_edges, len(source_keys)), *arrays)


class BfsState(NamedTuple):
    """The result and work arrays of one search at a time."""

    hops: np.ndarray  # [nodes]: the distance from the root, or `UNREACHED`
    parents: np.ndarray  # [nodes]: the previous node on a shortest path, or -1
    facts: np.ndarray  # [nodes]: the fact index of the edge from the parent, or -1 for a move in time
    queue: np.ndarray  # [nodes]: starts with the reached nodes, in order
    is_expanded: np.ndarray  # [entities]: whether all of the entity's nodes have been queued


@inlined
def create_bfs_state(graph: TimeExpandedGraph) -> BfsState:
    """Return a state in which no node of `graph` is reached."""
    node_count = len(graph.entities)
    hops = np.full(node_count, UNREACHED, np.uint8)
    parents = np.empty(node_count, np.int32)
    facts = np.empty(node_count, np.int32)
    queue = np.empty(node_count, np.int32)
    return BfsState(hops, parents, facts, queue, np.zeros(len(graph.node_offsets), np.bool_))


@kernel
def run_bfs(
    graph: TimeExpandedGraph, entity: int, time: int, max_hops: int, is_masked: np.ndarray, state: BfsState
) -> int:
    """Search up to `max_hops` from (`entity`, `time`), and return the number of nodes reached.

    `is_masked` is indexed by fact, and masked facts are not followed. Call `reset_bfs_state` before reusing `state`.
    """
    if entity < 0:
        return 0
    hops, parents, facts, queue, is_expanded = state
    node_start, node_end = graph.node_offsets[entity], graph.node_offsets[entity + 1]
    root = binary_search(graph.times, node_start, node_end, time)
    queue_start = queue_end = 0
    # If the entity has no fact at `time`, the root is virtual and each of the entity's nodes is one hop from it.
    for node in range(root, root + 1) if root >= 0 else range(node_start, node_end if max_hops else node_start):
        hops[node] = root < 0
        parents[node] = facts[node] = -1
        queue[queue_end] = node
        queue_end += 1
    while queue_start < queue_end and hops[queue[queue_start]] < max_hops:
        parent = queue[queue_start]
        queue_start += 1
        parent_entity = graph.entities[parent]
        distance = hops[parent] + 1
        if not is_expanded[parent_entity]:
            is_expanded[parent_entity] = True
            for node in range(graph.node_offsets[parent_entity], graph.node_offsets[parent_entity + 1]):
                if hops[node] == UNREACHED:
                    hops[node], parents[node], facts[node] = distance, parent, -1
                    queue[queue_end] = node
                    queue_end += 1
        for edge in range(graph.edge_offsets[parent], graph.edge_offsets[parent + 1]):
            node = graph.targets[edge]
            fact = graph.adjacency.fact_indices[edge]
            if hops[node] == UNREACHED and not is_masked[fact]:
                hops[node], parents[node], facts[node] = distance, parent, fact
                queue[queue_end] = node
                queue_end += 1
    return queue_end


@inlined
def reset_bfs_state(graph: TimeExpandedGraph, state: BfsState, reached_count: int) -> None:
    """Undo the `run_bfs` call that returned `reached_count`, in time proportional to that count."""
    for node in state.queue[:reached_count]:
        state.hops[node] = UNREACHED
        state.is_expanded[graph.entities[node]] = False


@kernel
def count_hops_to_targets(
    graph: TimeExpandedGraph, entities: np.ndarray, times: np.ndarray, targets: np.ndarray, max_hops: int
) -> np.ndarray:
    """Return the length of the shortest path from each (entity, time) that ends with a fact of its target entity.

    All arrays are [queries]. A length above `max_hops` is returned as `UNREACHED`.
    """
    state = create_bfs_state(graph)
    is_masked = np.zeros(len(graph.targets), np.bool_)
    distances = np.full(len(entities), UNREACHED)
    for row, target in enumerate(targets):
        reached_count = run_bfs(graph, entities[row], times[row], max_hops - 1, is_masked, state)
        for edge in range(graph.adjacency.edge_offsets[target], graph.adjacency.edge_offsets[target + 1]):
            distances[row] = min(distances[row], np.int64(state.hops[graph.targets[edge]]) + 1)
        reset_bfs_state(graph, state, reached_count)
    return distances
