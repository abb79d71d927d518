"""Path rules: a path `born in`, `city of` from x to y predicts `citizen of` (x, y), with a mined confidence."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kgc_ray.graph.adjacency import RelationAdjacency
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.lookups import binary_search, get_edge_span
from kgc_ray.graph.ragged import find_sorted
from kgc_ray.scorer import EvidencePath
from kgc_ray.settings import Settings
from kgc_ray.signals.accumulators import SparseAccumulator, allocate_accumulator, get_or_create_slot
from kgc_ray.signals.base import Arrays, FitContext, Signal, SignalOutput, compute_soft_log, map_relation_indices
from kgc_ray.signals.path_enumeration import (
    EDGE,
    ENTITY,
    FAN_OUT_PRODUCT,
    LENGTH,
    PARENT,
    allocate_prefixes,
    choose_limits,
    enumerate_prefixes,
    extend_prefix,
    get_next_groups,
    is_visited,
)
from kgc_ray.signals.rule_mining import RuleMiningStage
from kgc_ray.signals.settings import PathRuleSettings

# Number of queries sampled for mining at effort 1, divided equally among the directed relations.
_MINING_QUERY_COUNT = 200_000
# Minimum number of queries sampled for one directed relation.
_MIN_QUERIES_PER_RELATION = 5
# Estimated cost of mining one query.
_FLOPS_PER_QUERY = 2e7
# Maximum number of directed relations in a batch of the mining stage.
_MINING_BATCH_SIZE = 64
# Maximum number of evidence paths of a candidate.
_MAX_EVIDENCE_PATHS = 3
# Minimum confidence of a rule whose paths are shown as evidence.
_MIN_EVIDENCE_CONFIDENCE = 0.005

# Columns of the accumulator: statistics of the paths from a query's entity to one target.
BEST = 0  # highest confidence
SECOND = 1  # highest confidence of another rule
TOTAL = 2  # sum of confidences
DISCOUNTED_TOTAL = 3  # sum of confidence / sqrt(fan-out product)
WALK_PROBABILITY = 4  # probability that a random walk takes one of the paths; independent of the rules
# Each of these has three columns, for paths of one, two and more edges.
BEST_BY_LENGTH = 5
TOTAL_BY_LENGTH = 8
COUNT_BY_LENGTH = 11
_STATISTIC_COUNT = 14

# Names of the columns from BEST_BY_LENGTH on.
_LENGTH_FEATURES = tuple(
    f"log_{statistic}_{length}"
    for statistic in ("best_confidence", "confidence_sum", "path_count")
    for length in ("1_hop", "2_hops", "3_or_more_hops")
)


class PathRuleTable(NamedTuple):
    """Mined rules, sorted by the directed relation that they predict and then by body."""

    offsets: np.ndarray  # [directed relations + 1]: each relation's first rule
    bodies: np.ndarray  # [rules], encoded as in `path_enumeration`
    confidences: np.ndarray  # [rules]
    limits: np.ndarray  # [maximum path length - 1], for `enumerate_prefixes`
    base: int  # of the encoding of `bodies`


class PathRuleSignal(Signal):
    """Scores an entity by the confidences of the rules whose paths lead to it from the query's entity."""

    name = "paths"

    @classmethod
    def estimate_flops(cls, graph: Graph, settings: Settings, effort: float) -> float:
        """Return the cost of `fit`, which is proportional to the number of sampled queries."""
        return min(len(graph.relation_adjacency.relations), _MINING_QUERY_COUNT * effort) * _FLOPS_PER_QUERY

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        """Mine rules. Returns `heads` [rules], `bodies` [rules, length], `confidences` [rules] and `limits`."""
        adjacency = context.graph.train.relation_adjacency
        base = _get_body_base(context.graph.train)
        limits = choose_limits(adjacency, PathRuleSettings.from_settings(context.settings).longest_path, base)
        relations = np.unique(adjacency.relations)
        query_count = max(_MIN_QUERIES_PER_RELATION, round(_MINING_QUERY_COUNT * context.effort / len(relations)))
        arguments = (adjacency, limits, base, query_count, context.seed)
        tables = context.map_stage(RuleMiningStage, arguments, pa.table({"relation": relations}), _MINING_BATCH_SIZE)
        rules = pa.concat_tables(tables).sort_by([("relation", "ascending"), ("body", "ascending")])
        digits = rules["body"].to_numpy()[:, None] // base ** np.arange(len(limits), -1, -1) % base
        return {
            "heads": rules["relation"].to_numpy().astype(np.int32),
            "bodies": digits.astype(np.int32) - 1,  # directed relations, left-padded with -1
            "confidences": rules["confidence"].to_numpy(),
            "limits": limits,
        }

    @cached_property
    def rules(self) -> PathRuleTable:
        """The rules in the context graph's relation indices, except those with a relation that it lacks."""
        context_relations = map_relation_indices(self.graph, self.training_graph)
        base = _get_body_base(self.graph)
        heads = context_relations[self.parameters["heads"]]
        stored_bodies = self.parameters["bodies"]
        digits = np.where(stored_bodies < 0, 0, context_relations[stored_bodies] + 1)
        bodies = digits @ base ** np.arange(stored_bodies.shape[1] - 1, -1, -1)
        rows = np.flatnonzero((heads >= 0) & ((digits > 0) == (stored_bodies >= 0)).all(axis=1))
        rows = rows[np.lexsort((bodies[rows], heads[rows]))]
        offsets = np.searchsorted(heads[rows], np.arange(base))
        confidences = self.parameters["confidences"][rows]
        return PathRuleTable(offsets, bodies[rows], confidences, self.parameters["limits"], base)

    def score_queries(self, queries: Queries) -> SignalOutput:
        """Score all entities by rule confidence and by random-walk probability."""
        slots, values = accumulate_paths(self.graph.relation_adjacency, self.rules, queries.entities, queries.relations)
        accumulator = SparseAccumulator(slots, values)

        def compute_features(candidates: np.ndarray) -> dict[str, np.ndarray]:
            statistics = accumulator.gather_candidates(candidates)
            features = {
                "best_confidence": statistics[BEST],
                "second_confidence": statistics[SECOND],
                "log_second_confidence": compute_soft_log(statistics[SECOND], 1e-4),
                "log_discounted_confidence_sum": compute_soft_log(statistics[DISCOUNTED_TOTAL], 1e-4),
            }
            features.update(zip(_LENGTH_FEATURES, compute_soft_log(statistics[BEST_BY_LENGTH:], 3e-3), strict=True))
            return features

        slot_scores = {
            "rule_score": compute_soft_log(values[:, BEST] + 0.3 * values[:, SECOND], 1e-3),
            "confidence_sum": compute_soft_log(values[:, TOTAL], 1e-2),
            "random_walk": compute_soft_log(values[:, WALK_PROBABILITY], 1e-5),
        }
        dense_scores = {name: accumulator.to_dense(scores) for name, scores in slot_scores.items()}
        return SignalOutput(dense_scores, compute_features)

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        """Return each candidate's paths with the highest rule confidence, best first.

        Paths that differ only by the reverses of symmetric or inverse facts count as one.
        """
        adjacency, directions = self.graph.relation_adjacency, self.graph.logic.canonical_directions
        source, relation = int(query.entities[0]), int(query.relations[0])
        paths = _find_best_paths(adjacency, self.rules, directions, source, relation, candidates)
        return [
            [
                self._build_evidence_path(adjacency.fact_indices[edges[edges >= 0][::-1]])
                for edges in candidate_paths
                if edges[0] >= 0
            ]
            for candidate_paths in paths
        ]

    def get_confidences(self, relation: int, bodies: np.ndarray) -> np.ndarray:
        """Return the confidence with which each of `bodies` [paths, length] predicts the directed `relation`.

        A body is a sequence of directed relations. Its confidence is 0 if no rule with it is shown as evidence.
        """
        rules = self.rules
        if bodies.shape[1] > len(rules.limits) + 1:
            return np.zeros(len(bodies))
        span = slice(*rules.offsets[relation : relation + 2])
        indices = find_sorted(rules.bodies[span], (bodies + 1) @ rules.base ** np.arange(bodies.shape[1])[::-1])
        confidences = np.append(rules.confidences[span], 0)[indices]
        return np.where(confidences >= _MIN_EVIDENCE_CONFIDENCE, confidences, 0)


