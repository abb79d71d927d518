"""The `regression` signal: a ridge regression of each frequent fact on an entity's other facts (EASE, Steck 2019).

An item is a (directed relation, target) pair, and an entity has the items of its facts. Unlike counted rules,
correlated items divide their weight between them, and a weight can be negative.
"""

from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.jit import kernel
from kgc_ray.graph.lookups import binary_search
from kgc_ray.settings import Settings
from kgc_ray.signals.base import (
    Arrays,
    FitContext,
    Signal,
    SignalOutput,
    compute_soft_log,
    gather_candidates,
    map_relation_indices,
)

_MAX_ITEMS = 6_000  # at effort 1
_MIN_ITEM_FREQUENCY = 4  # entities that have the item
_RIDGE_PENALTY = 25.0
_DEGREE_EXPONENT = 0.25  # of the factor that scales down an entity above the median degree


def _select_item_groups(graph: Graph, effort: float) -> np.ndarray:
    """Return the indices of the largest adjacency groups. A group is one item, which each of its targets has."""
    sizes = graph.relation_adjacency.group_sizes
    groups = np.argsort(-sizes, kind="stable")[: round(_MAX_ITEMS * min(effort, 2) ** (1 / 3))]
    return groups[sizes[groups] >= _MIN_ITEM_FREQUENCY]


def _build_design_matrix(graph: Graph, group_items: np.ndarray, item_count: int) -> sparse.csr_array:
    """Return [entities, items], where `group_items` is the item index of each adjacency group, or -1."""
    adjacency = graph.relation_adjacency
    edge_items = group_items.repeat(adjacency.group_sizes)
    degrees = np.diff(adjacency.edge_offsets[adjacency.group_offsets])
    entities = adjacency.targets[edge_items >= 0]
    relative_degrees = degrees[entities] / np.median(degrees[degrees > 0])
    values = np.minimum(relative_degrees**-_DEGREE_EXPONENT, 1).astype(np.float32)
    return sparse.csr_array((values, (entities, edge_items[edge_items >= 0])), (len(graph.entities), item_count))


class EaseSignal(Signal):
    """Predicts the item (relation, candidate) for the query entity, and the inverse item for the candidate."""

    name = "regression"

    @classmethod
    def is_applicable(cls, graph: Graph) -> bool:
        return len(_select_item_groups(graph, 1.0)) > 1

    @classmethod
    def estimate_flops(cls, graph: Graph, settings: Settings, effort: float) -> float:
        return 2.5 * len(_select_item_groups(graph, effort)) ** 3

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        graph = context.graph.train
        adjacency = graph.relation_adjacency
        groups = _select_item_groups(graph, context.effort)
        group_items = np.full(len(adjacency.relations), -1)
        group_items[groups] = np.arange(len(groups))
        design = _build_design_matrix(graph, group_items, len(groups))
        gram = torch.from_numpy((design.T @ design).toarray())
        gram.diagonal().add_(_RIDGE_PENALTY)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        # [predicted item, input item]. The zero diagonal stops an item from predicting itself.
        weights = inverse.div_(-inverse.diagonal()[:, None].clone()).fill_diagonal_(0).half().numpy()
        return {
            "relations": adjacency.relations[groups] ^ 1,
            "targets": adjacency.group_entities[groups],
            "weights": weights,
        }

    def score_queries(self, queries: Queries) -> SignalOutput:
        item_table = self._item_table
        scores = np.zeros((len(queries), len(self.graph.entities)), np.float32)
        for relation in np.unique(queries.relations):
            rows = np.flatnonzero((queries.relations == relation) & (queries.entities >= 0))
            span = slice(*item_table.indptr[relation : relation + 2])
            pairs = np.meshgrid(queries.entities[rows].astype(np.int64), item_table.data[span] - 1, indexing="ij")
            scores[rows[:, None], item_table.indices[span]] = _predict_items(*self._model_arrays, *pairs)
        inverse_items = _find_items(
            item_table.indptr, item_table.indices, item_table.data, queries.relations ^ 1, queries.entities
        )[:, None]

        def compute_features(candidates: np.ndarray) -> Arrays:
            forward = gather_candidates(scores, candidates)
            inverse = _predict_items(*self._model_arrays, candidates, inverse_items.repeat(candidates.shape[1], 1))
            return {
                "prediction": forward,
                "prediction_arcsinh": np.arcsinh(forward * 50),
                "has_no_prediction": forward == 0,
                "inverse_prediction": inverse,
                "inverse_prediction_arcsinh": np.arcsinh(inverse * 50),
                "has_no_inverse_item": inverse_items < 0,
            }

        return SignalOutput({"log_prediction": compute_soft_log(scores, 1e-2)}, compute_features)

    @cached_property
    def _item_table(self) -> sparse.csr_array:
        """[directed relations, entities] of the context graph: each item's index plus 1."""
        graph = self.graph
        relations = map_relation_indices(graph, self.training_graph)[self.parameters["relations"]]
        targets = graph.entities.find_indices(self.training_graph.entities)[self.parameters["targets"]]
        items = np.flatnonzero((relations >= 0) & (targets >= 0))
        return sparse.csr_array((items + 1, (relations[items], targets[items])), graph.answer_counts.shape)

    @cached_property
    def _model_arrays(self) -> tuple[np.ndarray, ...]:
        """The leading arguments of `_predict_items`: the context graph's design matrix as CSR, and the weights."""
        adjacency = self.graph.relation_adjacency
        group_items = self._item_table[adjacency.relations ^ 1, adjacency.group_entities] - 1
        design = _build_design_matrix(self.graph, group_items, len(self.parameters["relations"]))
        weights = torch.from_numpy(self.parameters["weights"]).float().numpy()
        return design.indptr, design.indices, design.data, weights


@kernel
def _find_items(
    offsets: np.ndarray, targets: np.ndarray, values: np.ndarray, relations: np.ndarray, entities: np.ndarray
) -> np.ndarray:
    """Return the item index of each (relation, entity) pair, or -1. The first three arguments are the item table."""
    items = np.empty(len(relations), np.int64)
    for row, relation in enumerate(relations):
        index = binary_search(targets, offsets[relation], offsets[relation + 1], entities[row])
        items[row] = values[index] - 1 if index >= 0 else -1
    return items


@kernel
def _predict_items(
    offsets: np.ndarray,
    input_items: np.ndarray,
    input_values: np.ndarray,
    weights: np.ndarray,
    entities: np.ndarray,
    items: np.ndarray,
) -> np.ndarray:
    """Return the prediction for each pair of `entities` and `items`, which have one 2-D shape. Item -1 gives 0."""
    predictions = np.zeros(entities.shape, np.float32)
    for row, column in np.ndindex(entities.shape):
        entity = entities[row, column]
        item = items[row, column]
        for index in range(offsets[entity], offsets[entity + 1] if item >= 0 else 0):
            predictions[row, column] += input_values[index] * weights[item, input_items[index]]
    return predictions
