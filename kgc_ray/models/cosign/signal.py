"""The `cosign` signal: a trained COSIGN model's log-probability, as an input of the fused ranker."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from kgc_ray.graph.facts import Queries
from kgc_ray.models.cosign.scorer import CosignScorer
from kgc_ray.signals.base import Arrays, SignalOutput, gather_candidates
from kgc_ray.signals.registry import register_signal
from kgc_ray.signals.shared_model import SharedModelSignal

_LOG_PROB_RANGE = 20  # log-probabilities are clipped to [-20, 0] and shifted to [0, 20]


@register_signal
class CosignSignal(SharedModelSignal):
    """COSIGN's score. All outputs are 0 in a fold, and for a relation with no training facts."""

    name = "cosign"
    shared_models: ClassVar[dict[str, type]] = {"cosign": CosignScorer}

    def score_queries(self, queries: Queries) -> SignalOutput:
        is_enabled = self._compute_enabled_mask(queries)
        scores = np.zeros((len(queries), len(self.graph.entities)), np.float32)
        rows = np.flatnonzero(is_enabled)
        if len(rows):
            scores[rows] = (self._scorer.score_all(queries[rows]).numpy() + _LOG_PROB_RANGE).clip(0, _LOG_PROB_RANGE)

        def compute_features(candidates: np.ndarray) -> Arrays:
            probabilities = np.exp(gather_candidates(scores, candidates) - _LOG_PROB_RANGE)
            return {"is_enabled": is_enabled, "probability": probabilities * is_enabled}

        return SignalOutput({"shifted_log_prob": scores}, compute_features)

    @cached_property
    def _scorer(self) -> CosignScorer:
        scorer: CosignScorer = self.models["cosign"]
        return scorer.bind_graph(self.graph)
