"""Kernels that score the entities in one query's neighbourhood by path rules and time rules, for pruning."""

from typing import NamedTuple

import numpy as np

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.jit import inlined, kernel
from kgc_ray.graph.lookups import get_edge_span
from kgc_ray.graph.time_expanded import TimeExpandedGraph
from kgc_ray.signals.path_enumeration import (
    BODY,
    EDGE,
    ENTITY,
    PARENT,
    enumerate_prefixes,
    extend_prefix,
    get_next_groups,
    is_visited,
)
from kgc_ray.signals.path_rules import PathRuleTable
from kgc_ray.signals.time_lags import LAG_BUCKET_COUNT, get_lag_bucket, get_nearest_edge_span

# Stored instead of a prefix if a candidate's best edge is a temporal edge of the query's entity.
NO_PREFIX = -1
# Minimum confidence of a path rule that is applied.
_MIN_CONFIDENCE = 1e-3
# Weight of a path rule's confidence on a temporal graph, since path rules ignore time.
_TEMPORAL_PATH_WEIGHT = 0.01
# Weight of a path's random-walk probability, which replaces the confidence for a relation without rules.
_RANDOM_WALK_WEIGHT = 0.1
# Maximum bonus of a temporal edge for being near the query's time. It breaks ties, and applies where no rule does.
_MAX_PROXIMITY_BONUS = 0.02


class PruningIndex(NamedTuple):
    """The read-only graph indexes and rules that the pruning kernels use."""

    adjacency: RelationAdjacency
    time_expanded: TimeExpandedGraph
    rules: PathRuleTable
    times: np.ndarray  # [facts]
    is_temporal: bool


class CandidateScores(NamedTuple):
    """Work arrays for one query at a time, each [entities]."""

    best: np.ndarray  # the highest confidence of a path to the entity
    total: np.ndarray  # the sum of those confidences
    best_prefixes: np.ndarray  # the best path without its last edge: a row of the prefix table, or `NO_PREFIX`
    best_edges: np.ndarray  # that last edge, in the relation adjacency or, with `NO_PREFIX`, in the temporal one
    candidates: np.ndarray  # starts with the entities whose `total` is nonzero


@inlined
def allocate_candidate_scores(entity_count: int) -> CandidateScores:
    """Return work arrays with no candidates."""
    indices = np.empty((3, entity_count), np.int32)
    best = np.zeros(entity_count, np.float32)
    total = np.zeros(entity_count, np.float32)
    return CandidateScores(best, total, indices[0], indices[1], indices[2])


@kernel
def score_paths(
    index: PruningIndex,
    source: int,
    relation: int,
    is_masked: np.ndarray,
    prefixes: np.ndarray,
    step_probabilities: np.ndarray,
    scores: CandidateScores,
) -> int:
    """Add each path from `source` that has no masked fact to the empty `scores`, and return the number of candidates.

    A path counts with its rule's confidence, or with its random-walk probability if `relation` is -1. `is_masked` is
    indexed by fact. `prefixes` is filled by `enumerate_prefixes`, and `step_probabilities` [prefixes] is work space.
    """
    adjacency, rules = index.adjacency, index.rules
    rule_start, rule_end = (rules.offsets[relation], rules.offsets[relation + 1]) if relation >= 0 else (0, 0)
    bodies = rules.bodies[rule_start:rule_end]
    confidences = rules.confidences[rule_start:rule_end]
    weight = _RANDOM_WALK_WEIGHT if relation < 0 else _TEMPORAL_PATH_WEIGHT if index.is_temporal else 1.0
    candidate_count = 0
    for prefix in range(enumerate_prefixes(adjacency, source, rules.limits, rules.base, prefixes)):
        # The probability of a prefix with a masked fact is 0.
        if prefix:
            is_unmasked = not is_masked[adjacency.fact_indices[prefixes[prefix, EDGE]]]
            probability = step_probabilities[prefixes[prefix, PARENT]] * is_unmasked
        else:
            probability = 1
        start, end = get_edge_span(adjacency, prefixes[prefix, ENTITY])
        step_probabilities[prefix] = probability / max(end - start, 1)
        first_body = prefixes[prefix, BODY] * rules.base + 1
        rule = np.searchsorted(bodies, first_body)
        if not probability or (relation >= 0 and (rule == len(bodies) or bodies[rule] >= first_body + rules.base)):
            continue
        for group in get_next_groups(adjacency, prefixes, prefix):
            body, start, end = extend_prefix(adjacency, prefixes, prefix, group, rules.base)
            confidence = step_probabilities[prefix]
            if relation >= 0:  # a merge join: groups and rules are both sorted by body
                while rule < len(bodies) and bodies[rule] < body:
                    rule += 1
                if rule == len(bodies) or bodies[rule] > body:
                    continue
                confidence = confidences[rule]
                if confidence < _MIN_CONFIDENCE:
                    continue
            for edge in range(start, end):
                target = adjacency.targets[edge]
                if not (is_masked[adjacency.fact_indices[edge]] or is_visited(prefixes, prefix, target)):
                    score = np.float32(confidence * weight)
                    candidate_count = _add_score(scores, target, score, prefix, edge, candidate_count)
    return candidate_count


@kernel
def score_temporal_edges(
    index: PruningIndex,
    source: int,
    time: int,
    time_rules: np.ndarray,
    is_masked: np.ndarray,
    scores: CandidateScores,
    candidate_count: int,
) -> int:
    """Add the unmasked temporal edges of `source` to `scores`, and return the updated `candidate_count`.

    `time_rules` [directed relations × lag buckets] holds the rule confidences for the query's relation.
    """
    adjacency = index.time_expanded.adjacency
    start, end = get_nearest_edge_span(adjacency, source, time) if source >= 0 else (0, 0)
    for edge in range(start, end):
        target = adjacency.targets[edge]
        if not is_masked[adjacency.fact_indices[edge]] and target != source:
            gap = (adjacency.times[edge] - time) / adjacency.time_unit
            confidence = time_rules[adjacency.relations[edge] * LAG_BUCKET_COUNT + get_lag_bucket(gap)]
            score = np.float32(confidence + _MAX_PROXIMITY_BONUS / (1 + abs(gap)))
            candidate_count = _add_score(scores, target, score, NO_PREFIX, edge, candidate_count)
    return candidate_count


@inlined
def _add_score(scores: CandidateScores, entity: int, score: float, prefix: int, edge: int, candidate_count: int) -> int:
    """Record a path to `entity`, and return the updated `candidate_count`."""
    if scores.total[entity] == 0:
        scores.candidates[candidate_count] = entity
        candidate_count += 1
    scores.total[entity] += score
    if score > scores.best[entity]:
        scores.best[entity] = score
        scores.best_prefixes[entity] = prefix
        scores.best_edges[entity] = edge
    return candidate_count
