"""Link prediction: the top answers of resolved queries, with probabilities, evidence and attributions."""

from collections.abc import Sequence

import numpy as np
import torch

from kgc_ray.calibration.scorer import CalibratedScorer, convert_to_facts
from kgc_ray.graph.facts import NEW_ENTITY, Queries
from kgc_ray.graph.ragged import Ragged
from kgc_ray.inference.evidence import find_answer_evidence
from kgc_ray.inference.resolution import ResolvedQuery
from kgc_ray.inference.schemas import Answer, Prediction
from kgc_ray.inference.tables import ResultList
from kgc_ray.score_masks import make_score_index, mask_answers
from kgc_ray.scorer import select_top_k

_MAX_PROBABILITY_ERROR = 0.09  # an answer whose probability cannot exceed this is not scored in the other direction
MIN_COMPLETE_PROBABILITY = 0.9  # from which a query is reported as probably complete


def predict_queries(calibrated_scorer: CalibratedScorer, resolved_queries: Sequence[ResolvedQuery]) -> list[Prediction]:
    """Return one prediction per query, in order. No answer is a rejected fact or violates the graph's logic."""
    batch_size = calibrated_scorer.scorer.batch_size
    return [
        prediction
        for start in range(0, len(resolved_queries), batch_size)
        for prediction in _predict_batch(calibrated_scorer, resolved_queries[start : start + batch_size])
    ]


def _predict_batch(calibrated_scorer: CalibratedScorer, batch: Sequence[ResolvedQuery]) -> list[Prediction]:
    scorer, graph = calibrated_scorer.scorer, calibrated_scorer.graph
    queries = _stack_queries(batch)
    scores, get_attributions = scorer.score_with_attributions(queries)
    known = graph.get_answers(queries)
    # Probabilities come from these scores, so that a request's filters do not change them.
    masked_scores = mask_answers(scores.clone(), known)
    _raise_missing_reverses(calibrated_scorer, queries, scores, masked_scores)
    _mask_unlisted_answers(calibrated_scorer, batch, queries, scores, known)

    top_entities, top_scores = select_top_k(scores, max(query.request.top for query in batch))
    is_listed = np.isfinite(top_scores) & (np.arange(top_scores.shape[1]) < [[query.request.top] for query in batch])
    listed = Ragged(top_entities[is_listed], is_listed.sum(axis=1))
    conditional = calibrated_scorer.compute_answer_probabilities(queries, masked_scores, top_entities)[is_listed]
    # A described entity has no facts that could make its query complete, and is no answer of another query.
    is_described = queries.entities == NEW_ENTITY
    is_fact = ~is_described[listed.row_indices]
    probabilities, is_implied = conditional.astype(float), np.zeros(len(conditional), bool)
    probabilities[is_fact] = _compute_probabilities(
        calibrated_scorer, queries, masked_scores, listed.filter_values(is_fact)
    )
    is_implied[is_fact] = graph.logic.find_implied(
        convert_to_facts(queries[listed.row_indices], listed.values)[is_fact]
    )
    complete_probabilities = calibrated_scorer.compute_complete_probabilities(queries) * ~is_described

    predictions = []
    for row, query in enumerate(batch):
        entities, start = listed[row], listed.starts[row]
        evidence = find_answer_evidence(scorer, queries[row : row + 1], entities, query.evidence_filter)
        is_known = np.isin(entities, known[row])
        answers = [
            Answer(
                id=graph.entities.ids[entity],
                name=graph.entities.names[entity],
                score=top_scores[row, column],
                probability=probabilities[start + column],
                conditional_probability=1.0 if is_known[column] else conditional[start + column],
                known=is_known[column],
                implied=is_implied[start + column] and not is_known[column],
                evidence=evidence[column],
                signals={} if is_known[column] else get_attributions(row, entity),
            )
            for column, entity in enumerate(entities)
        ]
        complete = min([complete_probabilities[row], *(1 - each.probability for each in answers if not each.known)])
        predictions.append(
            Prediction(
                answers=ResultList(Answer, answers),
                complete_probability=complete,
                probably_complete=complete >= MIN_COMPLETE_PROBABILITY,
            )
        )
    return predictions


def _raise_missing_reverses(
    calibrated_scorer: CalibratedScorer, queries: Queries, scores: torch.Tensor, masked_scores: torch.Tensor
) -> None:
    """Raise, in `scores`, each missing reverse of a known fact to the score at which its softmax is its probability."""
    if not calibrated_scorer.incompleteness:
        return
    reverses = calibrated_scorer.incompleteness.missing_reverses.graph.get_answers(queries)
    if len(reverses.values):
        facts = convert_to_facts(queries[reverses.row_indices], reverses.values)
        log_probs = torch.from_numpy(calibrated_scorer.compute_fact_probabilities(facts)).to(scores).log()
        temperature = calibrated_scorer.calibration.log_temperature.exp().item()
        index = make_score_index(scores, reverses.row_indices, reverses.values)
        log_sums = (masked_scores / temperature).logsumexp(dim=1)[index[0]]
        scores[index] = scores[index].maximum(temperature * (log_sums + log_probs))


def _mask_unlisted_answers(
    calibrated_scorer: CalibratedScorer,
    batch: Sequence[ResolvedQuery],
    queries: Queries,
    scores: torch.Tensor,
    known: Ragged,
) -> None:
    """Set to -inf, in `scores`, the answers that a request excludes, that were rejected or that violate the logic."""
    include_known = np.array([query.request.include_known for query in batch])
    mask_answers(scores, known.filter_values(~include_known[known.row_indices]))
    if rejected := calibrated_scorer.rejected:
        mask_answers(scores, rejected.get_answers(queries))
    is_unlisted = calibrated_scorer.graph.logic.mask_violations(queries)
    for row, query in enumerate(batch):
        if query.candidate_mask is not None:
            is_unlisted[row] |= ~query.candidate_mask
    scores.masked_fill_(torch.from_numpy(is_unlisted).to(scores.device), -torch.inf)


def _compute_probabilities(
    calibrated_scorer: CalibratedScorer, queries: Queries, masked_scores: torch.Tensor, answers: Ragged
) -> np.ndarray:
    """Return the probabilities of the facts that `answers` state, to within `_MAX_PROBABILITY_ERROR`."""
    # Caching the results of `masked_scores` keeps `queries` from being scored again.
    rejected = calibrated_scorer.rejected
    cached = Ragged.join([answers, rejected.get_answers(queries)]) if rejected else answers
    scores = calibrated_scorer.calibrate_answers(queries, masked_scores, cached.row_indices, cached.values)
    calibrated_scorer.cache.store_scores(queries[cached.row_indices], cached.values, scores)

    answer_queries = queries[answers.row_indices]
    probabilities, bounds = calibrated_scorer.bound_fact_probabilities(answer_queries, answers.values)
    if (is_refined := bounds > _MAX_PROBABILITY_ERROR).any():
        facts = convert_to_facts(answer_queries, answers.values)[is_refined]
        probabilities[is_refined] = calibrated_scorer.compute_fact_probabilities(facts)
    return np.asarray(probabilities)


def _stack_queries(batch: Sequence[ResolvedQuery]) -> Queries:
    entities, relations, times = np.array([(query.entity, query.relation, query.time) for query in batch]).T
    texts = np.array([query.new_entity_text for query in batch], object) if NEW_ENTITY in entities else None
    return Queries(entities, relations, times, texts)
