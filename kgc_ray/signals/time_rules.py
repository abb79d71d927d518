"""Time rules: a fact between two entities predicts another relation between them after or before a given lag."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from kgc_ray.graph.adjacency import TemporalAdjacency
from kgc_ray.graph.facts import Queries, encode_node_keys
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.lookups import compute_stride, get_window_span
from kgc_ray.graph.ragged import find_sorted
from kgc_ray.scorer import EvidencePath
from kgc_ray.signals.base import (
    Arrays,
    FitContext,
    Signal,
    SignalOutput,
    compute_soft_log,
    gather_candidates,
    map_relation_indices,
)
from kgc_ray.signals.time_features import (
    ACTIVITY_FEATURES,
    BEST_BY_LAG,
    COMMON_NEIGHBOUR_FEATURES,
    EARLIER,
    PAIR_FEATURES,
    compute_common_neighbour_features,
    compute_pair_features,
    count_activity,
)
from kgc_ray.signals.time_lags import LAG_BUCKET_COUNT, compute_lag_buckets, get_lag_bucket, get_nearest_edge_span

# Pseudo-count in the denominator of a confidence.
SMOOTHING = 5
# Maximum number of queries sampled for mining the rules of one directed relation.
_MAX_MINING_QUERIES = 5_000
# Maximum number of evidence facts of a candidate.
_MAX_EVIDENCE_FACTS = 3
# Maximum gap from the query's time, in time units, of each edge of a two-hop walk.
_TWO_HOP_RADIUS = 2
# Maximum number of second edges that are sampled after each first edge of such a walk.
_MAX_SECOND_HOP_EDGES = 256

# Rows of `accumulate_temporal_rules`.
BEST, TOTAL, TWO_HOPS = range(3)

# Names of the rows of `RelationCooccurrence.score_compatibility`.
_COMPATIBILITY_FEATURES = ("log_mean_compatibility", "log_max_compatibility", "log_geometric_mean_compatibility")


class TimeRuleSignal(Signal):
    """Scores an entity by its dated edges with the query's entity. A rule's body is a relation and a lag bucket."""

    name = "time"

    @classmethod
    def is_applicable(cls, graph: Graph) -> bool:
        """Return whether `graph` has dated facts."""
        return graph.is_temporal

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        """Mine rules. Returns `heads`, `bodies`, `lags` and `confidences`, each [rules]."""
        graph = context.graph.train
        rng = np.random.default_rng(context.seed)
        directed_relation_count = 2 * len(graph.relations)
        queries, _ = graph.facts.to_queries()[0].deduplicate()
        rows = []
        for relation in range(directed_relation_count):
            sample = queries[rng.permutation(np.flatnonzero(queries.relations == relation))[:_MAX_MINING_QUERIES]]
            hit_counts, edge_counts = count_temporal_rule_hits(
                graph.temporal_adjacency, sample.entities, sample.times, relation, directed_relation_count
            )
            rows.append(sparse.coo_array((hit_counts / (edge_counts + SMOOTHING)).reshape(1, -1), dtype=np.float32))
        rules = sparse.vstack(rows, format="coo")
        bodies, lags = np.divmod(rules.col, LAG_BUCKET_COUNT)
        return {"heads": rules.row, "bodies": bodies, "lags": lags, "confidences": rules.data}

    @cached_property
    def rules(self) -> sparse.csr_array:
        """Confidences in the context graph's relation indices, [head relations, body relations × lag buckets]."""
        context_relations = map_relation_indices(self.graph, self.training_graph)
        heads = context_relations[self.parameters["heads"]]
        bodies = context_relations[self.parameters["bodies"]]
        is_usable = (heads >= 0) & (bodies >= 0)
        columns = bodies * LAG_BUCKET_COUNT + self.parameters["lags"]
        directed_relation_count = 2 * len(self.graph.relations)
        return sparse.csr_array(
            (self.parameters["confidences"][is_usable], (heads[is_usable], columns[is_usable])),
            (directed_relation_count, directed_relation_count * LAG_BUCKET_COUNT),
        )

    def score_queries(self, queries: Queries) -> SignalOutput:
        """Score all entities by rule confidence and by two-hop walks near the query's time."""
        rules = self.rules[queries.relations].toarray()
        statistics = accumulate_temporal_rules(self.graph.temporal_adjacency, rules, queries.entities, queries.times)

        def compute_features(candidates: np.ndarray) -> dict[str, np.ndarray]:
            return {
                "best_confidence": gather_candidates(statistics[BEST], candidates),
                **self._compute_pair_features(queries, candidates, rules),
                **self._compute_entity_features(queries, candidates),
            }

        dense_scores = {
            "rule_score": compute_soft_log(statistics[BEST] + 0.1 * statistics[TOTAL], 1e-3),
            "confidence_sum": compute_soft_log(statistics[TOTAL], 1e-2),
            "two_hop_walk": compute_soft_log(statistics[TWO_HOPS], 1e-2),
        }
        return SignalOutput(dense_scores, compute_features)

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        """Return the facts between the query's entity and each candidate, by rule confidence and then by gap."""
        adjacency = self.graph.temporal_adjacency
        entity = int(query.entities[0])
        edges = np.arange(*adjacency.edge_offsets[entity : entity + 2]) if entity >= 0 else np.zeros(0, int)
        is_inverse_self_loop = (adjacency.targets[edges] == entity) & (adjacency.relations[edges] % 2 == 1)
        edges = edges[np.isin(adjacency.targets[edges], candidates) & ~is_inverse_self_loop]
        gaps = adjacency.times[edges] - query.times[0]
        columns = adjacency.relations[edges] * LAG_BUCKET_COUNT + compute_lag_buckets(gaps / adjacency.time_unit)
        confidences = self.rules[query.relations].toarray()[0, columns]
        order = np.lexsort((abs(gaps), -confidences))
        edges = edges[order[confidences[order] > 0]]
        return [
            [
                self._build_evidence_path([adjacency.fact_indices[edge]])
                for edge in edges[adjacency.targets[edges] == candidate][:_MAX_EVIDENCE_FACTS]
            ]
            for candidate in candidates
        ]

    def _compute_pair_features(self, queries: Queries, candidates: np.ndarray, rules: np.ndarray) -> Arrays:
        """Return the features of each (query entity, candidate) pair: rules, edge counts and common neighbours."""
        adjacency = self.graph.temporal_adjacency
        pair = compute_pair_features(adjacency, rules, queries.entities, queries.relations, queries.times, candidates)
        rule_rows = list(range(BEST_BY_LAG, EARLIER))
        count_rows = [*range(BEST_BY_LAG), *range(EARLIER, len(pair))]
        features: Arrays = {}
        for rows, scale in ((rule_rows, 3e-3), (count_rows, 0.05)):
            features |= _name_rows("log", [PAIR_FEATURES[row] for row in rows], compute_soft_log(pair[rows], scale))
        common = compute_common_neighbour_features(adjacency, queries.entities, queries.times, candidates)
        return features | _name_rows("log", COMMON_NEIGHBOUR_FEATURES, compute_soft_log(common, 1e-3))

    def _compute_entity_features(self, queries: Queries, candidates: np.ndarray) -> Arrays:
        """Return each entity's activity near the query's time, and each candidate's compatibility with the relation."""
        adjacency = self.graph.temporal_adjacency
        candidate_counts = count_activity(adjacency, candidates, queries.relations ^ 1, queries.times)
        sources = queries.entities[:, None].astype(np.int64)
        source_counts = count_activity(adjacency, sources, queries.relations, queries.times)
        node_keys, cooccurrence = self.graph.temporal_cooccurrence
        compatibility = np.empty((3, *candidates.shape), np.float32)
        for row, (relation, time) in enumerate(zip(queries.relations, queries.times, strict=True)):
            nodes = find_sorted(node_keys, encode_node_keys(candidates[row], time))
            compatibility[:, row] = cooccurrence.score_compatibility(relation ^ 1, nodes)
        return {
            **_name_rows("log_candidate", ACTIVITY_FEATURES, np.log1p(candidate_counts)),
            **_name_rows("log_query", ACTIVITY_FEATURES, np.log1p(source_counts)),
            **dict(zip(_COMPATIBILITY_FEATURES, compatibility, strict=True)),
        }


