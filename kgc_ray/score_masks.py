"""Indexing and masking of [queries, entities] score matrices."""

import numpy as np
import torch

from kgc_ray.graph.ragged import Ragged


def make_score_index(scores: torch.Tensor, rows: np.ndarray, columns: np.ndarray) -> tuple[torch.Tensor, ...]:
    """Return an index that selects `scores[rows[i], columns[i]]` for each i, on the device of `scores`."""
    return tuple(torch.as_tensor(index, dtype=torch.int64, device=scores.device) for index in (rows, columns))


def mask_answers(scores: torch.Tensor, answers: Ragged) -> torch.Tensor:
    """Set each query's `answers` to -inf in `scores` [queries, entities], in place, and return `scores`."""
    scores[make_score_index(scores, answers.row_indices, answers.values)] = -torch.inf
    return scores
