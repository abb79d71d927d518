"""Queries with the facts that their paths must not use. A training example is one fact, queried in one direction."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.inverses import find_inverse_pairs
from kgc_ray.graph.ragged import Ragged

NO_ANSWER = -1


@dataclass(frozen=True, eq=False)
class MaskedQueries:
    """Queries and their masks, which keep a training example from seeing its own answer. Arrays are [queries]."""

    queries: Queries
    answers: np.ndarray  # the target entity of a training example, or NO_ANSWER
    facts: np.ndarray  # the index of its training fact, or NO_ANSWER
    masked_facts: Ragged  # indices of the facts that its paths must not use, in either direction
    is_zero_shot: np.ndarray  # treated as if its relation had no facts
    is_past_only: np.ndarray  # its paths use only facts from before its time

    @classmethod
    def from_queries(cls, queries: Queries) -> Self:
        """Return `queries` for inference: with no target, and nothing masked."""
        query_count = len(queries)
        return cls(
            queries,
            answers=np.full(query_count, NO_ANSWER),
            facts=np.full(query_count, NO_ANSWER),
            masked_facts=Ragged.from_constant(0, np.zeros(query_count, np.int64)),
            is_zero_shot=np.zeros(query_count, bool),
            is_past_only=np.zeros(query_count, bool),
        )

    @classmethod
    def from_training_facts(cls, graph: SplitGraph, seed: int, *, allow_zero_shot: bool = True) -> Self:
        """Return every training fact in both directions, shuffled, and masked to resemble the validation facts.

        With `allow_zero_shot`, the fraction of zero-shot examples is that of validation facts with an unseen relation.
        """
        facts = graph.train.facts
        random = np.random.default_rng(seed)
        queries, answers = facts.to_queries()
        fact_indices = np.tile(np.arange(len(facts)), 2)
        zero_shot_fraction = graph.new_relation_fraction if allow_zero_shot else 0.0
        is_zero_shot = random.random(len(queries)) < zero_shot_fraction
        # A weighted shuffle. The more zero-shot examples, the more evenly its first rows cover the relations.
        relation_sizes = graph.train.relation_sizes[queries.relations // 2]
        sort_keys = random.exponential(size=len(queries)) * relation_sizes**zero_shot_fraction
        is_past_only = np.full(len(queries), graph.is_forecast)
        masked_facts = _find_masked_facts(graph).take(fact_indices)
        return cls(queries, answers, fact_indices, masked_facts, is_zero_shot, is_past_only)[np.argsort(sort_keys)]

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return type(self)(
            self.queries[rows],
            self.answers[rows],
            self.facts[rows],
            self.masked_facts.take(rows),
            self.is_zero_shot[rows],
            self.is_past_only[rows],
        )

    def concatenate(self, other: "MaskedQueries") -> Self:
        """Return these rows followed by those of `other`."""
        return type(self)(
            Queries.concatenate([self.queries, other.queries]),
            np.concatenate([self.answers, other.answers]),
            np.concatenate([self.facts, other.facts]),
            Ragged.stack([self.masked_facts, other.masked_facts]),
            np.concatenate([self.is_zero_shot, other.is_zero_shot]),
            np.concatenate([self.is_past_only, other.is_past_only]),
        )

    def find_disjoint_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows that have neither their query nor their fact in common with any of `rows`."""
        _, query_indices = self.queries.deduplicate()
        return np.flatnonzero(~np.isin(query_indices, query_indices[rows]) & ~np.isin(self.facts, self.facts[rows]))

    def get_known_answers(self, graph: Graph) -> Ragged:
        """Return each query's answers in `graph`, as filtered by `filter_known_answers`."""
        return self.filter_known_answers(graph.get_answers(self.queries))

    def filter_known_answers(self, known_answers: Ragged) -> Ragged:
        """Return `known_answers` without each query's target. A zero-shot or past-only query keeps none."""
        rows = known_answers.row_indices
        keeps_answers = ~(self.is_zero_shot | self.is_past_only)
        return known_answers.filter_values((known_answers.values != self.answers[rows]) & keeps_answers[rows])


def _find_masked_facts(graph: SplitGraph) -> Ragged:
    """Return, for each training fact, the indices of the training facts to mask when it is the target.

    These are itself, and what validation facts never have in train: all facts between the same two entities at the
    same time, or failing that, its inverse facts.
    """
    train_count = len(graph.train.facts)
    facts = Facts.concatenate([graph.train.facts, graph.valid])
    entity_pairs = np.sort(facts.table[:, [0, 2]]).astype(np.int64)
    _, pair_indices = np.unique(entity_pairs[:, 0] << 32 | entity_pairs[:, 1], return_inverse=True)
    _, pair_indices = np.unique(pair_indices << 32 | facts.times, return_inverse=True)
    train_pairs = pair_indices[:train_count]
    if not np.isin(pair_indices[train_count:], train_pairs).any():
        return Ragged(np.argsort(train_pairs, kind="stable"), np.bincount(train_pairs)).take(train_pairs)
    fact_indices, inverse_indices = find_inverse_pairs(facts)
    has_inverse_across_splits = ((fact_indices < train_count) != (inverse_indices < train_count)).any()
    is_masked = (fact_indices < train_count) & (inverse_indices < train_count) & ~has_inverse_across_splits
    rows = np.concatenate([np.arange(train_count), fact_indices[is_masked]])
    masked_indices = np.concatenate([np.arange(train_count), inverse_indices[is_masked]])
    return Ragged(masked_indices[np.argsort(rows, kind="stable")], np.bincount(rows))
