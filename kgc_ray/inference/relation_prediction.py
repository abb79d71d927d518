"""Relation prediction: the relations that probably lead from one entity to another.

Scoring a fact takes two queries, so co-occurrence counts first select a shortlist of relations. The model then scores
the shortlist as it scores any facts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kgc_ray.calibration.scorer import CalibratedScorer
from kgc_ray.errors import QueryError, prefix_query_errors
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.membership import find_known
from kgc_ray.inference.evidence import EvidenceFilter, find_fact_evidence
from kgc_ray.inference.prediction import MIN_COMPLETE_PROBABILITY
from kgc_ray.inference.resolution import resolve_fact
from kgc_ray.inference.schemas import Answer, Context, Name, Prediction
from kgc_ray.inference.tables import ResultList
from kgc_ray.settings import format_validation_error

# Minimum number of relations that the co-occurrence counts select.
_MIN_SHORTLIST_SIZE = 12
# Weight of an entity's own facts of a relation, relative to the probability that such an entity has the relation.
_FACT_COUNT_WEIGHT = 0.3
# Lower bound on a probability, which keeps its logarithm finite.
_MIN_PROBABILITY = 1e-30


class RelationRequest(BaseModel):
    """One relation-prediction query: which relations lead from `head` to `tail`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    head: Name = Field(description="The head's id or name.")
    tail: Name = Field(description="The tail's id or name.")
    time: Name | None = Field(default=None, description="The query's date on a temporal graph, like 2014-05-13.")
    top: int = Field(default=10, ge=1, description="Maximum number of relations.")
    include_known: bool = Field(default=False, description="Also list the relations that are facts of the context.")
    context: Context = Field(default="all", description="The facts that the model reads: `all`, or `train` only.")
    relations: list[Name] | None = Field(default=None, min_length=1, description="Keep only these relations.")
    evidence_types: list[Name] | None = Field(
        default=None, min_length=1, description="Show only paths whose intermediate entities have one of these types."
    )
    evidence_relations: list[Name] | None = Field(
        default=None, min_length=1, description="Show only paths whose facts all have one of these relations."
    )


class RelationPrediction(Prediction):
    """The result of a relation-prediction query. Each answer is a relation, and its score is its log probability."""

    known_relations: list[str] = Field(description="The names of the relations that already lead from head to tail.")


@dataclass(frozen=True)
class ResolvedRelationQuery:
    """A `RelationRequest` that has been validated against the graph."""

    request: RelationRequest
    facts: Facts  # [relations]: the candidate fact of each relation
    relation_mask: np.ndarray  # [relations] which ones may be answers
    evidence_filter: EvidenceFilter | None


def resolve_relation_query(graph: SplitGraph, fields: RelationRequest | Mapping[str, Any]) -> ResolvedRelationQuery:
    """Return the query that `fields` describes. Raises `QueryError`, naming the invalid field."""
    try:
        request = RelationRequest.model_validate(fields)
    except ValidationError as error:
        raise QueryError(f"Invalid query: {format_validation_error(error)}") from None
    fact = resolve_fact(graph, (request.head, graph.relations.ids[0], request.tail, request.time))
    table = np.tile(np.array(fact, np.int32), (len(graph.relations), 1))
    table[:, 1] = np.arange(len(table))
    with prefix_query_errors("relations"):
        relation_mask = graph.relations.build_mask(request.relations)
    evidence_filter = EvidenceFilter.from_names(graph, request.evidence_types, request.evidence_relations)
    return ResolvedRelationQuery(request, Facts(table), relation_mask, evidence_filter)


