"""The text of the `properties` signal's evidence."""

import numpy as np

from kgc_ray.graph.facts import NEW_ENTITY
from kgc_ray.signals.property_terms import Term, TermEvaluator

_MAX_STATEMENTS = 2  # for one candidate
_MIN_ODDS_RATIO = 2.0  # against random candidates, of a term that is shown
_MIN_PLAUSIBLE_ODDS_RATIO = 0.7  # the same against plausible candidates
_MIN_PEER_FACTS = 3  # that a peer term must count to be shown
_MAX_LISTED_VALUES = 3  # of one entity's property


def describe_terms(evaluator: TermEvaluator, terms: list[Term], entity: int, candidates: np.ndarray) -> list[list[str]]:
    """Return, for each of `candidates` [k], statements of the terms that support it most as an answer of `entity`."""
    if entity == NEW_ENTITY or not (terms and len(candidates)):
        return [[] for _ in candidates]
    measurements = np.concatenate(
        [evaluator.measure_term(term, np.array([entity]), candidates[None]) for term in terms]
    )
    odds_ratios = np.zeros(measurements.shape)
    for index, term in enumerate(terms):
        bins = term.assign_bins(measurements[index])
        is_shown = np.exp(term.plausible_weights or term.weights)[bins] >= _MIN_PLAUSIBLE_ODDS_RATIO
        if term.group == "peer":
            peer_fact_counts = evaluator.count_peers(term, np.array([entity]), candidates[None])[0][0]
            is_shown &= (measurements[index] > 1) & (peer_fact_counts >= _MIN_PEER_FACTS)
        odds_ratios[index] = np.exp(term.weights)[bins] * is_shown * (candidates != entity)
    return [
        [
            f"{_describe_measurement(evaluator, terms[index], entity, candidate, measurements[index, column])} "
            f"({odds_ratios[index, column]:.1f} times the odds)"
            for index in np.argsort(-odds_ratios[:, column], kind="stable")[:_MAX_STATEMENTS]
            if odds_ratios[index, column] >= _MIN_ODDS_RATIO
        ]
        for column, candidate in enumerate(candidates.tolist())
    ]


def _describe_measurement(evaluator: TermEvaluator, term: Term, entity: int, candidate: int, measurement: float) -> str:
    columns, names = evaluator.columns, evaluator.graph.entities.names

    def describe_value(column: str, holder: int) -> str:
        return f"{column} {', '.join(columns.list_values(column, holder)[:_MAX_LISTED_VALUES])}"

    if term.group == "value":
        return f"{names[candidate]} has {describe_value(term.answer_column, candidate)}"
    if term.kind == "distance":
        return f"{names[entity]} and {names[candidate]} are {measurement:,.{int(measurement < 10)}f} km apart"
    if term.group == "pair":
        return (
            f"{names[entity]} has {describe_value(term.query_column, entity)} and "
            f"{names[candidate]} has {describe_value(term.answer_column, candidate)}"
        )

    counts = evaluator.count_peers(term, np.array([entity]), np.array([[candidate]]))
    is_query_side = term.kind == "query_peers"
    holder, target = (entity, candidate) if is_query_side else (candidate, entity)
    column = term.query_column or term.answer_column
    match columns.kinds.get(column):
        case "location":
            peers = f"entities nearest to {names[holder]}"
        case "number" | "date":
            peers = f"others close to the {describe_value(column, holder)} of {names[holder]}"
        case _:
            peers = f"others that share {describe_value(column, holder)} with {names[holder]}"
    relation = evaluator.graph.relations.names[evaluator.relation // 2]
    is_head = is_query_side != bool(evaluator.relation % 2)
    fact = f"… [{relation}] {names[target]}" if is_head else f"{names[target]} [{relation}] …"
    return f"{fact} holds for {counts[0].item():,.0f} of the {counts[1].item():,.0f} {peers}"