def _name_rows(prefix: str, names: Sequence[str], rows: np.ndarray) -> Arrays:
    return {f"{prefix}_{name}": row for name, row in zip(names, rows, strict=True)}


@kernel
def count_temporal_rule_hits(
    adjacency: TemporalAdjacency, sources: np.ndarray, times: np.ndarray, relation: int, directed_relation_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Count the edges of the queries (`sources`, `relation`, ?, `times`) by rule body.

    Returns two [directed relations, lag buckets] arrays: the edges that lead to an answer, and all edges.
    """
    hit_counts = np.zeros((directed_relation_count, LAG_BUCKET_COUNT))
    edge_counts = np.zeros((directed_relation_count, LAG_BUCKET_COUNT))
    answered_rows = np.full(len(adjacency.edge_offsets), -1)  # the last query that each entity answered
    for row in range(len(sources)):
        start, end = get_window_span(adjacency, sources[row], times[row], 0)
        for edge in range(start, end):
            if adjacency.relations[edge] == relation:
                answered_rows[adjacency.targets[edge]] = row
        start, end = get_nearest_edge_span(adjacency, sources[row], times[row])
        for edge in range(start, end):
            lag_bucket = get_lag_bucket((adjacency.times[edge] - times[row]) / adjacency.time_unit)
            body = adjacency.relations[edge]
            if body != relation or lag_bucket:  # otherwise the edge is the predicted fact itself
                edge_counts[body, lag_bucket] += 1
                hit_counts[body, lag_bucket] += answered_rows[adjacency.targets[edge]] == row
    return hit_counts, edge_counts


@kernel
def accumulate_temporal_rules(
    adjacency: TemporalAdjacency, rules: np.ndarray, sources: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return [3, queries, entities]: the best and summed rule confidence, and the weight of two-hop walks.

    `rules` [queries, directed relations × lag buckets] holds the rule confidences for each query's relation.
    """
    statistics = np.zeros((3, len(sources), len(adjacency.edge_offsets) - 1), np.float32)
    for row in range(len(sources)):
        start, end = get_nearest_edge_span(adjacency, sources[row], times[row])
        for edge in range(start, end):
            target = adjacency.targets[edge]
            gap = (adjacency.times[edge] - times[row]) / adjacency.time_unit
            confidence = rules[row, adjacency.relations[edge] * LAG_BUCKET_COUNT + get_lag_bucket(gap)]
            statistics[BEST, row, target] = max(statistics[BEST, row, target], confidence)
            statistics[TOTAL, row, target] += confidence
            if abs(gap) <= _TWO_HOP_RADIUS:
                hop_start, hop_end = get_window_span(adjacency, target, times[row], _TWO_HOP_RADIUS)
                step = compute_stride(hop_start, hop_end, _MAX_SECOND_HOP_EDGES)
                for second_edge in range(hop_start, hop_end, step):
                    statistics[TWO_HOPS, row, adjacency.targets[second_edge]] += 1 / (hop_end - hop_start)
    return statistics
