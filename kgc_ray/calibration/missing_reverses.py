"""The reverses that known facts of symmetric and inverse relations lack, and the probability that each is true.

A scorer cannot learn this from a split that keeps each fact with its reverse: there, a missing reverse is never true.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from kgc_ray.calibration.rule_shortfalls import (
    MAX_PROBABILITY,
    RuleCounts,
    compute_explained_fractions,
    compute_wilson_bounds,
)
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import find_sorted
from kgc_ray.io.property_columns import PropertyColumns, convert_to_kilometres

_TOLERANCE = 1.5  # factor by which reverses may be missing less often than facts, through sampling error
_DEVIATIONS = 2.0  # standard deviations by which an entity's shortfall is lowered, so that chance is no exception


@dataclass(frozen=True, eq=False)
class MissingReverses:
    """The missing reverses of one graph."""

    graph: Graph  # its facts are the missing reverses, sorted
    logits: np.ndarray  # [facts of `graph`]

    def find_logits(self, facts: Facts) -> np.ndarray:
        """Return the log-odds [facts] of each of `facts` that is a missing reverse, and NaN for the others."""
        return np.asarray(np.append(self.logits, np.nan)[find_sorted(_encode(self.graph.facts), _encode(facts))])


def count_missing_reverses(graph: Graph) -> RuleCounts:
    """Return the counts of the rule that a fact has its reverse, for each relation with an inverse."""
    reverses, is_missing = _list_reverses(graph)
    relations, indices, case_counts = np.unique(reverses.relations, return_inverse=True, return_counts=True)
    return RuleCounts(relations, np.bincount(indices, is_missing, len(relations)), case_counts)


def estimate_missing_reverses(graph: Graph, missing_fraction: float) -> MissingReverses:
    """Return the missing reverses of `graph`, of whose true facts `missing_fraction` are missing.

    That fraction determines how many of a relation's missing reverses are true. The others are real exceptions, which
    concentrate on some entities and distances, so a reverse is less probable the more are missing at either.
    """
    reverses, is_missing = _list_reverses(graph)
    facts = reverses[is_missing]
    _, groups = np.unique(reverses.relations, return_inverse=True)
    shortfalls = np.bincount(groups, is_missing) / np.maximum(np.bincount(groups), 1)
    explained = compute_explained_fractions(missing_fraction, shortfalls)
    # If reverses are missing far less often than facts, pairs go missing together and a lone fact is an exception.
    true_counts = np.minimum(explained, _TOLERANCE / explained) * np.bincount(groups, is_missing)

    entity_shortfalls = np.full(len(facts), missing_fraction)
    for strata in (reverses.heads, reverses.tails, *_bin_distances(graph, reverses)):
        _, queries = np.unique(groups << 32 | strata, return_inverse=True)
        other_violations = np.bincount(queries, is_missing)[queries[is_missing]] - 1
        bounds = compute_wilson_bounds(other_violations, np.bincount(queries)[queries[is_missing]], -_DEVIATIONS)
        entity_shortfalls = np.maximum(entity_shortfalls, bounds)
    weights, groups = compute_explained_fractions(missing_fraction, entity_shortfalls), groups[is_missing]
    scales = true_counts[groups] / np.bincount(groups, weights)[groups]
    logits = logit(weights * scales.clip(max=MAX_PROBABILITY))
    return MissingReverses(Graph(graph.entities, graph.relations, facts), logits)


def _list_reverses(graph: Graph) -> tuple[Facts, np.ndarray]:
    """Return the sorted reverses of the facts whose relation has an inverse, and whether `graph` lacks each."""
    facts = graph.facts[graph.logic.inverses[graph.facts.relations] >= 0]
    reverses = graph.logic.reverse(facts).deduplicate()
    return reverses, ~reverses.is_in(facts)


def _bin_distances(graph: Graph, facts: Facts) -> Iterator[np.ndarray]:
    """Yield bins [facts] for each location property: by doublings of the distance, then also of the lesser degree."""
    columns = PropertyColumns(graph.entities)
    for points in map(columns.get_points, columns.locations):
        distances = convert_to_kilometres((points[facts.heads] * points[facts.tails]).sum(axis=1))
        bins = np.nan_to_num(np.log2(2 + distances)).astype(np.int64)  # 0 if a location is missing
        yield bins
        degrees = np.minimum(graph.degrees[facts.heads], graph.degrees[facts.tails])
        yield bins << 8 | np.log2(degrees).astype(np.int64) * (bins > 0)


def _encode(facts: Facts) -> np.ndarray:
    """Return a key [facts] for each fact, in the order of `Facts.deduplicate`."""
    return np.ascontiguousarray(facts.table, ">u4").view("V16").ravel()
