"""Training ComplEx with N3 and relation prediction, or its temporal form, where a relation depends on the period."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.signals.base import Arrays
from kgc_ray.signals.settings import EmbeddingSettings
from kgc_ray.signals.softmax_task import SoftmaxTask
from kgc_ray.training.adagrad import RowAdagrad
from kgc_ray.training.settings import TrainingSettings

_MAX_PERIODS = 512  # the distinct days are divided into at most this many periods
_SMOOTHING_PERIODS = 4.0  # the decay length of the kernel that smooths period embeddings
_INITIAL_STD = 1e-2


def multiply_complex(left: torch.Tensor, right: torch.Tensor, *, conjugate: bool = False) -> torch.Tensor:
    """Return `left` times `right`, or times its conjugate. A vector holds real parts, then imaginary parts."""
    a, b = left.chunk(2, dim=-1)
    c, d = right.chunk(2, dim=-1)
    sign = -1 if conjugate else 1
    return torch.cat([torch.addcmul(a * c, b, d, value=-sign), torch.addcmul(a * d, b, c, value=sign)], dim=-1)


def find_periods(starts: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return the period index of each of `days`, where `starts` holds each period's first day in ascending order."""
    return np.maximum(np.searchsorted(starts, days, side="right") - 1, 0)


class ComplexTask(SoftmaxTask):
    """The embedding tables and their loss. With `temporal`, a relation is `relations + turning * periods`."""

    def __init__(
        self,
        graph: Graph,
        settings: EmbeddingSettings,
        dim: int,
        batch_size: int,
        seed: int,
        *,
        temporal: bool,
        negatives: Facts | None = None,
    ) -> None:
        super().__init__(graph, batch_size, seed, ignore_times=not temporal, negatives=negatives)
        self._is_temporal = temporal
        self._penalty_weight = settings.temporal_penalty if temporal else settings.embedding_penalty
        self._relation_loss_weight = settings.relation_loss
        generator = torch.Generator().manual_seed(seed)

        def create_table(row_count: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(row_count, dim, generator=generator) * _INITIAL_STD)

        self.entities = create_table(len(graph.entities))
        self.relations = create_table(2 * len(graph.relations))
        if temporal:
            days = np.unique(graph.facts.times)
            self._period_starts = days[:: -(-len(days) // _MAX_PERIODS)]
            self.turning = create_table(2 * len(graph.relations))  # the time-dependent part of each relation
            self.periods = create_table(len(self._period_starts))
            indices = torch.arange(len(self._period_starts))
            decay = torch.exp(-(indices[:, None] - indices).abs() / _SMOOTHING_PERIODS)
            self.smoothing: torch.Tensor
            self.register_buffer("smoothing", functional.normalize(decay), persistent=False)

    def create_optimizer(self, settings: TrainingSettings) -> torch.optim.Optimizer:
        return RowAdagrad(self.parameters(), settings.learning_rate)

    def forward(self, step: int) -> torch.Tensor:
        batch = self.sample_batch(step)
        entities = functional.embedding(batch.entities, self.entities, sparse=True)
        distinct_relations, relation_rows = batch.relations.unique(return_inverse=True)
        relations = functional.embedding(distinct_relations, self.relations, sparse=True)
        query_entities = entities.index_select(0, batch.query_columns)
        query_relations = relations.index_select(0, relation_rows)

        answer_fractions = torch.bincount(batch.answer_columns, minlength=len(entities)) / len(batch.answer_columns)
        penalty = N3Regularizer.apply(entities, answer_fractions.index_add(0, batch.query_columns, batch.weights))
        penalty = penalty + N3Regularizer.apply(relations, torch.bincount(relation_rows, batch.weights))
        if self._is_temporal:
            periods = torch.as_tensor(find_periods(self._period_starts, batch.queries.times), device=entities.device)
            offsets = multiply_complex(
                self.turning.index_select(0, batch.relations), (self.smoothing @ self.periods).index_select(0, periods)
            )
            query_relations = query_relations + offsets
            penalty = penalty + N3Regularizer.apply(offsets, batch.weights)
        query_vectors = multiply_complex(query_entities, query_relations)
        loss = self.compute_softmax_loss(batch, query_vectors, entities) + self._penalty_weight * penalty
        if self._is_temporal or not self._relation_loss_weight:
            return loss

        query_rows = torch.arange(len(query_entities), device=entities.device)
        first_answers = batch.answer_columns[torch.searchsorted(batch.answer_rows, query_rows)]
        pairs = multiply_complex(query_entities, entities.index_select(0, first_answers), conjugate=True)
        relation_losses = functional.cross_entropy(pairs @ relations.T, relation_rows, reduction="none")
        return loss + self._relation_loss_weight * (relation_losses @ batch.weights)

    @torch.no_grad()
    def import_parameters(self, arrays: Arrays) -> None:
        """Start from `arrays`, exported for a graph whose indices this one extends. Zero rows stay random."""
        for name in ("entities", "relations", "turning") if self._is_temporal else ("entities", "relations"):
            rows = np.flatnonzero(arrays[name].any(axis=1))
            self.get_parameter(name)[rows] = torch.from_numpy(arrays[name][rows])
        if self._is_temporal:
            smoothed = arrays["periods"][find_periods(arrays["period_starts"], self._period_starts)]
            self.periods.copy_(torch.linalg.solve(self.smoothing, torch.from_numpy(smoothed)))

    @torch.no_grad()
    def export_parameters(self) -> Arrays:
        """Return the tables as NumPy arrays, with the period embeddings smoothed."""
        tensors: dict[str, torch.Tensor] = {"entities": self.entities, "relations": self.relations}
        if self._is_temporal:
            tensors |= {"turning": self.turning, "periods": self.smoothing @ self.periods}
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
        return arrays | {"period_starts": self._period_starts} if self._is_temporal else arrays


class N3Regularizer(torch.autograd.Function):
    """The weighted sum, over rows, of the cubed moduli. Unlike autograd's, its gradient is finite at 0."""

    @staticmethod
    def forward(context: Any, vectors: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        real, imaginary = vectors.chunk(2, dim=1)
        squares = (real * real).addcmul_(imaginary, imaginary)
        weighted_moduli = squares.sqrt().mul_(weights[:, None])
        context.save_for_backward(vectors, weighted_moduli)
        return weighted_moduli.flatten() @ squares.flatten()

    @staticmethod
    def backward(context: Any, output_gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        vectors, weighted_moduli = context.saved_tensors
        return (vectors.unflatten(1, (2, -1)) * (3 * output_gradient * weighted_moduli)[:, None]).flatten(1), None
