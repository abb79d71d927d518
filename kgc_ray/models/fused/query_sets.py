"""The combiner's training queries. Each set is scored with a context graph that lacks its answers.

The sets cover validation, folds of the training facts, entities with no facts, relations with no facts, and negative
facts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np

from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.inverses import find_inverse_pairs
from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.splits import find_cutoff_day, select_target_facts, split_facts
from kgc_ray.graph.summary import measure_leakage
from kgc_ray.models.fused.signal_set import SignalSet
from kgc_ray.signals.relation_text import MIN_ZERO_SHOT_RELATIONS

FOLD_FRACTION = 0.1  # of the training facts, held out in one fold

_TARGET_QUERY_COUNT = 30_000  # over all query sets, at effort 1
_MIN_QUERY_COUNT = 1_000  # lower bound of that count, whatever the effort and the entity count
_MAX_SHORTLIST_QUERY_COUNT = 3_000  # bounds the queries that fit the first-stage weights, at effort 1
_LARGE_ENTITY_COUNT = 100_000  # above this, the query count falls in inverse proportion to the entity count
_MASKED_ENTITY_FRACTION = 0.03  # bounds the entities whose facts `_mask_entities` removes
_RELATION_GROUP_COUNT = 8  # a zero-shot query set masks one of this many groups of relations
_QUERIES_PER_ZERO_SHOT_SET = 2_000
_MAX_NEGATIVE_QUERY_FRACTION = 0.25  # bounds the queries of negative facts, relative to all other queries


@dataclass(frozen=True)
class QuerySet:
    """Distinct queries, their held-out answers, and the signals and context graph with which to score them."""

    signal_set: SignalSet  # bound to `context_graph` only while the set is scored, to limit memory
    context_graph: Graph
    queries: Queries
    answers: Ragged
    fold_facts: Facts | None = None  # the facts that the set holds out, if it is a fold
    is_negative: bool = False  # `answers` are known to be false

    @classmethod
    def from_facts(
        cls,
        signal_set: SignalSet,
        context_graph: Graph,
        facts: Facts,
        max_queries: int,
        query_entities: np.ndarray | None = None,
    ) -> Self:
        """Return a sample of the queries of `facts`, restricted to `query_entities` if that is given."""
        all_queries, all_answers = facts.to_queries()
        queries, query_indices = all_queries.deduplicate()
        answers = Ragged(all_answers[np.argsort(query_indices, kind="stable")], np.bincount(query_indices))
        answer_keys, known_keys = (
            lists.row_indices * len(context_graph.entities) + lists.values
            for lists in (answers, context_graph.get_answers(queries))
        )
        answers = answers.filter_values(~np.isin(answer_keys, known_keys))  # a user's splits may overlap
        is_usable = answers.lengths > 0
        if query_entities is not None:
            is_usable &= np.isin(queries.entities, query_entities)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(is_usable))[:max_queries]
        rows = rows[queries[rows].argsort_by_relation()]
        return cls(signal_set, context_graph, queries[rows], answers.take(rows))


def get_target_query_count(graph: SplitGraph, effort: float) -> int:
    """Return the target number of queries over all sets. A query's cost grows with the entity count."""
    size_factor = min(_LARGE_ENTITY_COUNT / len(graph.entities), 1)
    return max(round(_TARGET_QUERY_COUNT * effort * size_factor), _MIN_QUERY_COUNT)