def predict_relations(calibrated_scorer: CalibratedScorer, query: ResolvedRelationQuery) -> RelationPrediction:
    """Return the most probable relations of `query`, with the probabilities and evidence that `score` gives.

    A fact that violates the graph's logic or was rejected is listed only if it is known.
    """
    graph, facts, request = calibrated_scorer.graph, query.facts, query.request
    is_known = find_known(graph, facts)
    is_candidate = ~is_known & ~graph.logic.find_violations(facts)
    if rejected := calibrated_scorer.rejected:
        is_candidate &= ~find_known(rejected, facts)
    is_selected = _select_relations(graph, facts, is_candidate, query.relation_mask, request.top)
    probabilities = is_known.astype(np.float64)
    if is_selected.any():
        probabilities[is_selected] = calibrated_scorer.compute_fact_probabilities(facts[is_selected])
    positive_probabilities = probabilities.clip(_MIN_PROBABILITY)
    with np.errstate(divide="ignore"):  # a probability of 1
        missing_probability = -np.expm1(np.log1p(-positive_probabilities[~is_known]).sum())

    relations = np.flatnonzero((is_selected | (is_known & request.include_known)) & query.relation_mask)
    relations = relations[np.lexsort((-probabilities[relations], ~is_known[relations]))][: request.top]
    is_implied = graph.logic.find_implied(facts[relations]) & ~is_known[relations]
    evidence = find_fact_evidence(calibrated_scorer.scorer, facts[relations], query.evidence_filter)
    answers = [
        Answer(
            id=graph.relations.ids[relation],
            name=graph.relations.names[relation],
            score=np.log(positive_probabilities[relation]),
            probability=probabilities[relation],
            conditional_probability=1 if is_known[relation] else min(probabilities[relation] / missing_probability, 1),
            known=is_known[relation],
            implied=is_implied[row],
            evidence=evidence[row],
        )
        for row, relation in enumerate(relations)
    ]
    return RelationPrediction(
        answers=ResultList(Answer, answers),
        complete_probability=1 - missing_probability,
        probably_complete=1 - missing_probability >= MIN_COMPLETE_PROBABILITY,
        known_relations=[graph.relations.names[relation] for relation in np.flatnonzero(is_known)],
    )


def _select_relations(
    graph: Graph, facts: Facts, is_candidate: np.ndarray, relation_mask: np.ndarray, top: int
) -> np.ndarray:
    """Return the mask [relations] of the candidates to score: the best overall, and the best `top` in `relation_mask`.

    It includes those that the graph's logic implies, and those that link the two entities at any time.
    """
    if is_candidate.sum() <= _MIN_SHORTLIST_SIZE:
        return is_candidate.copy()
    head, tail = int(facts.heads[0]), int(facts.tails[0])
    order = np.argsort(-_compute_relation_priors(graph, head, tail), kind="stable")
    order = order[is_candidate[order]]
    is_selected = graph.logic.find_implied(facts)
    is_selected[order[:_MIN_SHORTLIST_SIZE]] = True
    is_selected[order[relation_mask[order]][:top]] = True

    edges = graph.adjacency.targets
    links = graph.facts[graph.adjacency.fact_indices[edges.starts[head] + np.flatnonzero(edges[head] == tail)]]
    is_selected[graph.logic.add_reverses(links).relations] = True
    return np.asarray(is_selected & is_candidate)


def _compute_relation_priors(graph: Graph, head: int, tail: int) -> np.ndarray:
    """Return [relations]: the log of the expected number of facts from `head` to `tail`, up to a constant.

    It is that of a random graph with the same degrees, in which an entity's degree in a relation is smoothed with the
    probability that an entity with its other relations and types has that relation.
    """
    directed_relations = np.arange(2 * len(graph.relations))
    entities = np.where(directed_relations % 2, tail, head)
    log_compatibilities = [
        graph.entity_cooccurrence.score_compatibility(relation, entities[relation : relation + 1])[0, 0]
        for relation in directed_relations.tolist()
    ]
    degrees = _FACT_COUNT_WEIGHT * graph.answer_counts[directed_relations ^ 1, entities] + np.exp(log_compatibilities)
    return np.asarray(np.log(degrees).reshape(-1, 2).sum(axis=1) - np.log1p(graph.relation_sizes))
