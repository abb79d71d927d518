"""KERMIT's training batches: queries, their in-batch candidates, and which pairs are positives."""

from dataclasses import dataclass

import numpy as np

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import find_sorted
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.training.sampler import QueryGroupSampler


@dataclass(frozen=True)
class KermitBatch:
    """The queries of one training step, and the entities that they are scored against."""

    queries: Queries
    query_indices: np.ndarray  # [queries]: indices into `KermitBatchSampler.queries`
    entities: np.ndarray  # [entities]: the sampled answers, unique and sorted
    answer_mask: np.ndarray  # bool [queries, entities]: the pair is a training fact, so never a negative
    positive_mask: np.ndarray  # bool [queries, entities]: the answers that contribute to the loss


class KermitBatchSampler:
    """Maps a step to its `KermitBatch`, deterministically for a `seed`. `queries` are the graph's distinct queries."""

    def __init__(self, graph: Graph, settings: KermitSettings, seed: int) -> None:
        self._graph = graph
        self._has_single_positive = settings.positives == "single"
        group_size = 1 if self._has_single_positive else settings.answers_per_query
        self._sampler = QueryGroupSampler(graph.facts, settings.training.batch_size, group_size, seed)
        self.queries = self._sampler.queries
        self.steps_per_epoch = self._sampler.steps_per_epoch

    def __getitem__(self, step: int) -> KermitBatch:
        sample = self._sampler[step]
        entities, sampled_columns = np.unique(sample.answers, return_inverse=True)
        queries = self.queries[sample.query_indices]

        known_answers = self._graph.get_answers(queries)
        columns = find_sorted(entities, known_answers.values)
        is_in_batch = columns >= 0
        answer_mask = np.zeros((len(queries), len(entities)), bool)
        answer_mask[known_answers.row_indices[is_in_batch], columns[is_in_batch]] = True
        positive_mask = answer_mask
        if self._has_single_positive:
            positive_mask = np.zeros_like(answer_mask)
            positive_mask[sample.group_indices, sampled_columns] = True
        return KermitBatch(queries, sample.query_indices, entities, answer_mask, positive_mask)