def get_shortlist_query_count(graph: SplitGraph, effort: float) -> int:
    """Return the number of queries to which the first-stage weights are fitted."""
    effort = min(effort, 1)
    return min(get_target_query_count(graph, effort) // 4, round(_MAX_SHORTLIST_QUERY_COUNT * effort))


def hold_out_negatives(graph: SplitGraph) -> SplitGraph:
    """Return `graph` with about half of its training negatives moved to validation.

    Signals learn from the training negatives and the combiner from the others, which no signal has memorized.
    """
    if (negatives := graph.negatives.get("train")) is None:
        return graph
    is_held_out = (negatives.heads + negatives.tails) % 2 == 1  # the same for a fact and its reverse
    held_out = Facts.concatenate([graph.negatives.get("valid", negatives[:0]), negatives[is_held_out]])
    return replace(graph, negatives={"train": negatives[~is_held_out], "valid": held_out})


def build_query_sets(
    graph: SplitGraph,
    signal_set: SignalSet,
    fit_fold: Callable[[int, SplitGraph], SignalSet],
    fold_count: int,
    effort: float,
    seed: int,
    targets: Sequence[int] = (),
    fold_fraction: float = FOLD_FRACTION,
) -> list[QuerySet]:
    """Return the non-empty query sets. `fit_fold(index, fold)` returns signals fitted to `fold.train`.

    With `targets`, the indices of the target relations, the sets have only their queries.
    """
    generator = np.random.default_rng(seed)
    target_count = get_target_query_count(graph, effort)
    validation_set = QuerySet.from_facts(signal_set, graph.train, graph.valid, target_count)
    query_sets = [validation_set]
    zero_shot_fraction = graph.new_relation_fraction
    fold_capacity = max(target_count - len(validation_set.queries), target_count // 4) * (1 - 0.7 * zero_shot_fraction)
    for index, fold in enumerate(_iterate_folds(graph, fold_count, fold_fraction, targets)):
        # If validation is mostly zero-shot, the folds are the only examples of known relations, and are not marked.
        fold_signals = replace(fit_fold(index, fold), is_fold=zero_shot_fraction < 0.5)
        query_set = QuerySet.from_facts(fold_signals, fold.train, fold.valid, round(fold_capacity / fold_count))
        query_sets.append(replace(query_set, fold_facts=fold.valid))
    query_sets += _mask_entities(graph, signal_set, target_count // 30, generator)
    if zero_shot_fraction or not targets:
        zero_shot_count = round(target_count * (0.02 + 0.5 * zero_shot_fraction))
        query_sets += _mask_relations(graph.train, signal_set, zero_shot_count, generator)
    if negatives := select_target_facts(graph.negatives.get("valid", graph.valid[:0]), targets):
        max_queries = ceil(_MAX_NEGATIVE_QUERY_FRACTION * sum(len(query_set.queries) for query_set in query_sets))
        negative_set = QuerySet.from_facts(signal_set, graph.train, negatives, max_queries)
        query_sets.append(replace(negative_set, is_negative=True))
    return [query_set for query_set in query_sets if len(query_set.queries)]


def _iterate_folds(graph: SplitGraph, count: int, fraction: float, targets: Sequence[int]) -> Iterator[SplitGraph]:
    """Yield up to `count` splits of the training facts, held out by the same rules as the validation facts."""
    if not count:
        return
    if graph.is_forecast:
        yield from _iterate_forecast_folds(graph, count, targets)
        return
    leakage = measure_leakage(graph, graph.valid)
    splits = split_facts(
        graph.train.facts,
        count,
        fraction,
        separate_inverses=leakage["mirrored_in_train"] > 0,
        allow_unseen_entities=leakage["with_unseen_entity"] > 0,
        relations=targets,
    )
    for index in range(1, count + 1):
        if held_out := select_target_facts(splits[index], targets):
            train_facts = Facts.concatenate(splits[:index] + splits[index + 1 :]).deduplicate()
            yield replace(graph, train=Graph(graph.entities, graph.relations, train_facts), valid=held_out)


def _iterate_forecast_folds(graph: SplitGraph, count: int, targets: Sequence[int]) -> Iterator[SplitGraph]:
    """Yield successively earlier periods of validation's size, each with only earlier facts for training."""
    train = graph.train
    for _ in range(count):
        times = select_target_facts(train.facts, targets).times
        if not times.any():
            return
        is_held_out = train.facts.times >= find_cutoff_day(times, len(graph.valid))
        if is_held_out.all() or not train.select_facts(~is_held_out).is_temporal:
            return
        held_out = select_target_facts(train.facts[is_held_out], targets)
        train = train.select_facts(~is_held_out)
        yield replace(graph, train=train, valid=held_out)


def _mask_entities(
    graph: SplitGraph, signal_set: SignalSet, max_queries: int, generator: np.random.Generator
) -> Iterator[QuerySet]:
    """Yield validation queries whose entity's facts are removed from the context, as for an entity with only text."""
    train = graph.train
    entities = np.unique(graph.valid.table[:, [0, 2]])
    low_degree_entities = entities[train.degrees[entities] <= np.median(train.degrees[entities])]
    masked = generator.permutation(low_degree_entities)[: round(_MASKED_ENTITY_FRACTION * len(graph.entities))]
    context_graph = train.select_facts(~(np.isin(train.facts.heads, masked) | np.isin(train.facts.tails, masked)))
    if len(context_graph.facts):
        yield QuerySet.from_facts(signal_set, context_graph, graph.valid, max_queries, masked)


def _mask_relations(
    train: Graph, signal_set: SignalSet, max_queries: int, generator: np.random.Generator
) -> Iterator[QuerySet]:
    """Yield zero-shot queries: training facts whose relation and its inverses are removed from the context."""
    facts = train.facts
    relations = generator.permutation(np.flatnonzero(train.relation_sizes))
    if len(relations) < MIN_ZERO_SHOT_RELATIONS:
        return
    inverse_pairs = facts.relations[np.stack(find_inverse_pairs(facts))]
    set_count = min(-(-max_queries // _QUERIES_PER_ZERO_SHOT_SET), _RELATION_GROUP_COUNT)
    for masked in np.array_split(relations, _RELATION_GROUP_COUNT)[:set_count]:
        inverses = inverse_pairs[::-1][np.isin(inverse_pairs, masked)]
        context_graph = train.select_facts(~np.isin(facts.relations, np.concatenate([masked, inverses])))
        if not len(context_graph.facts):
            continue
        query_set = QuerySet.from_facts(
            signal_set, context_graph, facts[np.isin(facts.relations, masked)], len(facts) * 2
        )
        # Weighted sampling without replacement: relations are equally likely, and queries in proportion to answers.
        query_relations = query_set.queries.relations
        answer_counts = query_set.answers.lengths
        relation_totals = np.bincount(query_relations, answer_counts)[query_relations]
        sort_keys = generator.exponential(size=len(answer_counts)) / answer_counts * relation_totals
        rows = np.sort(np.argsort(sort_keys)[: max_queries // set_count])
        yield replace(query_set, queries=query_set.queries[rows], answers=query_set.answers.take(rows))
