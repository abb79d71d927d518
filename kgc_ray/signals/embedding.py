"""The `embedding` and `temporal-embedding` signals: ComplEx scores, and the similarity of ComplEx embeddings."""

from functools import cached_property
from math import ceil
from typing import ClassVar

import numpy as np
import torch

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.nn.linear import linear
from kgc_ray.settings import Settings
from kgc_ray.signals.base import CONTINUED_STEP_FRACTION, Arrays, FitContext, Signal, SignalOutput, gather_log_softmax
from kgc_ray.signals.complex_task import ComplexTask, find_periods, multiply_complex
from kgc_ray.signals.linear_algebra import (
    compute_candidate_products,
    compute_dense_products,
    compute_norms,
    normalize_rows,
)
from kgc_ray.signals.settings import EmbeddingSettings
from kgc_ray.signals.similarity import score_by_similarity
from kgc_ray.signals.softmax_task import plan_batches
from kgc_ray.training import loop
from kgc_ray.training.settings import TrainingSettings

_LEARNING_RATE = 0.2
_CONTINUED_LEARNING_RATE = 0.03  # lower, since Adagrad's accumulators start again from zero
_DIM = 384
_TEMPORAL_GRAPH_DIM = 256
_SPARSE_GRAPH_DIM = 128
_MIN_EXAMPLES_PER_ENTITY = 10  # a graph with fewer is sparse
_MAX_TABLE_SIZE = 2**27  # entities × dim
_EPOCHS = 16  # for a dim above _TEMPORAL_GRAPH_DIM
_LOW_DIM_EPOCHS = 10  # for any other dim
_STEP_RANGE = (300, 6_000)  # at effort 1
_IMPUTED_NORM_QUANTILE = 0.25  # of the trained embeddings' norms: typical of an entity with few facts


