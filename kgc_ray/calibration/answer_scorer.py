"""A scorer paired with its calibration, which gives the probabilities of a query's answers in one direction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from kgc_ray.calibration.missing_count import QueryFeaturizer
from kgc_ray.calibration.model import Calibration
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.progress import create_progress_bar
from kgc_ray.query_batches import iterate_batches
from kgc_ray.score_masks import make_score_index, mask_answers
from kgc_ray.scorer import Scorer


@dataclass(frozen=True, eq=False)
class AnswerScorer:
    """Converts the scores of `scorer` to the probabilities that answers are held out, with `calibration`."""

    scorer: Scorer
    calibration: Calibration

    @property
    def graph(self) -> Graph:
        """The graph that the scorer is bound to. Its facts are the known ones."""
        return self.scorer.graph

    @cached_property
    def featurizer(self) -> QueryFeaturizer:
        """Computes the missing-count model's features on `graph`."""
        return QueryFeaturizer(self.graph)

    def predict_log_missing_counts(self, queries: Queries) -> torch.Tensor:
        """Return each query's log expected number of validation answers [queries]."""
        return torch.as_tensor(self.calibration.demand(self.featurizer(queries)))

    def compute_answer_probabilities(
        self, queries: Queries, masked_scores: torch.Tensor, candidates: np.ndarray
    ) -> np.ndarray:
        """Return the probability [queries, k] that each candidate is a missing answer, given that its query has one.

        `masked_scores` is [queries, entities] with known answers at -inf, and `candidates` is [queries, k].
        """
        index = torch.from_numpy(candidates).to(masked_scores.device)
        # In float32, the last bit of a probability would depend on k.
        log_probs = self.calibration.compute_log_probs(masked_scores).gather(1, index).cpu().double()
        log_missing_counts = self.predict_log_missing_counts(queries)[:, None]
        return self.calibration.compute_conditional_logits(log_probs, log_missing_counts).sigmoid().float().numpy()

    def score_answers(self, queries: Queries, answers: np.ndarray) -> np.ndarray:
        """Score `answers[i]` for `queries[i]`, as `calibrate_answers` does."""
        results = np.empty((len(queries), 2))
        with create_progress_bar("Scoring", len(queries), "query") as progress_bar:
            for batch in iterate_batches(queries, answers, self.graph, self.scorer.batch_size):
                scores = mask_answers(self.scorer.score_all(batch.queries), batch.known)
                results[batch.input_indices] = self.calibrate_answers(batch.queries, scores, batch.rows, batch.answers)
                progress_bar.update(len(batch.input_indices))
        return results

    def calibrate_answers(
        self, queries: Queries, masked_scores: torch.Tensor, rows: np.ndarray, answers: np.ndarray
    ) -> np.ndarray:
        """Return [answers, 2]: the log-odds that `queries[rows[i]]` misses `answers[i]`, and its softmax probability.

        `masked_scores` is [queries, entities] with known answers at -inf. The log-odds of those are +inf.
        """
        index = make_score_index(masked_scores, rows, answers)
        log_probs = self.calibration.compute_log_probs(masked_scores)[index].cpu().double()
        logits = self.calibration.compute_logits(log_probs, self.predict_log_missing_counts(queries)[rows])
        logits = logits.where(masked_scores[index].isfinite().cpu(), torch.inf)
        return torch.stack([logits, log_probs.exp()], dim=1).numpy()
