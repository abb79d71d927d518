"""Search for the simple paths between two entities that use only given relations and intermediate entities."""

import numpy as np

from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged

# Maximum number of partial paths that are extended at each step. Those through entities of low degree are kept.
_BEAM_WIDTH = 256
_UNREACHED = np.iinfo(np.uint8).max


class PathSearch:
    """Finds paths from `source`, along facts in both directions and ignoring their times.

    Paths grow backwards from a target, only through entities that are close enough to `source` to complete them.

    Args:
        graph: The graph whose `relation_adjacency` indexes the returned edges.
        source: The entity at which every path starts.
        relation_mask: [relations], those that a path may use.
        entity_mask: [entities], those that a path may pass through between its ends.
    """

    def __init__(self, graph: Graph, source: int, relation_mask: np.ndarray, entity_mask: np.ndarray) -> None:
        self._graph = graph
        self._source = source
        self._relation_mask = relation_mask
        self._entity_mask = entity_mask
        self._distances = np.full(len(graph.entities), _UNREACHED, np.uint8)
        self._distances[source] = 0
        self._frontier = np.array([source])
        self._searched_depth = 0

    def find_paths(self, target: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the fact indices and the directed relations, each [paths, length], of paths to `target`.

        The paths are in ascending order of the product of their intermediate entities' degrees, because a path
        through a hub is weak evidence.
        """
        self._compute_distances(length - 1)
        adjacency = self._graph.relation_adjacency
        entities = np.array([[target]])  # [paths, steps + 1], from the target
        edges = np.zeros((1, 0), np.int64)
        for remaining_length in reversed(range(length)):
            rows, next_edges = self._list_edges(entities[:, -1], remaining_length)
            next_entities = adjacency.targets[next_edges]
            is_simple = (entities[rows] != next_entities[:, None]).all(axis=1)
            is_valid = is_simple & ((next_entities == self._source) == (remaining_length == 0))
            rows, next_edges = rows[is_valid], next_edges[is_valid]
            entities = np.column_stack([entities[rows], next_entities[is_valid]])
            order = np.argsort(np.log(self._graph.degrees[entities]).sum(axis=1), kind="stable")[:_BEAM_WIDTH]
            entities, edges = entities[order], np.column_stack([edges[rows], next_edges])[order]
        edges = edges[:, ::-1]
        return adjacency.fact_indices[edges], adjacency.relations[adjacency.reverse_groups[edges]]

    def _compute_distances(self, depth: int) -> None:
        """Continue the breadth-first search from the source to `depth`, through allowed entities only."""
        while self._searched_depth < depth:
            self._searched_depth += 1
            targets = self._graph.relation_adjacency.targets[self._list_edges(self._frontier, _UNREACHED)[1]]
            targets = targets[self._entity_mask[targets] & (self._distances[targets] == _UNREACHED)]
            self._distances[targets] = self._searched_depth
            self._frontier = np.flatnonzero(self._distances == self._searched_depth)

    def _list_edges(self, entities: np.ndarray, max_distance: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the allowed edges that leave `entities` and end within `max_distance`: their rows and indices."""
        adjacency = self._graph.relation_adjacency
        rows, groups = _expand_spans(adjacency.group_offsets, entities)
        is_allowed = self._relation_mask[adjacency.relations[groups] // 2]
        group_rows, edges = _expand_spans(adjacency.edge_offsets, groups[is_allowed])
        is_near = self._distances[adjacency.targets[edges]] <= max_distance
        return rows[is_allowed][group_rows[is_near]], edges[is_near]


def _expand_spans(offsets: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every index from `offsets[span]` to below `offsets[span + 1]`, preceded by its row in `spans`."""
    expanded = Ragged.from_constant(0, offsets[spans + 1] - offsets[spans])
    return expanded.row_indices, offsets[spans][expanded.row_indices] + expanded.positions
