"""A trie of the entities' label tokens, stored as tensors for batched decoding."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from kgc_ray.graph.ragged import Ragged
from kgc_ray.training import hardware

ROOT = 0


@dataclass(frozen=True, eq=False)
class LabelTrie:
    """Nodes are in breadth-first order, so a node's children are a range of nodes and its entities one of `leaves`."""

    node_paths: Ragged  # a row for each entity: the nodes of its label, without the root
    unique_prefix_lengths: np.ndarray  # [entities]: length of the shortest prefix that no other label has
    tokens: torch.Tensor  # [nodes]: the token on the edge into each node
    parents: torch.Tensor  # [nodes]; -1 for the root
    child_offsets: torch.Tensor  # [nodes + 1]: node i has the children child_offsets[i]:child_offsets[i + 1]
    leaf_starts: torch.Tensor  # [nodes]: the entities below node i are leaves[leaf_starts[i]:leaf_ends[i]]
    leaf_ends: torch.Tensor  # [nodes]
    leaves: torch.Tensor  # [entities]: entity indices, in the lexicographic order of their labels

    @classmethod
    def from_labels(cls, labels: Ragged, root_token: int) -> Self:
        """Return the trie, on the CPU, of `labels`: a row of tokens for each entity, none a prefix of another."""
        entity_count = len(labels)
        padded_labels = np.full((entity_count, labels.lengths.max()), -1, np.int32)
        padded_labels[labels.row_indices, labels.positions] = labels.values
        order = np.lexsort(padded_labels.T[::-1])
        # Each level is [4, its nodes]: token, parent, leaf start and leaf end.
        levels = [np.array([[root_token], [-1], [0], [entity_count]])]
        node_count = 1
        padded_paths = np.zeros(padded_labels.shape, np.int32)
        # For each sorted label: whether its prefix differs from the previous label's, and that prefix's node.
        starts_prefix = np.arange(entity_count) == 0
        prefix_nodes = np.zeros(entity_count, np.int64)
        for depth, tokens in enumerate(padded_labels[order].T):
            starts_prefix[1:] |= tokens[1:] != tokens[:-1]
            starts = np.flatnonzero(starts_prefix)
            level = np.stack([tokens[starts], prefix_nodes[starts], starts, np.append(starts[1:], entity_count)])
            levels.append(level[:, tokens[starts] >= 0])
            padded_paths[order, depth] = prefix_nodes = node_count - 1 + np.cumsum(starts_prefix & (tokens >= 0))
            node_count += levels[-1].shape[1]
        tokens, parents, leaf_starts, leaf_ends = np.concatenate(levels, axis=1)
        node_paths = Ragged(padded_paths[padded_labels >= 0], labels.lengths)
        unique_prefix_lengths = node_paths.sum_rows((leaf_ends - leaf_starts)[node_paths.values] > 1) + 1
        child_offsets = np.searchsorted(parents, np.arange(node_count + 1))
        arrays = (tokens, parents, child_offsets, leaf_starts, leaf_ends, order)
        return cls(node_paths, unique_prefix_lengths, *map(torch.from_numpy, arrays))

    @cached_property
    def on_device(self) -> Self:
        """This trie with its tensors on the default device."""
        device = hardware.get_default_device()
        tensors: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if isinstance(value, torch.Tensor)
        }
        return replace(self, **tensors)

    def list_children(self, nodes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two tensors over all children of `nodes`: the parent's index in `nodes`, and the child node."""
        first_children = self.child_offsets[nodes]
        child_counts = self.child_offsets[nodes + 1] - first_children
        parent_indices = torch.repeat_interleave(child_counts)
        shifts = first_children - child_counts.cumsum(0) + child_counts
        return parent_indices, torch.arange(len(parent_indices), device=nodes.device) + shifts[parent_indices]

    def compute_prefix_sums(self, values: torch.Tensor) -> torch.Tensor:
        """Return the cumulative sums [queries, entities + 1] of `values` [queries, entities], in leaf order."""
        return torch.nn.functional.pad(values[:, self.leaves].cumsum(dim=1), (1, 0))

    def sum_subtrees(self, prefix_sums: torch.Tensor, query_rows: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
        """Return, for each (query row, node) pair, the sum of that query's values over the entities below the node."""
        return prefix_sums[query_rows, self.leaf_ends[nodes]] - prefix_sums[query_rows, self.leaf_starts[nodes]]
