"""The adjacency indexes of a graph. Each fact gives two directed edges, which the indexes sort in different orders.

| Index | Order within an entity | Lookup |
|---|---|---|
| `QueryAdjacency` | relation, time | a query's answers at its time |
| `RelationAdjacency` | relation, target; one edge for all times | an entity's targets by relation, in kernels |
| `TemporalAdjacency` | time | an entity's edges in a time window, in kernels |

A lookup is a contiguous slice only in its own order, so each index is separate, and `Graph` builds it on first use.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kgc_ray.graph.facts import Facts, encode_node_keys
from kgc_ray.graph.ragged import Ragged


@dataclass(frozen=True)
class QueryAdjacency:
    """Directed edges, sorted by entity, directed relation and time."""

    keys: np.ndarray  # [edges], of `Queries.encode_keys`
    targets: Ragged  # a row for each entity
    fact_indices: np.ndarray  # [edges]

    @classmethod
    def from_facts(cls, facts: Facts, entity_count: int, relation_count: int) -> "QueryAdjacency":
        """Index `facts`, whose entities and relations are below the given counts."""
        queries, targets = facts.to_queries()
        keys = queries.encode_keys(relation_count)
        order, fact_indices = _sort_edges(keys)
        degrees = np.bincount(queries.entities, minlength=entity_count)
        return cls(keys[order], Ragged(targets[order], degrees), fact_indices)


class RelationAdjacency(NamedTuple):
    """Directed edges without times, sorted by entity, directed relation and target.

    A group is the edges of one entity with one directed relation.
    """

    group_offsets: np.ndarray  # [entities + 1]: each entity's first group
    edge_offsets: np.ndarray  # [groups + 1]: each group's first edge
    relations: np.ndarray  # [groups], directed
    targets: np.ndarray  # [edges]
    reverse_groups: np.ndarray  # [edges]: the target's group that contains the reverse edge
    fact_indices: np.ndarray  # [edges]: the first fact that gives the edge

    @classmethod
    def from_facts(cls, facts: Facts, entity_count: int, relation_count: int) -> "RelationAdjacency":
        """Index `facts`, whose entities and relations are below the given counts."""
        queries, targets = facts.to_queries()
        directed_relation_count = 2 * relation_count
        group_keys, groups = np.unique(
            queries.entities.astype(np.int64) * directed_relation_count + queries.relations, return_inverse=True
        )
        order, fact_indices = _sort_edges(groups * entity_count + targets, deduplicate=True)
        return cls(
            np.searchsorted(group_keys, np.arange(entity_count + 1) * directed_relation_count),
            np.searchsorted(groups[order], np.arange(len(group_keys) + 1)),
            (group_keys % directed_relation_count).astype(np.int32),
            targets[order].astype(np.int32),
            np.roll(groups, len(facts))[order].astype(np.int32),
            fact_indices.astype(np.int32),
        )

    @property
    def group_entities(self) -> np.ndarray:
        """[groups]: the entity of each group."""
        return np.repeat(np.arange(len(self.group_offsets) - 1), np.diff(self.group_offsets))

    @property
    def group_sizes(self) -> np.ndarray:
        """[groups]: the number of edges in each group."""
        return np.diff(self.edge_offsets)


class TemporalAdjacency(NamedTuple):
    """Directed edges, sorted by entity and time."""

    edge_offsets: np.ndarray  # [entities + 1]: each entity's first edge
    times: np.ndarray  # [edges]
    relations: np.ndarray  # [edges], directed
    targets: np.ndarray  # [edges]
    fact_indices: np.ndarray  # [edges]
    time_unit: int  # the median number of days between consecutive times of the graph

    @classmethod
    def from_facts(cls, facts: Facts, entity_count: int) -> "TemporalAdjacency":
        """Index `facts`, whose entities are below `entity_count`."""
        queries, targets = facts.to_queries()
        order, fact_indices = _sort_edges(encode_node_keys(queries.entities, queries.times))
        gaps = np.diff(np.unique(facts.times))
        return cls(
            np.searchsorted(queries.entities[order], np.arange(entity_count + 1)),
            queries.times[order],
            queries.relations[order],
            targets[order],
            fact_indices.astype(np.int32),
            int(np.median(gaps)) if len(gaps) else 1,
        )


def _sort_edges(keys: np.ndarray, *, deduplicate: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Sort the directed edges of `Facts.to_queries` stably by their non-negative `keys` [2 × facts].

    Returns the order, and the fact index of each sorted edge. `deduplicate` keeps only the first edge with each key.
    """
    order = np.argsort(keys, kind="stable")
    if deduplicate:
        order = order[np.diff(keys[order], prepend=-1) > 0]
    return order, order % max(len(keys) // 2, 1)
