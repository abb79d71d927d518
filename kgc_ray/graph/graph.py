"""`Graph`, which a method may read, and `SplitGraph`, which adds the held-out facts."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from kgc_ray.graph.adjacency import QueryAdjacency, RelationAdjacency, TemporalAdjacency
from kgc_ray.graph.facts import FIRST_STEP_TIME, NO_TIME, Facts, Queries
from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.vocabulary import Vocabulary

# SciPy and numba are slow to import, so the properties that need them import them.
if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from kgc_ray.graph.cooccurrence import RelationCooccurrence
    from kgc_ray.graph.logic.graph_logic import GraphLogic

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, eq=False)
class Graph:
    """Vocabularies and facts. Indexes and statistics are built on first use and then cached."""

    entities: Vocabulary
    relations: Vocabulary
    facts: Facts

    @cached_property
    def is_temporal(self) -> bool:
        """Whether any fact has a time."""
        return bool((self.facts.times != NO_TIME).any())

    @cached_property
    def has_time_steps(self) -> bool:
        """Whether the times are integer steps, not dates."""
        return bool(self.facts.times.max(initial=NO_TIME) >= FIRST_STEP_TIME)

    @cached_property
    def adjacency(self) -> QueryAdjacency:
        """The directed edges by entity, relation and time."""
        return QueryAdjacency.from_facts(self.facts, len(self.entities), len(self.relations))

    @cached_property
    def relation_adjacency(self) -> RelationAdjacency:
        """The distinct directed edges by entity, relation and target."""
        return RelationAdjacency.from_facts(self.facts, len(self.entities), len(self.relations))

    @cached_property
    def temporal_adjacency(self) -> TemporalAdjacency:
        """The directed edges by entity and time."""
        return TemporalAdjacency.from_facts(self.facts, len(self.entities))

    @property
    def degrees(self) -> np.ndarray:
        """[entities]: the number of directed edges that leave each entity."""
        return self.adjacency.targets.lengths

    @cached_property
    def relation_sizes(self) -> np.ndarray:
        """[relations]: the number of facts of each relation."""
        return np.bincount(self.facts.relations, minlength=len(self.relations))

    @cached_property
    def relation_statistics(self) -> np.ndarray:
        """[directed relations, 3]: log edge count, log answers per query, and the fraction of one-answer queries."""
        adjacency = self.relation_adjacency
        edge_counts, query_counts, single_answer_counts = (
            np.bincount(adjacency.relations, weights, 2 * len(self.relations))
            for weights in (adjacency.group_sizes, None, adjacency.group_sizes == 1)
        )
        statistics = [
            np.log1p(edge_counts),
            np.log((edge_counts + 1) / (query_counts + 1)),
            single_answer_counts / (query_counts + 1),
        ]
        return np.stack(statistics, axis=1, dtype=np.float32)

    @cached_property
    def self_loop_fractions(self) -> np.ndarray:
        """[relations]: the fraction of each relation's facts whose head is their tail."""
        self_loop_counts = np.bincount(self.facts.relations, self.facts.heads == self.facts.tails, len(self.relations))
        return (self_loop_counts / np.maximum(self.relation_sizes, 1)).astype(np.float32)

    @cached_property
    def answer_counts(self) -> "csr_array":
        """[directed relations, entities]: the number of facts in which each entity is the answer."""
        from scipy.sparse import csr_array

        queries, answers = self.facts.to_queries()
        shape = (2 * len(self.relations), len(self.entities))
        return csr_array((np.ones(len(answers), np.float32), (queries.relations, answers)), shape)

    @cached_property
    def neighbours(self) -> Ragged:
        """A row for each entity, of its distinct neighbours other than itself."""
        targets = self.adjacency.targets
        entity_count = len(self.entities)
        # np.unique hashes, which is many times slower than sorting.
        pairs = np.sort(targets.row_indices * entity_count + targets.values)
        sources, neighbours = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], entity_count)
        is_other = sources != neighbours
        return Ragged(neighbours[is_other].astype(np.int32), np.bincount(sources[is_other], minlength=entity_count))

    @cached_property
    def entity_cooccurrence(self) -> "RelationCooccurrence":
        """The co-occurrence of relations with the other relations and the types of an entity."""
        from kgc_ray.graph.cooccurrence import count_entity_cooccurrence

        return count_entity_cooccurrence(self.relation_adjacency, self.entities, len(self.relations))

    @cached_property
    def temporal_cooccurrence(self) -> "tuple[np.ndarray, RelationCooccurrence]":
        """The sorted keys of the (entity, time) nodes, and the co-occurrence of relations at those nodes."""
        from kgc_ray.graph.cooccurrence import count_temporal_cooccurrence

        return count_temporal_cooccurrence(self.facts, len(self.relations))

    @cached_property
    def logic(self) -> "GraphLogic":
        """The symmetric, inverse, acyclic and transitive relations, and the types that each relation links."""
        from kgc_ray.graph.logic.graph_logic import GraphLogic

        return GraphLogic(self.entities, self.relations, self.facts)

    def select_facts(self, rows: np.ndarray) -> "Graph":
        """Return the graph with the same vocabularies and only the facts at `rows`, which are indices or a mask."""
        return Graph(self.entities, self.relations, self.facts[rows])

    def get_answers(self, queries: Queries) -> Ragged:
        """Return a row for each query, of its answers in this graph at exactly the query's time."""
        return Ragged.from_spans(self.adjacency.targets.values, *self.get_answer_spans(queries))

    def get_answer_spans(self, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the length, each [queries], of the answers in `adjacency.targets.values`."""
        query_keys = queries.encode_keys(len(self.relations))
        starts = np.searchsorted(self.adjacency.keys, query_keys)
        return starts, np.searchsorted(self.adjacency.keys, query_keys, side="right") - starts


@dataclass(frozen=True)
class ReadReport:
    """How the input of a graph was read. A model does not store it."""

    columns: dict[str, dict[str, str]] = field(default_factory=dict)  # file: role: column
    ignored_columns: dict[str, list[str]] = field(default_factory=dict)  # file: columns
    unused_negatives: dict[str, int] = field(default_factory=dict)  # the number of skipped negative facts, by reason


@dataclass(frozen=True, eq=False)
class SplitGraph:
    """The training graph and the validation and test facts.

    Each vocabulary lists the ids of the training facts, then those that validation adds, then the rest. Entities from
    an entity table precede those that occur only in test facts. Test facts therefore change no index that training or
    validation uses.
    """

    train: Graph
    valid: Facts
    test: Facts
    unused_rows: dict[str, int] = field(default_factory=dict)  # the number of skipped input rows, by reason
    listed_entity_count: int = 0  # the number of leading entities that are known without the test facts
    negatives: dict[str, Facts] = field(default_factory=dict)  # facts known to be false, for each split that has any
    read_report: ReadReport = field(default_factory=ReadReport)

    @property
    def entities(self) -> Vocabulary:
        return self.train.entities

    @property
    def relations(self) -> Vocabulary:
        return self.train.relations

    @property
    def splits(self) -> dict[str, Facts]:
        """The facts of each of `SPLITS`."""
        return dict(zip(SPLITS, (self.train.facts, self.valid, self.test), strict=True))

    @cached_property
    def full_graph(self) -> Graph:
        """The graph of the distinct facts of all splits."""
        return Graph(self.entities, self.relations, Facts.concatenate(list(self.splits.values())).deduplicate())

    @property
    def negative_facts(self) -> Facts:
        """The negative facts of all splits."""
        return Facts.concatenate([self.test[:0], *self.negatives.values()])

    @property
    def is_forecast(self) -> bool:
        """Whether every validation fact is later than every training fact."""
        return bool(
            self.train.is_temporal and len(self.valid) and self.valid.times.min() > self.train.facts.times.max()
        )

    @property
    def new_relation_fraction(self) -> float:
        """The fraction of validation facts whose relation has no training fact."""
        return float((self.train.relation_sizes[self.valid.relations] == 0).mean())

    def drop_test_split(self) -> "SplitGraph":
        """Return the graph without the test split's facts and negatives, or the ids that only those facts add."""
        facts = Facts.concatenate([self.train.facts, self.valid])
        entity_count = max(int(max(facts.heads.max(), facts.tails.max())) + 1, self.listed_entity_count)
        entities = self.entities.take_first(entity_count)
        relations = self.relations.take_first(int(facts.relations.max()) + 1)
        index_limits = [len(entities), len(relations), len(entities)]
        negatives = {
            split: kept
            for split, negative in self.negatives.items()
            if split != "test" and (kept := negative[(negative.table[:, :3] < index_limits).all(axis=1)])
        }
        train = Graph(entities, relations, self.train.facts)
        return SplitGraph(train, self.valid, self.test[:0], {}, len(entities), negatives)

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 hex digest of the vocabularies, the entity types and the facts of each split."""
        digest = hashlib.sha256()
        for vocabulary in (self.entities, self.relations):
            for texts in (vocabulary.ids, vocabulary.names, vocabulary.descriptions):
                digest.update("\0".join(texts).encode() + b"\1")
        if self.entities.type_names:
            digest.update(repr(self.entities.table["types"].to_pylist()).encode())
        for facts in self.splits.values():
            digest.update(len(facts).to_bytes(8) + facts.table.tobytes())
        return digest.hexdigest()
