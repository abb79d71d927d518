"""The probability that a query with no known answer has one: its entity lacks a usual relation, or has no facts yet."""

import numpy as np

from kgc_ray.calibration.answer_scorer import AnswerScorer
from kgc_ray.calibration.incompleteness import Incompleteness
from kgc_ray.calibration.rule_shortfalls import MAX_PROBABILITY, MIN_SINGLE_ANSWER_FRACTION
from kgc_ray.graph.facts import Queries


def estimate_lacking_queries(
    scorer: AnswerScorer, incompleteness: Incompleteness, queries: Queries
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability that each query lacks its only answer, and its expected number of validation answers.

    They are 0 and 1 for a query that has an answer, or whose relation usually has several.
    """
    graph = scorer.graph
    probabilities, counts = np.zeros(len(queries)), np.ones(len(queries))
    has_one_answer = graph.relation_statistics[queries.relations, 2] >= MIN_SINGLE_ANSWER_FRACTION
    if len(rows := np.flatnonzero(has_one_answer & (graph.get_answer_spans(queries)[1] == 0))):
        queries, relations = queries[rows], queries.relations[rows] // 2
        counts[rows] = scorer.predict_log_missing_counts(queries).double().exp().numpy()
        # A shortfall ignores times, and for a relation with an inverse it counts the missing reverses.
        is_informative = (graph.logic.inverses[relations] < 0) & (not graph.is_temporal)
        shortfalls = np.where(is_informative, scorer.featurizer.compute_shortfalls(queries), 1)
        probabilities[rows] = incompleteness.estimate_absent_answers(relations, counts[rows], shortfalls)
    return probabilities, counts


def estimate_described_queries(scorer: AnswerScorer, queries: Queries) -> np.ndarray:
    """Return the probability [queries] of an answer if the entity has a description but no fact, and otherwise 0.

    Validation has no such entity, so it is the fraction of the entity's type, or of all entities, with the relation.
    """
    graph = scorer.graph
    probabilities = np.zeros(len(queries))
    rows = np.flatnonzero((queries.entities >= 0) & (graph.degrees[queries.entities] == 0))
    rows = rows[np.array([bool(graph.entities.descriptions[entity]) for entity in queries.entities[rows]], bool)]
    if len(rows) and not graph.is_temporal:
        query_counts = np.bincount(graph.relation_adjacency.relations, minlength=2 * len(graph.relations))
        probabilities[rows] = np.where(
            graph.entities.types.lengths[queries.entities[rows]] > 0,
            1 - scorer.featurizer.compute_shortfalls(queries[rows]),
            query_counts[queries.relations[rows]] / np.count_nonzero(graph.degrees),
        )
    return probabilities.clip(max=MAX_PROBABILITY)
