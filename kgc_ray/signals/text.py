"""The `text` signal, and the base class of all signals that use the frozen text encoder."""

from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import sparse

from kgc_ray.graph.facts import Queries
from kgc_ray.nn.frozen import FrozenTextEncoder
from kgc_ray.signals.base import Arrays, Signal, SignalOutput
from kgc_ray.signals.linear_algebra import compute_candidate_products, compute_dense_products, normalize_rows
from kgc_ray.signals.similarity import score_by_similarity


class TextSignal(Signal):
    """A signal that requires the shared frozen text encoder."""

    shared_models: ClassVar[dict[str, type]] = {"text": FrozenTextEncoder}

    @property
    def encoder(self) -> FrozenTextEncoder:
        """The shared frozen text encoder."""
        encoder: FrozenTextEncoder = self.models["text"]
        return encoder

    @cached_property
    def text_embeddings(self) -> np.ndarray:
        """[entities, dim]: the L2-normalized embedding of each entity's text."""
        return self.encoder.embed_entities(self.graph.entities)

    @cached_property
    def answer_centroids(self) -> np.ndarray:
        """[directed relations, dim]: the L2-normalized centroid of the text embeddings of each relation's answers."""
        return normalize_rows(self.graph.answer_counts.sqrt() @ self.text_embeddings)


class TextSimilaritySignal(TextSignal):
    """Cosine similarities between the text of a candidate, the query entity, their neighbours and known answers."""

    name = "text"

    def score_queries(self, queries: Queries) -> SignalOutput:
        embeddings = self.text_embeddings
        query_embeddings = self.encoder.embed_query_entities(self.graph.entities, queries)
        query_neighbourhoods = self._neighbourhood_centroids[queries.entities] * (queries.entities >= 0)[:, None]
        similarity = compute_dense_products(query_embeddings, embeddings)
        similarity_output = score_by_similarity(self.graph, queries, similarity, embeddings)

        def compute_features(candidates: np.ndarray) -> Arrays:
            candidate_cosines = compute_candidate_products(
                embeddings, candidates, query_neighbourhoods, self.answer_centroids[queries.relations]
            )
            neighbourhood_cosines = compute_candidate_products(
                self._neighbourhood_centroids, candidates, query_embeddings, query_neighbourhoods
            )
            query_centroids = self.answer_centroids[queries.relations ^ 1]
            return similarity_output.compute_features(candidates) | {
                "query_neighbourhood_cosine": candidate_cosines[0],
                "answer_centroid_cosine": candidate_cosines[1],
                "candidate_neighbourhood_cosine": neighbourhood_cosines[0],
                "neighbourhoods_cosine": neighbourhood_cosines[1],
                "query_centroid_cosine": (query_embeddings * query_centroids).sum(axis=1, keepdims=True),
            }

        return SignalOutput(similarity_output.dense_scores, compute_features)

    def get_entity_embeddings(self) -> np.ndarray:
        return self.text_embeddings

    @cached_property
    def _neighbourhood_centroids(self) -> np.ndarray:
        """[entities, dim]: the L2-normalized sum of the neighbours' embeddings, weighted by 1 / sqrt(degree)."""
        neighbours = self.graph.neighbours
        entity_count = len(self.graph.entities)
        weights = (self.graph.degrees[neighbours.values] ** -0.5).astype(np.float32)
        matrix = sparse.csr_array((weights, (neighbours.row_indices, neighbours.values)), (entity_count, entity_count))
        sums = matrix @ self.text_embeddings
        return normalize_rows(sums, out=sums)
