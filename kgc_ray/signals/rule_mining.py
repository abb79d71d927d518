"""Mining of path rules, as a batch stage from directed relations to their rules."""

import numpy as np
import pyarrow as pa

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.lookups import get_answer_span
from kgc_ray.signals.path_enumeration import (
    allocate_prefixes,
    enumerate_prefixes,
    extend_prefix,
    get_next_groups,
    is_visited,
)
from kgc_ray.stages import BatchStage
from kgc_ray.threads import map_on_threads

# Pseudo-count in the denominator of a confidence.
SMOOTHING = 5
# Minimum number of a rule's paths that end in an answer.
_MIN_HITS = 2
# Minimum confidence of a rule.
_MIN_CONFIDENCE = 2e-4
# Maximum number of rules of one directed relation.
_MAX_RULES_PER_RELATION = 20_000

# Columns of the open-addressing hash table of rule bodies. Body 0 marks an empty slot.
_BODY, _HITS, _PATHS = range(3)
# Initial number of slots of that table; a power of two.
_INITIAL_CAPACITY = 1_024


class RuleMiningStage(BatchStage):
    """Maps a table with a `relation` column to a table of rules with `relation`, `body` and `confidence`.

    A rule's confidence is `hits / (paths + SMOOTHING)`, where `paths` counts the paths with its body from up to
    `query_count` sampled entities, and `hits` those that end in an answer. `limits` and `base` are those of
    `enumerate_prefixes`.
    """

    def __init__(
        self, adjacency: RelationAdjacency, limits: np.ndarray, base: int, query_count: int, seed: int
    ) -> None:
        self._adjacency = adjacency
        self._group_entities = adjacency.group_entities
        self._limits = limits
        self._base = base
        self._query_count = query_count
        self._seed = seed

    def __call__(self, batch: pa.Table) -> pa.Table:
        return pa.concat_tables(map_on_threads(self._mine_relation, batch["relation"].to_pylist()))

    def _mine_relation(self, relation: int) -> pa.Table:
        query_entities = self._group_entities[self._adjacency.relations == relation]
        sources = np.random.default_rng([self._seed, relation]).permutation(query_entities)[: self._query_count]
        bodies, hit_counts, path_counts = count_paths(self._adjacency, sources, relation, self._limits, self._base)
        confidences = (hit_counts / (path_counts + SMOOTHING)).astype(np.float32)
        is_tautology = bodies == relation + 1
        rows = np.flatnonzero((hit_counts >= _MIN_HITS) & (confidences >= _MIN_CONFIDENCE) & ~is_tautology)
        rows = rows[np.lexsort((bodies[rows], -hit_counts[rows] * confidences[rows]))[:_MAX_RULES_PER_RELATION]]
        return pa.table(
            {"relation": np.full(len(rows), relation), "body": bodies[rows], "confidence": confidences[rows]}
        )


@kernel
def count_paths(
    adjacency: RelationAdjacency, sources: np.ndarray, relation: int, limits: np.ndarray, base: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the paths from `sources` by rule body.

    Returns three parallel arrays, padded with zeros: the body, the number of its paths that end in an answer for
    `relation`, and the number of all its paths.
    """
    prefixes = allocate_prefixes()
    is_answer = np.zeros(len(adjacency.group_offsets), np.bool_)
    table = np.zeros((_INITIAL_CAPACITY, 3), np.int64)
    body_count = 0
    for source in sources:
        answer_start, answer_end = get_answer_span(adjacency, source, relation)
        for edge in range(answer_start, answer_end):
            is_answer[adjacency.targets[edge]] = True
        for prefix in range(enumerate_prefixes(adjacency, source, limits, base, prefixes)):
            groups = get_next_groups(adjacency, prefixes, prefix)
            while 2 * (body_count + len(groups)) > len(table):
                table = _double_capacity(table)
            for group in groups:
                body, start, end = extend_prefix(adjacency, prefixes, prefix, group, base)
                if start == end:
                    continue
                hit_count = path_count = 0
                for edge in range(start, end):
                    if not is_visited(prefixes, prefix, adjacency.targets[edge]):
                        hit_count += is_answer[adjacency.targets[edge]]
                        path_count += 1
                slot = _find_slot(table, body)
                body_count += table[slot, _BODY] == 0
                table[slot, _BODY] = body
                table[slot, _HITS] += hit_count
                table[slot, _PATHS] += path_count
        for edge in range(answer_start, answer_end):
            is_answer[adjacency.targets[edge]] = False
    return table[:, _BODY], table[:, _HITS], table[:, _PATHS]


@kernel
def _find_slot(table: np.ndarray, body: int) -> int:
    """Return the row that holds `body`, or else the empty row for it, by multiplicative hashing and linear probing."""
    slot = (body * 0x2545F4914F6CDD1D >> 32) & (len(table) - 1)
    while table[slot, _BODY] != 0 and table[slot, _BODY] != body:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@kernel
def _double_capacity(table: np.ndarray) -> np.ndarray:
    resized = np.zeros((2 * len(table), 3), np.int64)
    for row in range(len(table)):
        if table[row, _BODY]:
            slot = _find_slot(resized, table[row, _BODY])
            for column in range(3):
                resized[slot, column] = table[row, column]
    return resized
