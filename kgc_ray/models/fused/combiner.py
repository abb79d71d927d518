"""The combiner: an ensemble of small networks that add a correction to each first-stage log-probability.

Each member is trained without one fold of the queries. Inference averages the members. Validation scores a query with
the member that was not trained on it.
"""

import numpy as np
import torch
from torch import nn

from kgc_ray.graph.facts import Queries

MEMBER_COUNT = 4  # networks in the ensemble
CONTEXT_CANDIDATE_COUNT = 16  # top candidates that are mean-pooled into the listwise context vector

_HIDDEN_DIM = 96
_MAX_STANDARDIZED_VALUE = 8.0  # bounds the absolute value of a standardized feature


def assign_held_out_members(queries: Queries, is_new_relation: np.ndarray) -> np.ndarray:
    """Return the index of the member that is not trained on each query. All queries of a new relation share one."""
    hashes = np.where(is_new_relation, 0, queries.entities).astype(np.int64) * 0x9E3779B1 >> 13
    return np.asarray((hashes + queries.relations // 2) % MEMBER_COUNT)


class Combiner(nn.Module):
    """`MEMBER_COUNT` two-layer networks, evaluated as one batch. The attribute names are keys of stored tensors."""

    def __init__(self, feature_count: int, relation_count: int, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)

        def create_weight(input_dim: int, output_dim: int, gain: float = 1.0) -> nn.Parameter:
            values = torch.randn(MEMBER_COUNT, input_dim, output_dim, generator=generator)
            return nn.Parameter(values * gain / input_dim**0.5)

        self.first = create_weight(feature_count, _HIDDEN_DIM)
        self.second = create_weight(_HIDDEN_DIM, _HIDDEN_DIM)
        # Maps the listwise context to a bias of the second layer, and to the correction of the remainder.
        self.rivals = create_weight(_HIDDEN_DIM, _HIDDEN_DIM + 1, 0.1)
        self.last = create_weight(_HIDDEN_DIM, 1, 0.0)
        self.biases = nn.Parameter(torch.zeros(MEMBER_COUNT * (2 * _HIDDEN_DIM + 1)))
        # Biases by directed relation. The last row, index -1, is for a relation with no training facts.
        self.relations = create_weight(relation_count + 1, 2 * _HIDDEN_DIM + 1, 0.0)
        self.means: torch.Tensor
        self.scales: torch.Tensor
        self.register_buffer("means", torch.zeros(feature_count))
        self.register_buffer("scales", torch.ones(feature_count))  # 0 for a feature that was constant in training

    def standardize(self, features: torch.Tensor) -> torch.Tensor:
        """Return [..., features] centred, scaled and clipped with the training statistics."""
        return ((features - self.means) * self.scales).clamp_(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE)

    def forward(self, features: torch.Tensor, relations: torch.Tensor) -> torch.Tensor:
        """Map [members, queries, k, features] and [members, queries] to corrections, [members, queries, k + 1].

        The last column is for the remainder: all entities outside the shortlist.
        """
        shape = features.shape[1:3]
        members = torch.arange(MEMBER_COUNT, device=features.device)[:, None]
        biases = self.relations[members, relations] + self.biases.view(MEMBER_COUNT, 1, -1)
        hidden = (features.flatten(1, 2) @ self.first).unflatten(1, shape)
        hidden = hidden.add_(biases[:, :, None, :_HIDDEN_DIM]).relu_()
        context = hidden[:, :, :CONTEXT_CANDIDATE_COUNT].mean(dim=2) @ self.rivals + biases[..., _HIDDEN_DIM:]
        hidden = (hidden.flatten(1, 2) @ self.second).unflatten(1, shape).add_(context[:, :, None, :-1]).relu_()
        corrections = (self.last.mT @ hidden.flatten(1, 2).mT).view(MEMBER_COUNT, *shape)
        return torch.cat([corrections, context[..., -1:]], dim=2)
