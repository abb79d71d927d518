"""The `kermit` signal: a trained KERMIT bi-encoder's score, as an input of the fused ranker."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from kgc_ray.graph.facts import Queries
from kgc_ray.models.kermit.scorer import KermitScorer
from kgc_ray.signals.base import Arrays, SignalOutput, gather_log_softmax
from kgc_ray.signals.linear_algebra import compute_dense_products
from kgc_ray.signals.registry import register_signal
from kgc_ray.signals.shared_model import SharedModelSignal
from kgc_ray.signals.similarity import compute_query_entity_similarity, score_by_similarity


@register_signal
class KermitSignal(SharedModelSignal):
    """KERMIT's logit and embedding similarity. Outputs are 0 in a fold, and for a relation with no training facts."""

    name = "kermit"
    shared_models: ClassVar[dict[str, type]] = {"kermit": KermitScorer}

    def score_queries(self, queries: Queries) -> SignalOutput:
        is_enabled = self._compute_enabled_mask(queries)
        if is_enabled.any():
            cosines = self._scorer.compute_text_scores(queries).cpu().numpy()
            logits = cosines.clip(min=0) / self._scorer.settings.temperature
            embeddings = self._embeddings
            query_embeddings = embeddings[queries.entities] * (queries.entities >= 0)[:, None]
            similarity = compute_dense_products(query_embeddings, embeddings)
        else:
            logits = similarity = np.zeros((len(queries), len(self.graph.entities)), np.float32)
            embeddings = np.zeros((len(self.graph.entities), 1), np.float32)
        similarity_output = score_by_similarity(self.graph, queries, similarity * is_enabled, embeddings)

        def compute_features(candidates: np.ndarray) -> Arrays:
            pooled_logits = compute_query_entity_similarity(
                self.graph.relation_adjacency, queries.entities, queries.relations, candidates, logits
            )
            features = {
                "log_prob": gather_log_softmax(logits, candidates),
                "candidate_neighbour_logit_max": pooled_logits["candidate_neighbour_similarity_max"],
                "candidate_neighbour_logit_mean": pooled_logits["candidate_neighbour_similarity_mean"],
                **similarity_output.compute_features(candidates),
            }
            return {"is_enabled": is_enabled} | {name: feature * is_enabled for name, feature in features.items()}

        return SignalOutput({"logit": logits * is_enabled} | similarity_output.dense_scores, compute_features)

    def get_entity_embeddings(self) -> np.ndarray:
        return self._embeddings

    @cached_property
    def _scorer(self) -> KermitScorer:
        scorer: KermitScorer = self.models["kermit"]
        return scorer.bind_graph(self.graph)

    @cached_property
    def _embeddings(self) -> np.ndarray:
        return self._scorer.get_entity_embeddings()