class EmbeddingSignal(Signal):
    """ComplEx, with a separate embedding for each direction of a relation."""

    name = "embedding"
    is_temporal: ClassVar[bool] = False

    @classmethod
    def _plan_training(cls, graph: Graph, settings: EmbeddingSettings, effort: float) -> tuple[int, int, int]:
        """Return the embedding dim, the batch size and the step count."""
        example_count = 2 * len(graph.facts) if cls.is_temporal else len(graph.relation_adjacency.targets)
        if example_count < _MIN_EXAMPLES_PER_ENTITY * len(graph.entities):
            dim = _SPARSE_GRAPH_DIM
        else:
            dim = _TEMPORAL_GRAPH_DIM if graph.is_temporal else _DIM
        dim = settings.embedding_width or max(16, min(dim, _MAX_TABLE_SIZE // len(graph.entities) // 16 * 16))
        if settings.embedding_epochs:
            return dim, *plan_batches(example_count, settings.embedding_epochs, (1, 2**62), 1.0)
        epochs = _EPOCHS if dim > _TEMPORAL_GRAPH_DIM else _LOW_DIM_EPOCHS
        return dim, *plan_batches(example_count, epochs, _STEP_RANGE, effort)

    @classmethod
    def estimate_flops(cls, graph: Graph, settings: Settings, effort: float) -> float:
        dim, batch_size, step_count = cls._plan_training(graph, EmbeddingSettings.from_settings(settings), effort)
        return step_count * (3e8 + 5 * batch_size * min(batch_size, len(graph.entities)) * (dim + 64) / 2)

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        settings = EmbeddingSettings.from_settings(context.settings)
        dim, batch_size, step_count = cls._plan_training(context.graph.train, settings, context.effort)
        return cls._train_embeddings(context, dim, batch_size, step_count)

    def continue_fit(self, context: FitContext) -> Arrays:
        settings = EmbeddingSettings.from_settings(context.settings)
        dim, batch_size, step_count = self._plan_training(self.training_graph, settings, context.effort)
        initial = self.parameters | {"entities": self.bind_graph(context.graph.train).get_entity_embeddings()}
        arrays = self._train_embeddings(context, dim, batch_size, ceil(CONTINUED_STEP_FRACTION * step_count), initial)
        return arrays | {"entities": arrays["entities"].astype(np.float16)}  # halves the size of this second table

    @classmethod
    def _train_embeddings(
        cls, context: FitContext, dim: int, batch_size: int, step_count: int, initial: Arrays | None = None
    ) -> Arrays:
        graph = context.graph.train
        settings = EmbeddingSettings.from_settings(context.settings)
        task = ComplexTask(
            graph, settings, dim, batch_size, context.seed, temporal=cls.is_temporal, negatives=context.negatives
        )
        if initial:
            task.import_parameters(initial)
        learning_rate = _CONTINUED_LEARNING_RATE if initial else _LEARNING_RATE
        training = TrainingSettings.from_step_count(step_count, batch_size, learning_rate, max_gradient_norm=None)
        loop.train_component(task, training, context.seed, context.directory, cls.name)
        return task.export_parameters()

    def score_queries(self, queries: Queries) -> SignalOutput:
        embeddings = self._embeddings
        is_enabled, query_entities = self._embed_query_entities(queries)
        relations = self._embed_relations(queries.relations, queries.times)
        # One matmul for both results, since reading the table dominates the cost of a small batch.
        query_vectors = [multiply_complex(query_entities, relations).numpy(), normalize_rows(query_entities.numpy())]
        scores, similarity = np.split(compute_dense_products(np.concatenate(query_vectors), embeddings), 2)
        similarity /= self._norms
        # Scores with the relation's mean query entity are the baseline for what is specific to this query entity.
        mean_entities = torch.from_numpy(self._answer_centroids[queries.relations ^ 1])
        inverse_relations = self._embed_relations(queries.relations ^ 1, queries.times)
        probes = [
            multiply_complex(inverse_relations, query_entities, conjugate=True).numpy(),
            multiply_complex(inverse_relations, mean_entities, conjugate=True).numpy(),
            multiply_complex(mean_entities, relations).numpy(),
        ]
        similarity_output = score_by_similarity(self.graph, queries, similarity, self._normalized_embeddings)

        def compute_features(candidates: np.ndarray) -> Arrays:
            inverse, inverse_baseline, baseline = compute_candidate_products(embeddings, candidates, *probes)
            features = {
                "inverse_score": inverse,
                "inverse_baseline_score": inverse_baseline,
                "baseline_score": baseline,
                "inverse_score_margin": inverse - inverse_baseline,
                "log_prob": gather_log_softmax(scores, candidates),
                **similarity_output.compute_features(candidates),
            }
            # The embeddings were trained on the facts of a relation that the context graph may mask.
            return {name: feature * is_enabled[:, None] for name, feature in features.items()}

        return SignalOutput({"score": scores} | similarity_output.dense_scores, compute_features)

    def get_entity_embeddings(self) -> np.ndarray:
        return self._embeddings

    def _score_all(self, queries: Queries) -> torch.Tensor:
        """Return the ComplEx scores from one matmul, without the similarities that only the combiner needs."""
        _, query_entities = self._embed_query_entities(queries)
        query_vectors = multiply_complex(query_entities, self._embed_relations(queries.relations, queries.times))
        return linear(query_vectors, torch.from_numpy(self._embeddings))

    def _embed_query_entities(self, queries: Queries) -> tuple[np.ndarray, torch.Tensor]:
        """Return whether each query has a known entity and a trained relation, and its entity's embedding or zeros."""
        is_enabled = (self._training_relation_indices[queries.relations] >= 0) & (queries.entities >= 0)
        return is_enabled, torch.from_numpy(self._embeddings[queries.entities] * is_enabled[:, None])

    def _embed_relations(self, relations: np.ndarray, days: np.ndarray) -> torch.Tensor:
        """Return [len(relations), dim]: the embedding of each directed relation on its day."""
        rows = np.maximum(self._training_relation_indices[relations], 0)
        embeddings = torch.from_numpy(self.parameters["relations"][rows])
        if not self.is_temporal:
            return embeddings
        periods = torch.from_numpy(self.parameters["periods"][find_periods(self.parameters["period_starts"], days)])
        return embeddings + multiply_complex(torch.from_numpy(self.parameters["turning"][rows]), periods)

    @cached_property
    def _embeddings(self) -> np.ndarray:
        """[entities, dim] for the context graph.

        An entity with no fact in it has zeros. One with no training fact is imputed from its trained neighbours: its
        direction is the sum of the query vectors that it answers.
        """
        graph = self.graph
        rows = self.training_graph.entities.find_indices(graph.entities)
        is_trained = (rows >= 0) & (self.training_graph.degrees[rows] > 0) & (graph.degrees > 0)
        embeddings = self.parameters["entities"].take(rows * is_trained, axis=0).astype(np.float32, copy=False)
        embeddings[~is_trained] = 0
        has_one_trained_entity = is_trained[graph.facts.heads] != is_trained[graph.facts.tails]
        queries, answers = graph.facts[has_one_trained_entity].to_queries()
        usable_rows = np.flatnonzero(~is_trained[answers] & (self._training_relation_indices[queries.relations] >= 0))
        if len(usable_rows):
            queries = queries[usable_rows]
            new_entities, sum_rows = np.unique(answers[usable_rows], return_inverse=True)
            query_vectors = multiply_complex(
                torch.from_numpy(embeddings[queries.entities]), self._embed_relations(queries.relations, queries.times)
            )
            sums = query_vectors.new_zeros(len(new_entities), embeddings.shape[1])
            sums.index_add_(0, torch.from_numpy(sum_rows), query_vectors)
            norm = np.quantile(compute_norms(embeddings)[is_trained], _IMPUTED_NORM_QUANTILE)
            embeddings[new_entities] = normalize_rows(sums.numpy()) * norm
        return embeddings

    @cached_property
    def _answer_centroids(self) -> np.ndarray:
        """[directed relations, dim]: the mean embedding of each relation's answers."""
        counts = self.graph.answer_counts
        return np.asarray(counts @ self._embeddings / np.maximum(counts.sum(axis=1), 1)[:, None], np.float32)

    @cached_property
    def _norms(self) -> np.ndarray:
        return compute_norms(self._embeddings)

    @cached_property
    def _normalized_embeddings(self) -> np.ndarray:
        return np.asarray(self._embeddings / self._norms[:, None], np.float32)


class TemporalEmbeddingSignal(EmbeddingSignal):
    """ComplEx whose relation embeddings depend on the query's day."""

    name = "temporal-embedding"
    is_temporal = True

    @classmethod
    def is_applicable(cls, graph: Graph) -> bool:
        return graph.is_temporal
