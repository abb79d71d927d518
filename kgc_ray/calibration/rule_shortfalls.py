"""Counts of the violations of near-certain rules. Missing facts make a rule fall short by at least their fraction."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logit

from kgc_ray.graph.graph import Graph

MAX_PROBABILITY = 0.95  # upper bound of the probability that a rule's violation is a missing fact
_EPSILON = 1e-6  # keeps the log-odds of a shortfall finite
_MAX_SAMPLED_FACTS = 500_000  # a larger graph is counted on a sample of its entities and entity pairs
_MIN_SUPPORT = 30  # minimum number of cases of a rule
_MAX_CONSTANTS = 1_000  # most frequent (directed relation, answer) pairs that rules may mention
MIN_SINGLE_ANSWER_FRACTION = 0.7  # of the answered queries, for a rule that says that an answer exists


class RuleCounts(NamedTuple):
    """Rules that each conclude a fact of one relation. Each field is [rules]."""

    relations: np.ndarray
    violation_counts: np.ndarray
    case_counts: np.ndarray


def compute_wilson_bounds(violation_counts: np.ndarray, case_counts: np.ndarray, deviations: float) -> np.ndarray:
    """Return an upper confidence bound of each shortfall, or a lower one if `deviations` is negative."""
    variances = violation_counts * (case_counts - violation_counts) / case_counts + deviations**2 / 4
    bounds = violation_counts + deviations**2 / 2 + deviations * np.sqrt(variances)
    return np.asarray(bounds / (case_counts + deviations**2))


def compute_explained_fractions(missing_fraction: float | np.ndarray, shortfalls: np.ndarray) -> np.ndarray:
    """Return the expected fraction of a rule's violations that are missing facts, for each of `shortfalls`."""
    return np.asarray(np.exp(logit(missing_fraction) - logit(shortfalls.clip(_EPSILON, 1 - _EPSILON))))


def count_rule_violations(graph: Graph, inverses: np.ndarray) -> RuleCounts:
    """Return the counts of the rules of `graph` that have at least `_MIN_SUPPORT` cases.

    `inverses` is that of `Graph.logic`. No rule concludes a fact from its reverse, since the two may be missing
    together. A temporal graph has only rules between the facts of one entity pair at one time.
    """
    stride = len(graph.facts) // _MAX_SAMPLED_FACTS + 1
    parts = [_count_pair_rules(graph, stride)]
    if not graph.is_temporal:
        parts += _count_entity_rules(graph, stride)
    premises, conclusions, violation_counts, case_counts = map(np.concatenate, zip(*parts, strict=True))
    relations = conclusions // 2
    is_reverse = (inverses[relations] >= 0) & (premises == 2 * inverses[relations] + 1 - conclusions % 2)
    is_kept = (case_counts >= _MIN_SUPPORT) & ~is_reverse
    return RuleCounts(relations[is_kept], violation_counts[is_kept], case_counts[is_kept])


def _count_pair_rules(graph: Graph, stride: int) -> tuple[np.ndarray, ...]:
    """Count the rules `s(x, y) => r(x, y)` between directed relations.

    Returns the directed relations of the premises and of the conclusions, the violation counts and the case counts.
    """
    facts = graph.facts
    facts = facts[((facts.heads + facts.tails) % stride == 0) & (facts.heads != facts.tails)]
    queries, answers = facts.to_queries()
    _, pairs = np.unique(queries.entities.astype(np.int64) << 32 | answers, return_inverse=True)
    _, cases = np.unique(pairs << 32 | queries.times, return_inverse=True)
    indicators = _build_counts(cases, queries.relations, (len(cases), 2 * len(graph.relations))).sign()
    joint = (indicators.T @ indicators).tocoo()
    is_rule = (joint.row != joint.col) & (joint.row % 2 == 0)
    case_counts = indicators.sum(axis=0)[joint.col[is_rule]]
    return joint.col[is_rule], joint.row[is_rule], case_counts - joint.data[is_rule], case_counts


def _count_entity_rules(graph: Graph, stride: int) -> list[tuple[np.ndarray, ...]]:
    """Count the rules `feature(x) => r(x, constant)` and `feature(x) => r(x, some answer)`, as `_count_pair_rules`.

    A feature is a type, a directed relation, or a directed relation with a constant answer.
    """
    entity_count, directed_count = len(graph.entities), 2 * len(graph.relations)
    queries, answers = graph.facts.to_queries()
    is_sampled = (queries.entities % stride == 0) & (queries.entities != answers)
    entities, relations, answers = queries.entities[is_sampled], queries.relations[is_sampled], answers[is_sampled]
    answer_counts = _build_counts(entities, relations, (entity_count, directed_count))

    keys, key_indices, key_counts = np.unique(
        relations.astype(np.int64) * entity_count + answers, return_inverse=True, return_counts=True
    )
    frequent = np.argsort(-key_counts, kind="stable")[: min(_MAX_CONSTANTS, (key_counts >= _MIN_SUPPORT).sum())]
    constants = _build_counts(entities, key_indices, (entity_count, len(keys)))[:, frequent]
    constant_relations = keys[frequent] // entity_count

    # An entity may be listed only because it has a fact, so it is a case only if it has a fact of another relation.
    types = graph.entities.types
    has_answer = answer_counts.sign()
    type_features = _build_counts(types.row_indices, types.values, (entity_count, len(graph.entities.type_names)))
    type_features = sparse.diags_array((has_answer.sum(axis=1) > 0).astype(np.float32)) @ type_features
    features = sparse.hstack([has_answer, constants, type_features], format="csr")
    premises = np.concatenate([np.arange(directed_count), constant_relations, np.full(type_features.shape[1], -1)])
    feature_counts = features.sum(axis=0)
    is_only_relation = sparse.diags_array((has_answer.sum(axis=1) == 1).astype(np.float32))

    def count_cases(indicators: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.asarray((indicators.T @ features).tocsr()[rows, columns]) if len(rows) else np.zeros(0)

    joint = (constants.T @ features).tocoo()
    conclusions = constant_relations[joint.row]
    is_rule = (joint.col != conclusions) & (joint.col != directed_count + joint.row)
    rows, columns = joint.row[is_rule], joint.col[is_rule]
    case_counts = feature_counts[columns]
    constant_rules = (premises[columns], conclusions[is_rule], case_counts - joint.data[is_rule], case_counts)

    joint = (has_answer.T @ features).tocoo()
    is_rule = (premises[joint.col] != joint.row) & (joint.data >= _MIN_SUPPORT)
    rows, columns, answered_counts = joint.row[is_rule], joint.col[is_rule], joint.data[is_rule]
    has_one = (answer_counts == 1).astype(np.float32)
    single_counts = count_cases(has_one, rows, columns)
    is_rule = single_counts >= MIN_SINGLE_ANSWER_FRACTION * answered_counts
    # A query with several answers rarely loses all, so only those with at most one are cases.
    violation_counts = feature_counts[columns] - answered_counts
    case_counts = violation_counts + single_counts - count_cases(is_only_relation @ has_one, rows, columns)
    existence_rules = tuple(column[is_rule] for column in (premises[columns], rows, violation_counts, case_counts))
    return [constant_rules, existence_rules]


def _build_counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)
