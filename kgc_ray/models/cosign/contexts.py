"""The paths that are collected for a batch of queries, as padded arrays."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Facts

PADDING_INDEX = -1


@dataclass(frozen=True, eq=False)
class PathBatch:
    """Each path leads from the query entity to a distinct candidate, its end. A query's paths are sorted best first.

    The field names are the columns of `to_table`.
    """

    ends: np.ndarray  # [queries, paths]: entity indices, or PADDING_INDEX where a query has fewer paths
    facts: np.ndarray  # [queries, paths, hops]: fact indices, right-padded with PADDING_INDEX
    odds: np.ndarray  # [queries, paths]: the rules' odds that the end is an answer
    margins: np.ndarray  # [queries, paths]: the collector's correction to log(odds)

    @classmethod
    def empty(cls, query_count: int, path_count: int, hops: int) -> Self:
        """Return a batch of that shape in which every path is padding."""
        shape = (query_count, path_count)
        return cls(
            ends=np.full(shape, PADDING_INDEX, np.int32),
            facts=np.full((*shape, hops), PADDING_INDEX, np.int32),
            odds=np.zeros(shape, np.float32),
            margins=np.zeros(shape, np.float32),
        )

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        """Return the batch in a `table` from `to_table`, in the order of its rows."""
        ends, facts, odds, margins = (
            np.array(table[field.name].combine_chunks().flatten()).reshape(len(table), -1) for field in fields(cls)
        )
        return cls(ends, facts.reshape(*ends.shape, -1), odds, margins)

    def to_table(self, rows: np.ndarray) -> pa.Table:
        """Return a table with one flattened row for each query, and `rows` [queries] as its column "row"."""
        columns = {
            field.name: pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size)
            for field, array in zip(fields(self), self.arrays, strict=True)
        }
        return pa.table({"row": rows} | columns)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The fields, in order."""
        return self.ends, self.facts, self.odds, self.margins

    @property
    def has_path(self) -> np.ndarray:
        """Bool [queries, paths]: false at padding."""
        return np.asarray(self.ends != PADDING_INDEX)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: np.ndarray | slice | tuple[np.ndarray | slice, ...]) -> Self:
        return type(self)(*(array[index] for array in self.arrays))

    def __setitem__(self, rows: np.ndarray, other: "PathBatch") -> None:
        for array, other_array in zip(self.arrays, other.arrays, strict=True):
            array[rows] = other_array

    def contains_answers(self, answers: np.ndarray) -> np.ndarray:
        """Return bool [queries]: whether one of a query's paths ends in its entity of `answers` [queries]."""
        return np.asarray((self.ends == answers[:, None]).any(axis=1))

    def trace_entities(self, sources: np.ndarray, facts: Facts) -> np.ndarray:
        """Return the entities [queries, paths, hops + 1] along each path from `sources` [queries].

        `facts` are those that the paths index. A path that is shorter than `hops` repeats its end.
        """
        entities = [np.broadcast_to(sources[:, None], self.ends.shape)]
        for fact_indices in np.moveaxis(self.facts, 2, 0):
            other_ends = facts.heads[fact_indices] + facts.tails[fact_indices] - entities[-1]
            entities.append(np.where(fact_indices == PADDING_INDEX, entities[-1], other_ends))
        return np.stack(entities, axis=2)
