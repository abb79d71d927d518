"""Facts and queries as integer arrays.

Relation r has two directed relations: 2r predicts tails and 2r + 1 predicts heads. `directed ^ 1` is therefore the
inverse, and adding a relation changes no existing index.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

# The time of an undated fact. Any other time is a day's ordinal, as in `date.toordinal`, or a time step.
NO_TIME = 0
# The time of step 0, in a graph with integer time steps. It is above every day's ordinal.
FIRST_STEP_TIME = date.max.toordinal() + 1
# Maximum number of bits of a time.
TIME_BITS = 22
# The index of a query entity that is not in the graph.
NEW_ENTITY = -1

Rows = np.ndarray | slice


def format_time(time: int) -> str:
    """Return `time` as an ISO date or a step number, or "" for `NO_TIME`."""
    if time >= FIRST_STEP_TIME:
        return str(time - FIRST_STEP_TIME)
    return "" if time == NO_TIME else date.fromordinal(time).isoformat()


def encode_node_keys(entities: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return one int64 for each (entity, time) node, ordered by entity and then by time."""
    return entities.astype(np.int64) << TIME_BITS | times


@dataclass(frozen=True, eq=False)
class Queries:
    """A batch of (entity, directed relation, ?, time) queries."""

    entities: np.ndarray  # [queries], `NEW_ENTITY` for an entity that is not in the graph
    relations: np.ndarray  # [queries], directed
    times: np.ndarray  # [queries]
    new_entity_texts: np.ndarray | None = None  # [queries, 2]: the name and description of each `NEW_ENTITY`

    @classmethod
    def concatenate(cls, batches: Sequence["Queries"]) -> "Queries":
        """Concatenate batches of queries about entities of the graph. `new_entity_texts` is dropped."""
        return cls(
            np.concatenate([batch.entities for batch in batches]),
            np.concatenate([batch.relations for batch in batches]),
            np.concatenate([batch.times for batch in batches]),
        )

    def __len__(self) -> int:
        return len(self.entities)

    def __getitem__(self, rows: Rows) -> "Queries":
        texts = None if self.new_entity_texts is None else self.new_entity_texts[rows]
        return Queries(self.entities[rows], self.relations[rows], self.times[rows], texts)

    def encode_keys(self, relation_count: int) -> np.ndarray:
        """Return one int64 for each query, ordered by entity, directed relation and time."""
        return (self.entities.astype(np.int64) * 2 * relation_count + self.relations) << TIME_BITS | self.times

    def deduplicate(self) -> tuple["Queries", np.ndarray]:
        """Return the distinct queries, sorted, and each original query's index among them. Texts are not compared."""
        keys = self.encode_keys(int(self.relations.max(initial=0)) // 2 + 1)
        _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return self[first_rows], inverse

    def argsort_by_relation(self) -> np.ndarray:
        """Return the stable order by directed relation, in which consecutive queries can share per-relation work."""
        return np.argsort(self.relations, kind="stable")

    def drop_times(self) -> "Queries":
        """Return the same queries at `NO_TIME`."""
        return Queries(self.entities, self.relations, np.full_like(self.times, NO_TIME), self.new_entity_texts)


@dataclass(frozen=True, eq=False)
class Facts:
    """A table of facts. The properties are views of its columns, each [facts]."""

    table: np.ndarray  # int32 [facts, 4]: head, relation, tail, time

    @classmethod
    def from_columns(cls, heads: np.ndarray, relations: np.ndarray, tails: np.ndarray, times: np.ndarray) -> "Facts":
        """Build facts from their columns, each [facts]."""
        return cls(np.stack([heads, relations, tails, times], axis=1, dtype=np.int32))

    @classmethod
    def concatenate(cls, batches: Sequence["Facts"]) -> "Facts":
        """Concatenate `batches` in order, keeping duplicates."""
        return cls(np.concatenate([batch.table for batch in batches]))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Rows) -> "Facts":
        return Facts(self.table[rows])

    @property
    def heads(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def relations(self) -> np.ndarray:
        return self.table[:, 1]

    @property
    def tails(self) -> np.ndarray:
        return self.table[:, 2]

    @property
    def times(self) -> np.ndarray:
        return self.table[:, 3]

    def deduplicate(self) -> "Facts":
        """Return the distinct facts, sorted, so that the result does not depend on the row order of the input."""
        sizes = [int(column.max(initial=0)) + 1 for column in self.table.T]
        if len(self) and self.table.min() >= 0 and math.prod(sizes) < 2**63:  # one key sorts much faster than two
            keys = np.sort(np.ravel_multi_index(tuple(self.table.T), sizes))
            return Facts.from_columns(*np.unravel_index(keys[np.diff(keys, prepend=-1) > 0], sizes))
        values = self.table.astype(np.int64)
        table = self.table[np.lexsort((values[:, 2] << 32 | values[:, 3], values[:, 0] << 32 | values[:, 1]))]
        is_first = np.ones(len(table), bool)
        is_first[1:] = (table[1:] != table[:-1]).any(axis=1)
        return Facts(table[is_first])

    def is_in(self, others: "Facts") -> np.ndarray:
        """Return a boolean [facts]: whether each fact occurs in `others`."""
        keys, other_keys = (np.ascontiguousarray(facts.table, np.int32).view("V16").ravel() for facts in (self, others))
        return np.isin(keys, other_keys)

    def drop_times(self) -> "Facts":
        """Return the distinct (head, relation, tail) triples, at `NO_TIME`."""
        return Facts(self.table * np.array([1, 1, 1, NO_TIME], np.int32)).deduplicate()

    def sample(self, limit: int) -> "Facts":
        """Return a deterministic random subset of at most `limit` facts, in their original order."""
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:limit])]

    def to_queries(self) -> tuple[Queries, np.ndarray]:
        """Return [2 × facts] queries and their answers: first every fact's tail query, then every head query."""
        queries = Queries(
            np.concatenate([self.heads, self.tails]),
            np.concatenate([2 * self.relations, 2 * self.relations + 1]),
            np.concatenate([self.times, self.times]),
        )
        return queries, np.concatenate([self.tails, self.heads])
