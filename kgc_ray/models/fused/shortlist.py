"""The first-stage score, a weighted sum of dense scores. It selects the shortlist and ranks all other entities."""

from dataclasses import dataclass

import numpy as np
import torch

from kgc_ray.calibration.optimize import minimize_loss
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.fused.signal_set import INDICATOR_COUNT, SignalOutputs
from kgc_ray.scorer import select_top_k
from kgc_ray.signals.base import Arrays, gather_candidates

MASKED_LOG_PROB = -1e4  # a finite substitute for log(0)

_MIN_REMAINDER_PROBABILITY = 1e-4  # lower bound of the total probability outside the shortlist, to keep its log finite
_MAX_SAMPLED_ANSWERS = 8  # for each query
_HARD_NEGATIVE_COUNT = 160  # for each query
_RANDOM_NEGATIVE_COUNT = 128  # for each query
_L2_PENALTY = 1.0
_INDICATOR_PENALTY_FACTOR = 5  # for the weights that apply only when a query indicator is set
_OPTIMIZER_STEPS = 60


@dataclass(frozen=True)
class Shortlist:
    """The top k entities of each query by first-stage score, excluding its known answers."""

    first_stage_scores: np.ndarray  # [queries, entities]: log-probabilities, normalized without the known answers
    candidates: np.ndarray  # [queries, k], best first
    candidate_log_probs: np.ndarray  # [queries, k]; MASKED_LOG_PROB where a small graph has fewer than k candidates
    remainder_log_probs: np.ndarray  # [queries]: the total log-probability of the entities outside the shortlist


def select_shortlist(outputs: SignalOutputs, weights: np.ndarray, size: int) -> Shortlist:
    """Return the `size` best candidates of each query. `weights` is [query indicators, dense scores]."""
    query_weights = torch.from_numpy((outputs.query_indicators[:, :, None] * weights).sum(axis=1))
    scores = torch.zeros(len(query_weights), outputs.entity_count)
    for dense_scores, weight in zip(outputs.dense_scores, query_weights.T, strict=True):
        scores.addcmul_(torch.from_numpy(dense_scores), weight[:, None])
    score_array = scores.numpy()  # shares its memory with `scores`
    known_index = (outputs.known_answers.row_indices, outputs.known_answers.values)
    known_scores = score_array[known_index]
    score_array[known_index] = MASKED_LOG_PROB
    log_normalizers = scores.logsumexp(dim=1, keepdim=True).clamp_min(MASKED_LOG_PROB / 2)
    candidates, _ = select_top_k(scores.sub_(log_normalizers), size)
    log_probs = gather_candidates(score_array, candidates)
    remainders = np.maximum(1 - np.exp(log_probs.astype(np.float64)).sum(axis=1), _MIN_REMAINDER_PROBABILITY)
    score_array[known_index] = known_scores - log_normalizers.numpy()[known_index[0], 0]
    has_no_remainder = outputs.entity_count - outputs.known_answers.lengths <= size
    return Shortlist(
        score_array,
        candidates,
        np.where(log_probs < MASKED_LOG_PROB / 4, MASKED_LOG_PROB, log_probs),
        np.where(has_no_remainder, MASKED_LOG_PROB, np.log(remainders).astype(np.float32)),
    )


def sample_dense_scores(outputs: SignalOutputs, answers: Ragged, generator: np.random.Generator) -> Arrays:
    """Return the dense scores of each query's answers, hard negatives and random negatives, for a sampled softmax."""
    query_count = len(answers)
    entity_count = outputs.entity_count
    unweighted_scores = np.zeros((query_count, entity_count), np.float32)
    for scores in outputs.dense_scores:
        unweighted_scores += scores / (scores.max(axis=1, keepdims=True) - scores.mean(axis=1, keepdims=True) + 1e-6)
    for excluded in (outputs.known_answers, answers):
        unweighted_scores[excluded.row_indices, excluded.values] = -np.inf

    sampled_answers = answers.truncate(_MAX_SAMPLED_ANSWERS)
    is_answer = np.zeros((query_count, _MAX_SAMPLED_ANSWERS), bool)
    is_answer[sampled_answers.row_indices, sampled_answers.positions] = True
    padded_answers = np.zeros(is_answer.shape, np.int64)
    padded_answers[sampled_answers.row_indices, sampled_answers.positions] = sampled_answers.values

    hard_negatives, hard_scores = select_top_k(torch.from_numpy(unweighted_scores), _HARD_NEGATIVE_COUNT)
    np.put_along_axis(unweighted_scores, hard_negatives, -np.inf, axis=1)
    random_negatives = generator.integers(entity_count, size=(query_count, _RANDOM_NEGATIVE_COUNT))
    is_usable = np.isfinite(gather_candidates(unweighted_scores, random_negatives))
    sample_weights = [is_answer, np.isfinite(hard_scores), is_usable * (entity_count / _RANDOM_NEGATIVE_COUNT)]
    candidates = np.concatenate([padded_answers, hard_negatives, random_negatives], axis=1)
    return {
        "dense_scores": np.stack([gather_candidates(scores, candidates) for scores in outputs.dense_scores], axis=-1),
        "sample_weights": np.concatenate(sample_weights, axis=1, dtype=np.float32),
        "query_indicators": outputs.query_indicators,
    }


def fit_first_stage_weights(samples: list[Arrays]) -> np.ndarray:
    """Return [query indicators, dense scores] weights fitted to `samples`, the results of `sample_dense_scores`."""
    scores, sample_weights, indicators = (
        torch.from_numpy(np.concatenate([sample[name] for sample in samples]))
        for name in ("dense_scores", "sample_weights", "query_indicators")
    )
    scores -= scores.mean(dim=1, keepdim=True)
    scales = scores.square().mean(dim=(0, 1)).sqrt().clamp_min(0.05)
    weights = torch.zeros(INDICATOR_COUNT, len(scales), requires_grad=True)
    log_sample_weights = sample_weights.log().clamp_min(MASKED_LOG_PROB)
    is_answer = sample_weights[:, :_MAX_SAMPLED_ANSWERS]

    def compute_loss() -> torch.Tensor:
        logits = ((indicators @ weights / scales)[:, None] @ scores.mT)[:, 0] + log_sample_weights
        cross_entropy = -(logits.log_softmax(dim=1)[:, :_MAX_SAMPLED_ANSWERS] * is_answer).sum()
        penalty = weights[0].square().sum() + _INDICATOR_PENALTY_FACTOR * weights[1:].square().sum()
        return (cross_entropy + _L2_PENALTY * penalty) / len(scores)

    minimize_loss([weights], compute_loss, steps=_OPTIMIZER_STEPS)
    return (weights / scales).detach().numpy()