def _get_body_base(graph: Graph) -> int:
    return 2 * len(graph.relations) + 1


@kernel
def accumulate_paths(
    adjacency: RelationAdjacency, rules: PathRuleTable, sources: np.ndarray, relations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of a `SparseAccumulator` of path statistics, for `sources` and `relations` [queries]."""
    entity_count = len(adjacency.group_offsets) - 1
    slots, values = allocate_accumulator(len(sources), entity_count, _STATISTIC_COUNT)
    slot_count = 1
    prefixes = allocate_prefixes()
    best_rules = np.empty(entity_count, np.int64)
    step_probabilities = np.empty(len(prefixes))  # that a random walk takes the prefix and then one given edge
    for row in range(len(sources)):
        rule_start, rule_end = rules.offsets[relations[row]], rules.offsets[relations[row] + 1]
        for prefix in range(enumerate_prefixes(adjacency, sources[row], rules.limits, rules.base, prefixes)):
            length_bucket = min(prefixes[prefix, LENGTH], 2)
            start, end = get_edge_span(adjacency, prefixes[prefix, ENTITY])
            prefix_probability = step_probabilities[prefixes[prefix, PARENT]] if prefix else 1.0
            step_probabilities[prefix] = prefix_probability / max(end - start, 1)
            for group in get_next_groups(adjacency, prefixes, prefix):
                body, start, end = extend_prefix(adjacency, prefixes, prefix, group, rules.base)
                if start == end:
                    continue
                rule = binary_search(rules.bodies, rule_start, rule_end, body)
                confidence = rules.confidences[rule] if rule >= 0 else 0.0
                discounted = confidence / np.sqrt(prefixes[prefix, FAN_OUT_PRODUCT] * (end - start))
                for edge in range(start, end):
                    target = adjacency.targets[edge]
                    if is_visited(prefixes, prefix, target):
                        continue
                    slot, slot_count = get_or_create_slot(slots, values, row, target, slot_count)
                    values[slot, WALK_PROBABILITY] += step_probabilities[prefix]
                    values[slot, COUNT_BY_LENGTH + length_bucket] += 1
                    if rule < 0:
                        continue
                    values[slot, TOTAL] += confidence
                    values[slot, TOTAL_BY_LENGTH + length_bucket] += confidence
                    values[slot, DISCOUNTED_TOTAL] += discounted
                    if confidence > values[slot, BEST_BY_LENGTH + length_bucket]:
                        values[slot, BEST_BY_LENGTH + length_bucket] = confidence
                    if confidence > values[slot, BEST]:
                        values[slot, SECOND] = values[slot, BEST]
                        values[slot, BEST] = confidence
                        best_rules[target] = rule
                    elif confidence > values[slot, SECOND] and rule != best_rules[target]:
                        values[slot, SECOND] = confidence
    return slots, values[:slot_count]


@kernel
def _find_best_paths(
    adjacency: RelationAdjacency,
    rules: PathRuleTable,
    canonical_directions: np.ndarray,
    source: int,
    relation: int,
    candidates: np.ndarray,
) -> np.ndarray:
    """Return [candidates, paths, edges], padded with -1: best path first, each from its last edge to its first."""
    paths = np.full((len(candidates), _MAX_EVIDENCE_PATHS, len(rules.limits) + 1), -1)
    path = np.empty(paths.shape[2], np.int64)
    confidences = np.zeros((len(candidates), _MAX_EVIDENCE_PATHS))
    candidate_rows = np.full(len(adjacency.group_offsets), -1)
    for row, candidate in enumerate(candidates):
        candidate_rows[candidate] = row
    prefixes = allocate_prefixes()
    for prefix in range(enumerate_prefixes(adjacency, source, rules.limits, rules.base, prefixes)):
        for group in get_next_groups(adjacency, prefixes, prefix):
            body, start, end = extend_prefix(adjacency, prefixes, prefix, group, rules.base)
            rule = binary_search(rules.bodies, rules.offsets[relation], rules.offsets[relation + 1], body)
            if rule < 0 or rules.confidences[rule] < _MIN_EVIDENCE_CONFIDENCE:
                continue
            for edge in range(start, end):
                row = candidate_rows[adjacency.targets[edge]]
                if row < 0 or is_visited(prefixes, prefix, adjacency.targets[edge]):
                    continue
                if rules.confidences[rule] <= confidences[row, -1]:
                    continue
                path[0] = edge
                ancestor = prefix
                for step in range(1, len(path)):
                    path[step] = prefixes[ancestor, EDGE]  # -1 at the empty prefix
                    ancestor = max(prefixes[ancestor, PARENT], 0)
                # The path replaces its equivalent if one is listed, and otherwise the worst path.
                rank = 0
                while rank < _MAX_EVIDENCE_PATHS - 1 and not _are_paths_equivalent(
                    adjacency, canonical_directions, path, paths[row, rank]
                ):
                    rank += 1
                if rules.confidences[rule] <= confidences[row, rank]:
                    continue
                while rank and confidences[row, rank - 1] < rules.confidences[rule]:
                    confidences[row, rank] = confidences[row, rank - 1]
                    for step in range(len(path)):
                        paths[row, rank, step] = paths[row, rank - 1, step]
                    rank -= 1
                confidences[row, rank] = rules.confidences[rule]
                for step in range(len(path)):
                    paths[row, rank, step] = path[step]
    return paths


@kernel
def _are_paths_equivalent(
    adjacency: RelationAdjacency, canonical_directions: np.ndarray, first: np.ndarray, second: np.ndarray
) -> bool:
    """Return whether two paths of edges, padded with -1, visit the same entities by equivalent directed relations."""
    for step in range(len(first)):
        if first[step] < 0 or second[step] < 0:
            return bool(first[step] == second[step])
        first_relation = adjacency.relations[adjacency.reverse_groups[first[step]]]
        second_relation = adjacency.relations[adjacency.reverse_groups[second[step]]]
        if (
            adjacency.targets[first[step]] != adjacency.targets[second[step]]
            or canonical_directions[first_relation] != canonical_directions[second_relation]
        ):
            return False
    return True
