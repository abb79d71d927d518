"""The facts of one relation as a directed graph whose nodes are (entity, time) pairs."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kgc_ray.graph.facts import TIME_BITS, Facts, encode_node_keys
from kgc_ray.graph.ragged import Ragged, find_sorted


@dataclass(frozen=True, eq=False)
class Digraph:
    """Distinct directed edges. A path connects only facts of one time."""

    node_keys: np.ndarray  # [nodes], sorted, of `encode_node_keys`
    edge_keys: np.ndarray  # [edges], sorted: source × nodes + target

    @classmethod
    def from_facts(cls, facts: Facts) -> "Digraph":
        """Return the graph with an edge from the head to the tail of each of `facts`, which are distinct."""
        keys = encode_node_keys(np.stack([facts.heads, facts.tails]), facts.times)
        node_keys, (sources, targets) = np.unique(keys, return_inverse=True)
        return cls(node_keys, np.sort(sources * len(node_keys) + targets))

    @cached_property
    def successors(self) -> Ragged:
        """A row for each node, of the targets of its edges. `values` is in the order of `edge_keys`."""
        sources, targets = np.divmod(self.edge_keys, max(len(self.node_keys), 1))
        return Ragged(targets, np.bincount(sources, minlength=len(self.node_keys)))

    @cached_property
    def transposed(self) -> "Digraph":
        """The graph with every edge reversed."""
        edges = self.successors
        return Digraph(self.node_keys, np.sort(edges.values * len(self.node_keys) + edges.row_indices))

    @cached_property
    def points_to_roots(self) -> bool:
        """Whether more nodes have a successor than a predecessor, as when the edges of a tree lead to its root."""
        return bool(np.count_nonzero(self.successors.lengths) >= np.count_nonzero(self.transposed.successors.lengths))

    @cached_property
    def is_on_cycle(self) -> np.ndarray:
        """[edges]: whether each edge lies on a cycle, which may be a self-loop."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        sources, targets = self.successors.row_indices, self.successors.values
        matrix = coo_array((np.ones(len(sources), bool), (sources, targets)), (len(self.node_keys),) * 2)
        _, components = connected_components(matrix, connection="strong")
        return np.asarray(components[sources] == components[targets])

    def select_edges(self, mask: np.ndarray) -> "Digraph":
        """Return the graph with the same nodes and only the edges in `mask` [edges]."""
        return self if mask.all() else Digraph(self.node_keys, self.edge_keys[mask])

    def find_nodes(self, entities: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the node index of each (entity, time) pair, or -1."""
        return find_sorted(self.node_keys, encode_node_keys(entities, times))

    def has_edges(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return whether an edge leads from each node of `sources` to that of `targets`. Node -1 has no edges."""
        return (targets >= 0) & (find_sorted(self.edge_keys, sources * len(self.node_keys) + targets) >= 0)

    def has_paths(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return whether a path of two or more edges leads from each node of `sources` to that of `targets`."""
        from kgc_ray.graph.logic.reachability import check_reachable

        # A node has fewer ancestors than descendants, so the search runs towards the roots.
        edges = self.successors if self.points_to_roots else self.transposed.successors
        sources, targets = (sources, targets) if self.points_to_roots else (targets, sources)
        rows = np.flatnonzero((sources >= 0) & (targets >= 0))
        rows = rows[np.argsort(sources[rows])]
        has_path = np.zeros(len(sources), bool)
        has_path[rows] = check_reachable(edges.starts, edges.lengths, edges.values, sources[rows], targets[rows])
        return has_path

    def list_reachable_entities(self, source: int) -> np.ndarray:
        """Return the entities to which a path of two or more edges leads from the node `source`."""
        from kgc_ray.graph.logic.reachability import list_reachable

        edges = self.successors
        return self.get_entities(list_reachable(edges.starts, edges.lengths, edges.values, source))

    def find_path(self, source: int, target: int) -> list[int]:
        """Return the nodes of a shortest path of two or more edges from `source` to `target`; empty if none exists."""
        successors = self.successors if self.points_to_roots else self.transposed.successors
        source, target = (source, target) if self.points_to_roots else (target, source)
        first_nodes = [node for node in successors[source].tolist() if node != target]
        paths, visited = deque([source, node] for node in first_nodes), {source, *first_nodes}
        while paths:
            path = paths.popleft()
            for node in successors[path[-1]].tolist():
                if node == target:
                    return [*path, node] if self.points_to_roots else [node, *path[::-1]]
                if node not in visited:
                    visited.add(node)
                    paths.append([*path, node])
        return []

    def get_entities(self, nodes: np.ndarray) -> np.ndarray:
        """Return the entity of each of `nodes`."""
        return np.asarray(self.node_keys[nodes] >> TIME_BITS)
