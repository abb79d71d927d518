"""Rules with constants: an entity with `born in Lisbon` tends to have `speaks Portuguese`.

The rules are counted in the context graph at query time, because a table of all of them would be far larger than the
graph. A source is a query's entity. The peers of an edge are the other entities with the same relation and target.
"""

import numpy as np

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.lookups import binary_search, compute_stride, get_answer_span, get_edge_span
from kgc_ray.scorer import EvidencePath
from kgc_ray.signals.accumulators import SparseAccumulator, allocate_accumulator, get_or_create_slot
from kgc_ray.signals.base import Signal, SignalOutput, compute_soft_log

# Pseudo-count in the denominator of a confidence.
SMOOTHING = 4
# Maximum number of edges sampled of a source.
_MAX_SOURCE_EDGES = 128
# Maximum number of edges sampled of a candidate.
_MAX_CANDIDATE_EDGES = 256
# Maximum number of peers sampled of an edge.
_MAX_PEERS = 192
# Maximum number of answers sampled of a peer.
_MAX_PEER_ANSWERS = 96
# Maximum number of known answers sampled of a query.
_MAX_KNOWN_ANSWERS = 384
# Minimum confidence of a rule that is shown as evidence.
_MIN_EVIDENCE_CONFIDENCE = 0.1

# Statistics of the forward rules that predict an entity. PCA (partial completeness assumption) confidence counts
# only the peers that have some answer for the relation.
BEST, SECOND, TOTAL, BEST_PCA, SQUARED_PCA_SUM = range(5)
_STATISTIC_COUNT = 5

# Names of the forward statistics from SECOND on, and of all inverse statistics.
_FORWARD_LOG_FEATURES = (
    "log_second_confidence",
    "log_confidence_sum",
    "log_best_pca_confidence",
    "log_squared_pca_confidence_sum",
)
_INVERSE_LOG_FEATURES = (
    "log_inverse_best_confidence",
    "log_inverse_second_confidence",
    "log_inverse_confidence_sum",
    "log_inverse_best_answer_fraction",
    "log_inverse_squared_confidence_sum",
)


class ConstantRuleSignal(Signal):
    """Scores entities by the confidence of rules with constants. It has no trained parameters."""

    name = "constants"

    def score_queries(self, queries: Queries) -> SignalOutput:
        """Score all entities by the forward rules. The candidate features add the inverse rules."""
        adjacency = self.graph.relation_adjacency
        slots, values, _ = accumulate_forward_rules(adjacency, queries.entities, queries.relations)
        accumulator = SparseAccumulator(slots, values)

        def compute_features(candidates: np.ndarray) -> dict[str, np.ndarray]:
            forward = accumulator.gather_candidates(candidates)
            inverse = accumulate_inverse_rules(adjacency, queries.entities, queries.relations, candidates)
            features = {"best_confidence": forward[BEST], "inverse_best_confidence": inverse[BEST]}
            features.update(zip(_FORWARD_LOG_FEATURES, compute_soft_log(forward[SECOND:], 3e-3), strict=True))
            features.update(zip(_INVERSE_LOG_FEATURES, compute_soft_log(inverse, 3e-3), strict=True))
            return features

        slot_scores = {
            "rule_score": compute_soft_log(values[:, BEST] + values[:, SQUARED_PCA_SUM], 3e-3),
            "confidence_sum": compute_soft_log(values[:, TOTAL], 1e-2),
        }
        dense_scores = {name: accumulator.to_dense(scores) for name, scores in slot_scores.items()}
        return SignalOutput(dense_scores, compute_features)

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        """Return an instance of each candidate's best rule: the source's fact, a peer's same fact, and its answer."""
        adjacency = self.graph.relation_adjacency
        slots, values, best_edges = accumulate_forward_rules(adjacency, query.entities, query.relations)

        def explain_candidate(candidate: int) -> list[EvidencePath]:
            if values[slots[0, candidate], BEST] < _MIN_EVIDENCE_CONFIDENCE:
                return []
            edge = best_edges[candidate]
            if adjacency.targets[edge] == candidate:  # a direct edge is evidence of the path signal
                return []
            edges = _find_rule_instance(adjacency, edge, query.entities[0], query.relations[0], candidate)
            return [self._build_evidence_path(adjacency.fact_indices[edges])]

        return [explain_candidate(candidate) for candidate in candidates]


