"""The kernel that prunes each query's neighbourhood to the top-k candidates, with one path to each."""

import numpy as np

from kgc_ray.graph.jit import inlined, kernel
from kgc_ray.graph.time_expanded import create_bfs_state
from kgc_ray.models.cosign.candidate_scores import (
    PruningIndex,
    allocate_candidate_scores,
    score_paths,
    score_temporal_edges,
)
from kgc_ray.models.cosign.path_tracing import trace_paths
from kgc_ray.signals.path_enumeration import allocate_prefixes

# Columns of the query table: the entity, the time, the spans of its known answers and of its masked facts, and
# whether all facts from that time on are masked too.
_ENTITY, _TIME, _KNOWN_START, _KNOWN_END, _MASKED_START, _MASKED_END, _IS_PAST_ONLY = range(7)
# Maximum confidence that is converted to odds, which keeps them finite.
_MAX_CONFIDENCE = 0.98
# A candidate's odds are multiplied by (sum of confidences / best confidence) to this power. It is lower on static
# graphs, because overlapping paths are less independent than temporal edges.
_STATIC_SUPPORT_EXPONENT = 0.25
_TEMPORAL_SUPPORT_EXPONENT = 0.5


@kernel
def prune_neighbourhoods(
    index: PruningIndex,
    relation: int,
    time_rules: np.ndarray,
    queries: np.ndarray,
    known_answers: np.ndarray,
    masked_facts: np.ndarray,
    ends: np.ndarray,
    facts: np.ndarray,
    odds: np.ndarray,
    all_odds: np.ndarray,
) -> None:
    """Select the best candidates that are not known answers, for queries of one directed relation.

    Args:
        index: The graph and its path rules.
        relation: The queries' directed relation, or -1 to use no path rules.
        time_rules: [directed relations × lag buckets], the confidences of the relation's time rules.
        queries: [queries, 7], with the columns listed above.
        known_answers: Entities, of which each query has a span.
        masked_facts: Fact indices, of which each query has a span.
        ends: [queries, paths], receives the candidates, best first and padded with -1.
        facts: [queries, paths, hops], initially -1, receives the fact indices of each candidate's path.
        odds: [queries, paths], receives each candidate's odds of being an answer.
        all_odds: [queries or 0, entities], receives the odds of every entity reached, if it has rows.
    """
    entity_count = all_odds.shape[1]
    prefixes = allocate_prefixes()
    step_probabilities = np.empty(len(prefixes), np.float32)
    bfs = create_bfs_state(index.time_expanded)
    scores = allocate_candidate_scores(entity_count)
    is_masked = np.zeros(len(index.time_expanded.targets), np.bool_)
    is_known = np.zeros(entity_count, np.bool_)
    exponent = _TEMPORAL_SUPPORT_EXPONENT if index.is_temporal else _STATIC_SUPPORT_EXPONENT
    for row in range(len(queries)):
        source, time = queries[row, _ENTITY], queries[row, _TIME]
        query_answers = known_answers[queries[row, _KNOWN_START] : queries[row, _KNOWN_END]]
        query_masked_facts = masked_facts[queries[row, _MASKED_START] : queries[row, _MASKED_END]]
        if queries[row, _IS_PAST_ONLY]:
            is_masked[: len(index.times)] = index.times >= time
        is_known[query_answers] = True
        is_masked[query_masked_facts] = True

        candidate_count = score_paths(index, source, relation, is_masked, prefixes, step_probabilities, scores)
        if index.is_temporal:
            candidate_count = score_temporal_edges(index, source, time, time_rules, is_masked, scores, candidate_count)
        end_count = 0
        for candidate in scores.candidates[:candidate_count]:
            best = scores.best[candidate]
            support = (scores.total[candidate] / best) ** exponent
            candidate_odds = np.float32(best / (1 - min(best, _MAX_CONFIDENCE)) * support)
            scores.best[candidate] = scores.total[candidate] = 0
            if len(all_odds):
                all_odds[row, candidate] = candidate_odds
            if not is_known[candidate]:
                end_count = _insert_top_k(candidate, candidate_odds, ends[row], odds[row], end_count)
        trace_paths(index, source, time, is_masked, prefixes, scores, bfs, ends[row], facts[row], odds[row], end_count)

        is_known[query_answers] = False
        is_masked[query_masked_facts] = False
        if queries[row, _IS_PAST_ONLY]:
            is_masked[:] = False


@inlined
def _insert_top_k(entity: int, entity_odds: float, ends: np.ndarray, odds: np.ndarray, count: int) -> int:
    """Insert into the top `count`, sorted by descending odds and then by entity, and return the new count."""
    rank = count
    while rank and (odds[rank - 1] < entity_odds or (odds[rank - 1] == entity_odds and ends[rank - 1] > entity)):
        if rank < len(ends):
            ends[rank] = ends[rank - 1]
            odds[rank] = odds[rank - 1]
        rank -= 1
    if rank < len(ends):
        ends[rank] = entity
        odds[rank] = entity_odds
    return min(count + 1, len(ends))
