"""Fits a `Calibration` to validation facts.

The stages are the missing-count model, the softmax temperature, the per-direction log-odds, and the merging of a fact's
two directions. Each stage keeps the earlier ones fixed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import softplus

from kgc_ray.calibration.missing_count import sample_queries
from kgc_ray.calibration.model import VALIDATION_FRACTION, Calibration
from kgc_ray.calibration.optimize import minimize_loss, sample_systematically
from kgc_ray.calibration.scorer import CalibratedScorer
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.score_masks import make_score_index, mask_answers
from kgc_ray.scorer import Scorer

MAX_ANSWERED_QUERIES = 2_000  # queries with a validation answer that the fit scores
# Scorer queries per answered query: itself, 1 without an answer, 0.25 for the temperature and 0.5 reversed.
SCORED_PER_ANSWERED_QUERY = 2.75
_MIN_TEMPERATURE_QUERIES = 50  # lower bound on the queries that fit the temperature
_TEMPERATURE_GRID_SIZE = 17  # log temperatures that are tried
_TEMPERATURE_GRID_RADIUS = 4  # their maximum distance from the log standard deviation of the scores
_TOP_K = 20  # candidates per query that enter the loss


@dataclass(frozen=True)
class TopCandidates:
    """The highest-scoring candidates of a set of queries. Each field is [queries, k]."""

    entities: torch.Tensor
    log_probs: torch.Tensor
    is_answer: torch.Tensor  # a validation answer
    is_unknown: torch.Tensor  # not a training answer; false only if a query has fewer than k other entities


def fit_calibration(scorer: Scorer, graph: SplitGraph, max_queries: int | None = None) -> Calibration:
    """Return a calibration of `scorer`, fitted to `graph.valid`. `graph` must have no test facts.

    `max_queries` lowers the number of answered queries from `MAX_ANSWERED_QUERIES`, for an expensive scorer.
    """
    calibrated_scorer = CalibratedScorer(scorer.bind_for_validation(), Calibration())
    calibration = calibrated_scorer.calibration
    rng = np.random.default_rng(0)
    valid_graph = Graph(graph.entities, graph.relations, graph.valid)

    sample = sample_queries(graph, calibrated_scorer.featurizer)
    calibration.demand.fit(calibrated_scorer.featurizer, sample)
    log_missing_counts = calibrated_scorer.predict_log_missing_counts(sample.queries)

    def sort_by_relation(rows: np.ndarray) -> np.ndarray:
        return rows[sample.queries[rows].argsort_by_relation()]

    max_answered = min(max_queries or MAX_ANSWERED_QUERIES, MAX_ANSWERED_QUERIES)
    answered_rows = rng.permutation(np.flatnonzero(sample.missing_counts))[:max_answered]
    answered_count = len(answered_rows)
    temperature_rows = sort_by_relation(answered_rows[: max(answered_count // 4, _MIN_TEMPERATURE_QUERIES)])
    log_temperature = _fit_log_temperature(calibrated_scorer.scorer, sample.queries[temperature_rows], valid_graph)
    calibration.log_temperature.data.fill_(log_temperature)

    # Queries without a validation answer are sampled by their predicted count, since those contribute most loss.
    sampling_weights = (
        sample.sample_weights * (sample.missing_counts == 0) * log_missing_counts.exp().clamp_max(1).numpy()
    )
    unanswered_rows, inclusion_probs = sample_systematically(sampling_weights, answered_count, rng)
    inclusion_probs[answered_rows] = answered_count / np.count_nonzero(sample.missing_counts)
    rows = np.concatenate([sort_by_relation(answered_rows), sort_by_relation(unanswered_rows)])
    importance_weights = sample.sample_weights[rows] / inclusion_probs[rows]
    weights = torch.from_numpy(importance_weights / importance_weights[0]).float()[:, None]

    queries = sample.queries[rows]
    candidates = _retrieve_top_candidates(calibrated_scorer, queries, valid_graph)
    logits = _fit_logits(calibration, candidates, log_missing_counts[rows, None], weights, answered_count)
    # The sample does not shrink with the validation split: a small one gives the bias a large error.
    _fit_direction_merging(calibrated_scorer, queries, candidates, logits, weights, math.ceil(max_answered / 2), rng)
    return calibration


def _fit_logits(
    calibration: Calibration,
    candidates: TopCandidates,
    log_missing_counts: torch.Tensor,
    weights: torch.Tensor,
    answered_count: int,
) -> torch.Tensor:
    """Fit the conditional and unconditional log-odds, and return the candidates' unconditional ones [queries, k].

    `log_missing_counts` and `weights` are [queries, 1]. The first `answered_count` queries have a validation answer.
    """
    answered = slice(answered_count)

    def compute_loss() -> torch.Tensor:
        conditional_logits = calibration.compute_conditional_logits(
            candidates.log_probs[answered], log_missing_counts[answered]
        )
        logits = calibration.compute_logits(candidates.log_probs, log_missing_counts)
        losses = _compute_log_losses(logits, candidates.is_answer) * weights
        penalty = calibration.asked.square().sum() + calibration.unasked.square().sum()
        conditional_losses = softplus(
            torch.where(candidates.is_answer[answered], -conditional_logits, conditional_logits)
        )
        return (conditional_losses.sum() + losses.sum() + penalty / 2) / answered_count

    minimize_loss([calibration.asked, calibration.unasked], compute_loss)
    return calibration.requires_grad_(False).compute_logits(candidates.log_probs, log_missing_counts)


def _fit_direction_merging(
    calibrated_scorer: CalibratedScorer,
    queries: Queries,
    candidates: TopCandidates,
    logits: torch.Tensor,
    query_weights: torch.Tensor,
    sample_size: int,
    rng: np.random.Generator,
) -> None:
    """Fit `Calibration.merged` on about `sample_size` candidates, which are also scored in the reverse direction.

    Candidates are sampled by their residual, which favours the probable ones and the validation answers.
    """
    calibration = calibrated_scorer.calibration
    residuals = (candidates.is_answer.float() - _compute_validation_probabilities(logits)).abs() * query_weights
    sampled, inclusion_probs = sample_systematically(
        (residuals * candidates.is_unknown).numpy().ravel(), sample_size, rng
    )
    rows, columns = np.divmod(sampled, logits.shape[1])
    is_answer = candidates.is_answer[rows, columns]
    if not is_answer.any():
        return
    forward_queries = queries[rows]
    reverse_queries = Queries(
        candidates.entities[rows, columns].numpy(), forward_queries.relations ^ 1, forward_queries.times
    )
    reverse_logits = calibrated_scorer.score_answers(reverse_queries, forward_queries.entities)[:, 0]
    direction_logits = torch.stack([logits[rows, columns], torch.from_numpy(reverse_logits).float()])
    weights = query_weights[rows, 0] / torch.from_numpy(inclusion_probs[sampled])
    weights /= weights[is_answer].mean()

    def compute_loss() -> torch.Tensor:
        losses = _compute_log_losses(calibration.merge_directions(direction_logits), is_answer) * weights
        return (losses.sum() + calibration.merged.square().sum() / 2) / len(sampled)

    minimize_loss([calibration.merged.requires_grad_()], compute_loss)
    calibration.requires_grad_(False)


def _compute_validation_probabilities(logits: torch.Tensor) -> torch.Tensor:
    """Convert the log-odds that a fact is missing to the probability that it is in the validation split."""
    return logits.sigmoid() * VALIDATION_FRACTION


def _compute_log_losses(logits: torch.Tensor, is_answer: torch.Tensor) -> torch.Tensor:
    """Return the elementwise log-loss of `logits`, given which candidates are validation answers."""
    probabilities = _compute_validation_probabilities(logits)
    return -torch.where(is_answer, probabilities + 1e-12, 1 - probabilities).log()


def _iterate_masked_scores(scorer: Scorer, queries: Queries) -> Iterator[tuple[Queries, torch.Tensor]]:
    """Yield each batch of `queries` with its scores [batch, entities], in which known answers are -inf."""
    for start in range(0, len(queries), scorer.batch_size):
        batch = queries[start : start + scorer.batch_size]
        yield batch, mask_answers(scorer.score_all(batch), scorer.graph.get_answers(batch))


def _fit_log_temperature(scorer: Scorer, queries: Queries, valid_graph: Graph) -> float:
    """Return the log of the softmax temperature that maximizes the likelihood of the validation answers."""
    losses = np.zeros(_TEMPERATURE_GRID_SIZE)
    grid = None
    for batch, scores in _iterate_masked_scores(scorer, queries):
        if grid is None:  # scorers differ in scale, so the first batch centres the grid
            score_std = max(float(scores[scores.isfinite()].std().nan_to_num()), 1e-6)
            grid = np.log(score_std) + np.linspace(-_TEMPERATURE_GRID_RADIUS, _TEMPERATURE_GRID_RADIUS, len(losses))
        answers = valid_graph.get_answers(batch)
        rows = answers.row_indices
        answer_scores = scores[make_score_index(scores, rows, answers.values)]
        weights = torch.from_numpy(1 / answers.lengths[rows]).to(scores.device)
        for index, temperature in enumerate(np.exp(grid)):
            answer_losses = (scores / temperature).logsumexp(dim=1)[rows] - answer_scores / temperature
            losses[index] += float((answer_losses * weights)[answer_scores.isfinite()].sum())
    assert grid is not None
    # Take the vertex of the parabola through the best grid point and its two neighbours.
    best_index = int(np.clip(losses.argmin(), 1, len(losses) - 2))
    left, centre, right = losses[best_index - 1 : best_index + 2]
    offset = np.clip((left - right) / (2 * max(left - 2 * centre + right, 1e-12)), -1, 1)
    return float(grid[best_index] + (grid[1] - grid[0]) * offset)


def _retrieve_top_candidates(
    calibrated_scorer: CalibratedScorer, queries: Queries, valid_graph: Graph
) -> TopCandidates:
    batches = []
    for batch, scores in _iterate_masked_scores(calibrated_scorer.scorer, queries):
        log_probs, entities = calibrated_scorer.calibration.compute_log_probs(scores).topk(min(_TOP_K, scores.shape[1]))
        answers = valid_graph.get_answers(batch)
        is_answer = torch.zeros_like(scores, dtype=torch.bool)
        is_answer[make_score_index(scores, answers.row_indices, answers.values)] = True
        is_unknown = scores.gather(1, entities).isfinite()
        batches.append((entities, log_probs, is_answer.gather(1, entities) & is_unknown, is_unknown))
    return TopCandidates(*(torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True)))
