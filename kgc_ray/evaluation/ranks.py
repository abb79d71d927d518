"""Filtered ranks of held-out answers."""

from collections.abc import Callable

import numpy as np
import torch

from kgc_ray.evaluation.baselines import Baseline
from kgc_ray.evaluation.scope import EvaluationScope
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.progress import create_progress_bar
from kgc_ray.query_batches import EvaluationBatch, iterate_batches
from kgc_ray.score_masks import make_score_index, mask_answers
from kgc_ray.scorer import Scorer

_CPU_CHUNK_ELEMENTS = 2**19  # scores compared per step on a CPU, sized to fit its cache
_GPU_CHUNK_ELEMENTS = 2**26  # scores compared per step on a GPU


def extract_answer_scores(scores: torch.Tensor, batch: EvaluationBatch) -> torch.Tensor:
    """Return the held-out answers' scores [pairs], and mask all true answers in `scores` [queries, entities]."""
    answer_index = make_score_index(scores, batch.rows, batch.answers)
    answer_scores = scores[answer_index]
    scores[answer_index] = -torch.inf
    mask_answers(scores, batch.known)
    return answer_scores


def rank_batch(scores: torch.Tensor, batch: EvaluationBatch, is_excluded: np.ndarray | None = None) -> np.ndarray:
    """Return each answer's filtered rank [pairs], with ties at their mean. Overwrites `scores` [queries, entities].

    `is_excluded`, a boolean [queries or 1, entities], marks the entities that do not compete with the answers.
    """
    answer_scores = extract_answer_scores(scores, batch)[:, None]
    if is_excluded is not None:
        scores.masked_fill_(torch.as_tensor(is_excluded, device=scores.device), -torch.inf)
    rows = torch.as_tensor(batch.rows, device=scores.device)
    entity_count = scores.shape[1]
    chunk_size = max(1, (_CPU_CHUNK_ELEMENTS if scores.is_cpu else _GPU_CHUNK_ELEMENTS) // entity_count)
    # An entity that scores above the answer counts +1, one below it -1, and a tie 0.
    sign_sums = [
        scores[chunk_rows].sub_(chunk_answer_scores).sign_().sum(dim=1)
        for chunk_rows, chunk_answer_scores in zip(rows.split(chunk_size), answer_scores.split(chunk_size), strict=True)
    ]
    return 1 + (torch.cat(sign_sums).cpu().numpy().astype(np.float64) + entity_count) / 2


def compute_filtered_ranks(
    scorer: Scorer | Baseline,
    queries: Queries,
    answers: np.ndarray,
    filter_graph: Graph,
    on_batch: Callable[[EvaluationBatch, torch.Tensor], None] | None = None,
    scope: EvaluationScope | None = None,
) -> np.ndarray:
    """Return the rank of `answers[i]` for `queries[i]`, among the entities that are not answers in `filter_graph`.

    `scorer` receives only the queries: filtering happens after scoring. `on_batch` is called with each batch and a
    copy of its unfiltered scores [queries, entities]. `scope` limits the candidates.
    """
    ranks = np.empty(len(queries))
    with create_progress_bar(
        "Ranking", len(queries), "query", enabled=not isinstance(scorer, Baseline)
    ) as progress_bar:
        for batch in iterate_batches(queries, answers, filter_graph, scorer.batch_size):
            scores = scorer.score_all(batch.queries)
            if on_batch:
                on_batch(batch, scores.clone())
            is_excluded = scope.mask_excluded(batch.queries, scores.shape[1]) if scope else None
            ranks[batch.input_indices] = rank_batch(scores, batch, is_excluded)
            progress_bar.update(len(batch.input_indices))
    return ranks
