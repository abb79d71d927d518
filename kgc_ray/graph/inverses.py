"""Detection of inverse facts: pairs that state the same thing under a symmetric relation or two inverse relations."""

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.ragged import find_sorted

# Relation s is an inverse of r if it reverses more than this fraction of r's facts.
_MIN_INVERSE_FRACTION = 0.5


def find_reversed_pairs(facts: Facts) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows i and j of all pairs in which j has the head and tail of i swapped, at the same time."""
    candidate_rows = _find_rows_with_repeated_endpoints(facts)
    table = pa.table([*facts.table[candidate_rows].T[[0, 2, 3]], candidate_rows], ["head", "tail", "time", "row"])
    pairs = table.join(table, ["head", "tail", "time"], ["tail", "head", "time"], "inner", right_suffix="_inverse")
    rows, inverse_rows = pairs["row"].to_numpy(), pairs["row_inverse"].to_numpy()
    del table, pairs
    pa.default_memory_pool().release_unused()
    is_distinct = rows != inverse_rows
    return rows[is_distinct], inverse_rows[is_distinct]


def find_inverse_pairs(facts: Facts) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows i and j of all pairs in which j reverses i at the same time, by an inverse of its relation."""
    rows, inverse_rows = find_reversed_pairs(facts)
    relation_sizes = np.bincount(facts.relations)
    relation_pairs = facts.relations[rows].astype(np.int64) * len(relation_sizes) + facts.relations[inverse_rows]
    _, pair_indices, pair_counts = np.unique(relation_pairs, return_inverse=True, return_counts=True)
    is_inverse = pair_counts[pair_indices] > _MIN_INVERSE_FRACTION * relation_sizes[facts.relations[rows]]
    return rows[is_inverse], inverse_rows[is_inverse]


def _find_rows_with_repeated_endpoints(facts: Facts) -> np.ndarray:
    """Return the rows whose two entities share another fact. Joining only these saves most of the memory."""
    keys = np.minimum(facts.heads, facts.tails).astype(np.int64) << 32 | np.maximum(facts.heads, facts.tails)
    sorted_keys = np.sort(keys)
    repeated_keys = np.unique(sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]])
    return np.flatnonzero(find_sorted(repeated_keys, keys) >= 0)
