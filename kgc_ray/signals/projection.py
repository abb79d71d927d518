"""The `projection` signal: a small network that maps an entity's frozen text embedding to those of its answers."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.settings import Settings
from kgc_ray.signals.base import CONTINUED_STEP_FRACTION, Arrays, FitContext, SignalOutput, gather_log_softmax
from kgc_ray.signals.linear_algebra import compute_candidate_products, compute_dense_products
from kgc_ray.signals.softmax_task import SoftmaxTask, plan_batches
from kgc_ray.signals.text import TextSignal
from kgc_ray.training import loop
from kgc_ray.training.settings import TrainingSettings

_HIDDEN_DIM = 512
_OUTPUT_DIM = 256
_LEARNING_RATE = 3e-3
_CONTINUED_LEARNING_RATE = 3e-4
_WEIGHT_DECAY = 0.1
_EPOCHS = 5
_STEP_RANGE = (150, 700)  # at effort 1

_Weights = dict[str, torch.Tensor]


def _project_entities(weights: _Weights, texts: torch.Tensor) -> torch.Tensor:
    """Map text embeddings, [entities, text dim], to [entities, output dim]."""
    return texts @ weights["shared"]


def _project_queries(
    weights: _Weights, texts: torch.Tensor, projected: torch.Tensor, relations: torch.Tensor
) -> torch.Tensor:
    """Return [queries, output dim]: a hidden layer that the relation modulates (FiLM), plus a gated `projected`."""
    modulation = weights["relations"].index_select(0, relations)
    gain, shift, residual_gate = modulation.split([_HIDDEN_DIM, _HIDDEN_DIM, _OUTPUT_DIM], dim=1)
    hidden = torch.addcmul(shift, texts @ weights["hidden"], 1 + gain).relu()
    return torch.addmm(projected * (1 + residual_gate), hidden, weights["out"])


class _ProjectionTask(SoftmaxTask):
    def __init__(self, graph: Graph, texts: np.ndarray, batch_size: int, seed: int) -> None:
        super().__init__(graph, batch_size, seed, ignore_times=True)
        generator = torch.Generator().manual_seed(seed)
        text_dim = texts.shape[1]
        modulation_shape = (2 * len(graph.relations), 2 * _HIDDEN_DIM + _OUTPUT_DIM)
        self.texts: torch.Tensor
        self.register_buffer("texts", torch.from_numpy(texts), persistent=False)
        self.weights = nn.ParameterDict(
            {
                "shared": nn.init.orthogonal_(torch.empty(text_dim, _OUTPUT_DIM), gain=4, generator=generator),
                "hidden": torch.randn(text_dim, _HIDDEN_DIM, generator=generator) * 0.5,
                "out": torch.zeros(_HIDDEN_DIM, _OUTPUT_DIM),
                "relations": torch.randn(modulation_shape, generator=generator) * 0.3,
            }
        )

    def forward(self, step: int) -> torch.Tensor:
        batch = self.sample_batch(step)
        weights = dict(self.weights)
        texts = self.texts.index_select(0, batch.entities)
        entity_vectors = _project_entities(weights, texts)
        query_texts = texts.index_select(0, batch.query_columns)
        projected = entity_vectors.index_select(0, batch.query_columns)
        query_vectors = _project_queries(weights, query_texts, projected, batch.relations)
        return self.compute_softmax_loss(batch, query_vectors, entity_vectors, mask_query_entity=True)


class ProjectionSignal(TextSignal):
    """A bi-encoder over frozen text embeddings, which trains in seconds."""

    name = "projection"

    @classmethod
    def estimate_flops(cls, graph: Graph, settings: Settings, effort: float) -> float:
        batch_size, step_count = plan_batches(len(graph.relation_adjacency.targets), _EPOCHS, _STEP_RANGE, effort)
        return step_count * (3e8 + batch_size * (3e6 + 5 * min(batch_size, len(graph.entities)) * _OUTPUT_DIM))

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        return cls._train_network(context, context.effort, _LEARNING_RATE, {})

    def continue_fit(self, context: FitContext) -> Arrays:
        effort = CONTINUED_STEP_FRACTION * context.effort
        return self._train_network(context, effort, _CONTINUED_LEARNING_RATE, self.parameters)

    @classmethod
    def _train_network(cls, context: FitContext, effort: float, learning_rate: float, initial: Arrays) -> Arrays:
        graph = context.graph.train
        example_count = len(graph.relation_adjacency.targets)
        batch_size, step_count = plan_batches(example_count, _EPOCHS, _STEP_RANGE, effort)
        task = _ProjectionTask(graph, context.models["text"].embed_entities(graph.entities), batch_size, context.seed)
        for name, array in initial.items():  # a new relation keeps its random rows
            task.weights[name].data[: len(array)] = torch.from_numpy(array)
        training = TrainingSettings.from_step_count(step_count, batch_size, learning_rate, weight_decay=_WEIGHT_DECAY)
        loop.train_component(task, training, context.seed, context.directory, cls.name)
        return {name: weight.detach().cpu().numpy() for name, weight in task.weights.items()}

    def score_queries(self, queries: Queries) -> SignalOutput:
        relations = torch.from_numpy(self._training_relation_indices[queries.relations])
        is_enabled = (relations >= 0).numpy()[:, None]
        texts = torch.from_numpy(self.encoder.embed_query_entities(self.graph.entities, queries))
        projected = _project_entities(self._weights, texts)
        query_vectors = _project_queries(self._weights, texts, projected, relations.clamp_min(0)).numpy() * is_enabled
        scores = compute_dense_products(query_vectors, self._entity_vectors)
        rows = np.flatnonzero(queries.entities >= 0)
        scores[rows, queries.entities[rows]] = 0  # the query entity's logit is also 0 in training

        def compute_features(candidates: np.ndarray) -> Arrays:
            (similarity,) = compute_candidate_products(self._entity_vectors, candidates, projected.numpy())
            return {
                "log_prob": gather_log_softmax(scores, candidates) * is_enabled,
                "projected_similarity": similarity * is_enabled,
            }

        return SignalOutput({"score": scores}, compute_features)

    @cached_property
    def _weights(self) -> _Weights:
        return {name: torch.from_numpy(array) for name, array in self.parameters.items()}

    @cached_property
    def _entity_vectors(self) -> np.ndarray:
        return _project_entities(self._weights, torch.from_numpy(self.text_embeddings)).numpy()
