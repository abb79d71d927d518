"""A sparse table of statistics for the (query, entity) pairs that a kernel reaches. Other pairs cost four bytes."""

from typing import NamedTuple

import numpy as np

from kgc_ray.graph.jit import inlined, kernel
from kgc_ray.signals.base import gather_candidates


class SparseAccumulator(NamedTuple):
    """Maps each (query, entity) pair to a slot, which is a row of statistics."""

    slots: np.ndarray  # [queries, entities]: a row index of `values`, or 0 if the pair was not reached
    values: np.ndarray  # [slots, statistics]; row 0 is all zeros

    def gather_candidates(self, candidates: np.ndarray) -> np.ndarray:
        """Return the statistics of `candidates` [queries, k] as [statistics, queries, k]."""
        return np.moveaxis(self.values[gather_candidates(self.slots, candidates)], 2, 0)

    def to_dense(self, slot_values: np.ndarray) -> np.ndarray:
        """Expand `slot_values` [slots] to [queries, entities]."""
        return np.asarray(_expand_slots(self.slots, slot_values))


@inlined
def allocate_accumulator(query_count: int, entity_count: int, statistic_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `slots` and `values` of an empty accumulator, in which slot 0 is already in use.

    `values` has capacity for every pair, but only the pages that are written take physical memory.
    """
    values = np.empty((query_count * entity_count + 1, statistic_count), np.float32)
    values[0] = 0
    return np.zeros((query_count, entity_count), np.int32), values


@inlined
def get_or_create_slot(
    slots: np.ndarray, values: np.ndarray, row: int, entity: int, slot_count: int
) -> tuple[int, int]:
    """Return the slot of (`row`, `entity`), zeroed if it is new, and the updated number of slots in use."""
    if slots[row, entity]:
        return slots[row, entity], slot_count
    slots[row, entity] = slot_count
    for statistic in range(values.shape[1]):
        values[slot_count, statistic] = 0
    return slot_count, slot_count + 1


@kernel
def _expand_slots(slots: np.ndarray, slot_values: np.ndarray) -> np.ndarray:
    dense = np.empty(slots.shape, np.float32)
    for row in range(len(slots)):
        for entity in range(slots.shape[1]):
            # An unsigned index skips numba's check for negative indices.
            dense[row, entity] = slot_values[np.uint32(slots[row, entity])]
    return dense