@kernel
def accumulate_forward_rules(
    adjacency: RelationAdjacency, sources: np.ndarray, relations: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Apply the rules whose body is an edge of the source. Confidence is the fraction of its peers with an answer.

    `sources` and `relations` are [queries]. Returns the fields of a `SparseAccumulator`, and [entities]: for the last
    query, the body edge of each reached entity's best rule.
    """
    entity_count = len(adjacency.group_offsets) - 1
    slots, values = allocate_accumulator(len(sources), entity_count, _STATISTIC_COUNT)
    slot_count = 1
    counts = np.zeros(entity_count, np.int32)
    answers = np.empty(entity_count, np.int32)  # the entities with a nonzero count
    best_edges = np.empty(entity_count, np.int64)
    for row in range(len(sources)):
        start, end = get_edge_span(adjacency, sources[row])
        for edge in range(start, end, compute_stride(start, end, _MAX_SOURCE_EDGES)):
            group = adjacency.reverse_groups[edge]
            peer_start, peer_end = adjacency.edge_offsets[group], adjacency.edge_offsets[group + 1]
            peer_count = answered_peer_count = answer_count = 0
            for peer_edge in range(peer_start, peer_end, compute_stride(peer_start, peer_end, _MAX_PEERS)):
                if adjacency.targets[peer_edge] == sources[row]:
                    continue
                answer_start, answer_end = get_answer_span(adjacency, adjacency.targets[peer_edge], relations[row])
                peer_count += 1
                answered_peer_count += answer_end > answer_start
                step = compute_stride(answer_start, answer_end, _MAX_PEER_ANSWERS)
                for answer_edge in range(answer_start, answer_end, step):
                    answer = adjacency.targets[answer_edge]
                    if counts[answer] == 0:
                        answers[answer_count] = answer
                        answer_count += 1
                    counts[answer] += 1
            for answer in answers[:answer_count]:
                confidence = counts[answer] / (peer_count + SMOOTHING)
                pca_confidence = counts[answer] / (answered_peer_count + SMOOTHING)
                counts[answer] = 0
                slot, slot_count = get_or_create_slot(slots, values, row, answer, slot_count)
                values[slot, TOTAL] += confidence
                values[slot, SQUARED_PCA_SUM] += pca_confidence * pca_confidence
                values[slot, BEST_PCA] = max(values[slot, BEST_PCA], pca_confidence)
                values[slot, SECOND] = max(values[slot, SECOND], min(values[slot, BEST], confidence))
                if confidence > values[slot, BEST]:
                    values[slot, BEST] = confidence
                    best_edges[answer] = edge
    return slots, values[:slot_count], best_edges


@kernel
def accumulate_inverse_rules(
    adjacency: RelationAdjacency, sources: np.ndarray, relations: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Apply the rules whose body is an edge of a candidate. Confidence is the fraction of its peers that are answers.

    `candidates` is [queries, k]. Returns [5, queries, k]: the best, second-best and summed confidence, the highest
    fraction of the known answers that have one of the candidate's edges, and the sum of squared confidences.
    """
    statistics = np.zeros((_STATISTIC_COUNT, *candidates.shape), np.float32)
    counts = np.zeros(len(adjacency.relations), np.float32)  # [groups]: the known answers among a group's targets
    for row in range(len(sources)):
        answer_start, answer_end = get_answer_span(adjacency, sources[row], relations[row])
        step = compute_stride(answer_start, answer_end, _MAX_KNOWN_ANSWERS)
        for answer_edge in range(answer_start, answer_end, step):
            start, end = get_edge_span(adjacency, adjacency.targets[answer_edge])
            for edge in range(start, end):
                counts[adjacency.reverse_groups[edge]] += step
        for column in range(candidates.shape[1] if answer_end > answer_start else 0):
            start, end = get_edge_span(adjacency, candidates[row, column])
            best = second = total = answer_fraction = squared_total = 0.0
            for edge in range(start, end, compute_stride(start, end, _MAX_CANDIDATE_EDGES)):
                group = adjacency.reverse_groups[edge]
                if counts[group] and adjacency.targets[edge] != sources[row]:
                    peer_count = adjacency.edge_offsets[group + 1] - adjacency.edge_offsets[group] - 1
                    confidence = counts[group] / (peer_count + SMOOTHING)
                    second = max(second, min(best, confidence))
                    best = max(best, confidence)
                    total += confidence
                    squared_total += confidence * confidence
                    answer_fraction = max(answer_fraction, counts[group] / (answer_end - answer_start + 1))
            for statistic, value in enumerate((best, second, total, answer_fraction, squared_total)):
                statistics[statistic, row, column] = value
        for answer_edge in range(answer_start, answer_end, step):
            start, end = get_edge_span(adjacency, adjacency.targets[answer_edge])
            for edge in range(start, end):
                counts[adjacency.reverse_groups[edge]] = 0
    return statistics


@kernel
def _find_rule_instance(adjacency: RelationAdjacency, edge: int, source: int, relation: int, answer: int) -> np.ndarray:
    """Return the source's `edge`, the edge from its target to a peer, and that peer's edge to `answer`."""
    group = adjacency.reverse_groups[edge]
    for peer_edge in range(adjacency.edge_offsets[group], adjacency.edge_offsets[group + 1]):
        start, end = get_answer_span(adjacency, adjacency.targets[peer_edge], relation)
        answer_edge = binary_search(adjacency.targets, start, end, answer)
        if answer_edge >= 0 and adjacency.targets[peer_edge] != source:
            return np.array([edge, peer_edge, answer_edge])
    return np.array([edge])
