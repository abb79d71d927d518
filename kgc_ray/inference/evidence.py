"""The evidence of answers and of facts: the scorer's paths without repetition, or paths that pass a filter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgc_ray.calibration.scorer import convert_to_facts
from kgc_ray.errors import prefix_query_errors
from kgc_ray.graph.facts import NEW_ENTITY, Facts, Queries
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.membership import find_known
from kgc_ray.graph.path_search import PathSearch
from kgc_ray.inference.formatting import format_evidence
from kgc_ray.inference.schemas import Evidence
from kgc_ray.scorer import EvidencePath, Scorer

# The `signal` of a path that passes the filter, but that no signal reports and no mined rule covers.
_SEARCH_SIGNAL = "search"
# The `signal` of the path that implies a fact by transitivity.
_LOGIC_SIGNAL = "logic"
# The search adds paths until an answer has this many.
_MIN_PATH_COUNT = 3
# Maximum length of a searched path: always, and for an answer that has no shorter path.
_MAX_PATH_LENGTH = 3
_MAX_FALLBACK_PATH_LENGTH = 4


@dataclass(frozen=True, eq=False)
class EvidenceFilter:
    """The paths that may be shown as evidence. It changes no score."""

    relation_mask: np.ndarray  # [relations]: every fact of a path has one of these
    entity_mask: np.ndarray  # [entities]: every entity between the ends of a path is one of these
    min_length: int  # 2 if a path must have an intermediate entity

    @classmethod
    def from_names(
        cls, graph: Graph | SplitGraph, types: Sequence[str] | None, relations: Sequence[str] | None
    ) -> "EvidenceFilter | None":
        """Return the filter for paths through entities of `types` and along `relations`, or None if both are empty.

        Raises `QueryError` if a type or a relation is unknown.
        """
        if not (types or relations):
            return None
        with prefix_query_errors("evidence_relations"):
            relation_mask = graph.relations.build_mask(relations or None)
        with prefix_query_errors("evidence_types"):
            entity_mask = graph.entities.build_mask(types=types or None)
        return cls(relation_mask, entity_mask, 2 if types else 1)

    def allows_path(self, facts: Facts, source: int, target: int) -> bool:
        """Return whether the path `facts` between the entities `source` and `target` passes the filter."""
        intermediates = np.setdiff1d(facts.table[:, [0, 2]], [source, target])
        return bool(
            len(facts) >= self.min_length
            and self.relation_mask[facts.relations].all()
            and self.entity_mask[intermediates].all()
        )


def find_answer_evidence(
    scorer: Scorer, query: Queries, candidates: np.ndarray, evidence_filter: EvidenceFilter | None = None
) -> list[list[Evidence]]:
    """Return the evidence of each entity in `candidates`, which are distinct, for the single query in `query`."""
    graph, source = scorer.graph, int(query.entities[0])
    implying_paths = _find_implying_paths(graph, query, candidates)
    paths = [
        _drop_repetitions(graph, implying_paths.get(row, []) + candidate_paths)
        for row, candidate_paths in enumerate(scorer.explain(query, candidates))
    ]
    if evidence_filter and source != NEW_ENTITY:
        search = PathSearch(graph, source, evidence_filter.relation_mask, evidence_filter.entity_mask)
        for row, target in enumerate(candidates.tolist()):
            paths[row] = [path for path in paths[row] if evidence_filter.allows_path(path.facts, source, target)]
            if len(paths[row]) < _MIN_PATH_COUNT:
                found_paths = _search_paths(scorer, search, int(query.relations[0]), target, evidence_filter.min_length)
                paths[row] = _drop_repetitions(graph, paths[row] + found_paths, _MIN_PATH_COUNT)
    return [[format_evidence(graph, path) for path in candidate_paths] for candidate_paths in paths]


def find_fact_evidence(
    scorer: Scorer, facts: Facts, evidence_filter: EvidenceFilter | None = None
) -> list[list[Evidence]]:
    """Return each fact's paths from its head or, if there are none, from its tail."""
    queries, answers = facts.to_queries()
    evidence: list[list[Evidence]] = [[] for _ in range(len(facts))]
    for offset in (0, len(facts)):  # `queries` holds the tail queries, then the head queries
        rows = np.flatnonzero([not paths for paths in evidence])
        distinct_queries, query_indices = queries[offset + rows].deduplicate()
        groups = np.split(rows[np.argsort(query_indices, kind="stable")], np.cumsum(np.bincount(query_indices))[:-1])
        for index in range(len(distinct_queries)):
            candidates, candidate_indices = np.unique(answers[offset + groups[index]], return_inverse=True)
            paths = find_answer_evidence(scorer, distinct_queries[index : index + 1], candidates, evidence_filter)
            for row, candidate_index in zip(groups[index], candidate_indices, strict=True):
                evidence[row] = paths[candidate_index]
    return evidence


def _find_implying_paths(graph: Graph, query: Queries, candidates: np.ndarray) -> dict[int, list[EvidencePath]]:
    """Return, by the row of each candidate that follows by transitivity, its path from the entity of `query`."""
    facts = convert_to_facts(query[np.zeros(len(candidates), np.int64)], candidates)
    paths = {}
    for row, path in graph.logic.find_implying_paths(facts).items():
        table = np.where(find_known(graph, path)[:, None], path.table, graph.logic.reverse(path).table)
        paths[row] = [EvidencePath(_LOGIC_SIGNAL, Facts(table[::-1] if query.relations[0] % 2 else table))]
    return paths


def _drop_repetitions(graph: Graph, paths: list[EvidencePath], limit: int | None = None) -> list[EvidencePath]:
    """Return the first `limit` distinct `paths`, each with distinct facts. A fact is the same as its reverse."""
    distinct_paths: dict[tuple[frozenset[bytes], str], EvidencePath] = {}
    for path in paths:
        keys = [row.tobytes() for row in graph.logic.canonicalize(path.facts).table]
        first_rows = np.array([keys.index(key) for key in dict.fromkeys(keys)], np.int64)
        distinct_paths.setdefault((frozenset(keys), path.text), replace(path, facts=path.facts[first_rows]))
        if len(distinct_paths) == limit:
            break
    return list(distinct_paths.values())


def _search_paths(
    scorer: Scorer, search: PathSearch, relation: int, target: int, min_length: int
) -> list[EvidencePath]:
    """Return paths to `target`, by their rule's confidence for the directed `relation`, then by length and degree."""
    from kgc_ray.signals.path_rules import PathRuleSignal

    rule_signal = scorer.signals.get(PathRuleSignal.name)
    scored_paths: list[tuple[float, np.ndarray]] = []
    for length in range(min_length, _MAX_FALLBACK_PATH_LENGTH + 1):
        if length > _MAX_PATH_LENGTH and scored_paths:
            break
        fact_indices, bodies = search.find_paths(target, length)
        is_evidence = (length > 1) | (bodies[:, 0] != relation)  # a fact is no evidence of itself
        confidences = np.zeros(len(bodies))
        if isinstance(rule_signal, PathRuleSignal):
            confidences = rule_signal.get_confidences(relation, bodies)
        scored_paths += zip(confidences[is_evidence], fact_indices[is_evidence], strict=True)
    scored_paths.sort(key=lambda scored_path: -scored_path[0])
    return [
        EvidencePath(PathRuleSignal.name if confidence else _SEARCH_SIGNAL, scorer.graph.facts[fact_indices])
        for confidence, fact_indices in scored_paths
    ]
