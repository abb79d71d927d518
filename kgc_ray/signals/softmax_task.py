"""The training task of a dot-product model, with a sampled softmax over the entities of each batch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.nn.linear import linear, pad_rows_for_matmul
from kgc_ray.training.loop import TrainingTask
from kgc_ray.training.sampler import QueryGroupSampler

_MAX_ANSWERS_PER_GROUP = 8  # a query with more answers is split into several groups
_TARGET_STEPS_PER_EPOCH = 64
_MIN_BATCH_SIZE = 64
_MAX_BATCH_SIZE = 2_048
_HARD_NEGATIVE_WEIGHT = 16.0  # in the softmax's denominator, of an answer that is known to be false


def plan_batches(example_count: int, epochs: int, step_range: tuple[int, int], effort: float) -> tuple[int, int]:
    """Return a batch size, and the step count of `epochs`, clipped to `step_range` and multiplied by `effort`."""
    batch_size = int(np.clip(example_count // _TARGET_STEPS_PER_EPOCH, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
    step_count = np.clip(epochs * -(-example_count // batch_size), *step_range)
    return batch_size, max(1, round(effort * step_count))


@dataclass(frozen=True)
class SampledBatch:
    """The queries and answers of one step. The other entities of the batch are the negatives."""

    queries: Queries
    weights: torch.Tensor  # [queries]: each query's fraction of the batch's answers
    entities: torch.Tensor  # the distinct query entities, answers and hard negatives
    query_columns: torch.Tensor  # [queries]: the index in `entities` of each query entity
    relations: torch.Tensor  # [queries]
    answer_rows: torch.Tensor  # [answers]: the index of each answer's query
    answer_columns: torch.Tensor  # [answers]: the index in `entities` of each answer
    corrections: torch.Tensor  # [entities]: added to the logits; -inf for an entity that is only a hard negative
    negative_rows: torch.Tensor  # [hard negatives]: the index of each one's query, which has at most one
    negative_columns: torch.Tensor  # [hard negatives]: the index in `entities` of each one


class SoftmaxTask(TrainingTask):
    """Samples batches of `graph`'s facts and computes their loss. A subclass implements `forward`.

    In each step, a query gets one of its false answers in `negatives` as a hard negative.
    """

    def __init__(
        self, graph: Graph, batch_size: int, seed: int, *, ignore_times: bool, negatives: Facts | None = None
    ) -> None:
        super().__init__()
        self._seed = seed
        facts = graph.facts.drop_times() if ignore_times else graph.facts
        self._sampler = QueryGroupSampler(facts, batch_size, _MAX_ANSWERS_PER_GROUP, seed)
        self.steps_per_epoch = self._sampler.steps_per_epoch
        self._negatives = Ragged.from_constant(0, np.zeros(len(self._sampler.queries), np.int64))
        if negatives:
            negatives = negatives.drop_times() if ignore_times else negatives
            negative_graph = Graph(graph.entities, graph.relations, negatives[~negatives.is_in(facts)])
            self._negatives = negative_graph.get_answers(self._sampler.queries)
        # The logQ correction: subtract from each logit the log-probability that its entity is in a batch.
        occurrences = np.bincount(
            self._sampler.queries.entities, self._sampler.occurrences_per_query, len(graph.entities)
        )
        probabilities = -np.expm1(-np.maximum(occurrences, 1) / self.steps_per_epoch)
        self.corrections: torch.Tensor
        self.register_buffer("corrections", torch.from_numpy(-np.log(probabilities)).float(), persistent=False)

    def sample_batch(self, step: int) -> SampledBatch:
        """Return the batch of `step`, which depends only on the seed and `step`."""
        batch = self._sampler[step]
        queries = self._sampler.queries[batch.query_indices]
        negative_rows = np.flatnonzero(self._negatives.lengths[batch.query_indices])
        negative_queries = batch.query_indices[negative_rows]
        offsets = np.random.default_rng([self._seed, step]).integers(self._negatives.lengths[negative_queries])
        negatives = self._negatives.values[self._negatives.starts[negative_queries] + offsets]
        entities, columns = np.unique(np.concatenate([queries.entities, batch.answers, negatives]), return_inverse=True)
        shared_count = len(queries) + len(batch.answers)
        is_shared = np.bincount(columns[:shared_count], minlength=len(entities)) > 0
        device = self.corrections.device

        def to_index(values: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(values, dtype=torch.int64, device=device)

        weights = np.bincount(batch.group_indices) / len(batch.group_indices)
        return SampledBatch(
            queries=queries,
            weights=torch.as_tensor(weights, dtype=torch.float32, device=device),
            entities=(entity_index := to_index(entities)),
            query_columns=to_index(columns[: len(queries)]),
            relations=to_index(queries.relations),
            answer_rows=to_index(batch.group_indices),
            answer_columns=to_index(columns[len(queries) : shared_count]),
            corrections=self.corrections[entity_index].where(torch.as_tensor(is_shared, device=device), -torch.inf),
            negative_rows=to_index(negative_rows),
            negative_columns=to_index(columns[shared_count:]),
        )

    def compute_softmax_loss(
        self,
        batch: SampledBatch,
        query_vectors: torch.Tensor,
        entity_vectors: torch.Tensor,
        *,
        mask_query_entity: bool = False,
    ) -> torch.Tensor:
        """Return the mean cross-entropy of the answers, from [queries, dim] and [batch entities, dim] vectors.

        With `mask_query_entity`, the logit of each query's own entity is 0.
        """
        entity_vectors, corrections = pad_rows_for_matmul(entity_vectors, batch.corrections, fill_value=-torch.inf)
        query_vectors, weights = pad_rows_for_matmul(query_vectors, batch.weights)
        logits = linear(query_vectors, entity_vectors, corrections)
        if len(batch.negative_rows):
            scores = (query_vectors[batch.negative_rows] * entity_vectors[batch.negative_columns]).sum(dim=1)
            logits.index_put_((batch.negative_rows, batch.negative_columns), scores + math.log(_HARD_NEGATIVE_WEIGHT))
        if mask_query_entity:
            logits.scatter_(1, batch.query_columns[:, None], 0.0)
        return torch.as_tensor(_CrossEntropy.apply(logits, batch.answer_rows, batch.answer_columns, weights))


class _CrossEntropy(torch.autograd.Function):
    """The mean cross-entropy of (row, column) targets. Its in-place gradient takes a third of autograd's passes."""

    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        gradient = logits.softmax(dim=1)
        loss = -gradient[rows, columns].clamp_min(1e-30).log().mean()
        gradient.mul_(weights[:, None])
        gradient.index_put_((rows, columns), gradient.new_tensor(-1 / len(rows)), accumulate=True)
        context.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(context: Any, output_gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return context.saved_tensors[0].mul_(output_gradient), None, None, None
