"""Attribution of an answer's score to the signals, by gradient times input."""

import numpy as np
import torch

from kgc_ray.models.fused.combiner import MEMBER_COUNT, Combiner
from kgc_ray.models.fused.features import CombinerInput
from kgc_ray.models.fused.layout import list_column_groups, list_dense_score_groups
from kgc_ray.signals.base import gather_candidates

_MIN_REPORTED_FRACTION = 0.05  # a signal with a smaller attribution is omitted


def compute_corrections_and_contributions(
    batch: CombinerInput, combiner: Combiner, first_stage_weights: np.ndarray
) -> tuple[torch.Tensor, np.ndarray]:
    """Return the combiner's output, and contributions, [queries, k, signals].

    A contribution is the first-order amount by which a signal raises a candidate's score above the shortlist's mean.
    """
    outputs = batch.outputs
    features = batch.features.detach().requires_grad_()
    with torch.enable_grad():
        corrections = combiner(features.expand(MEMBER_COUNT, -1, -1, -1), batch.relations)
        (gradients,) = torch.autograd.grad(corrections.mean(dim=0)[:, :-1].sum(), features)
    by_feature = (gradients * (batch.features - batch.features.mean(dim=1, keepdim=True))).numpy()
    scores = np.stack([gather_candidates(dense, batch.shortlist.candidates) for dense in outputs.dense_scores], axis=2)
    query_weights = outputs.query_indicators @ first_stage_weights
    by_dense_score = (scores - scores.mean(axis=1, keepdims=True)) * query_weights[:, None]
    by_column = torch.from_numpy(np.concatenate([by_feature, by_dense_score], axis=2)).float()
    groups = np.array(list_column_groups(outputs.layout) + list_dense_score_groups(outputs.layout))
    is_signal_column = torch.from_numpy(groups[:, None] == list(outputs.by_signal)).float()
    return corrections.detach(), (by_column @ is_signal_column).numpy()


def normalize_contributions(signal_names: list[str], contributions: np.ndarray) -> dict[str, float]:
    """Return each signal's fraction of the positive `contributions`, largest first, without those below 5%."""
    fractions = contributions.clip(min=0) / max(contributions.clip(min=0).sum(), 1e-9)
    return {
        signal_names[index]: round(float(fractions[index]), 2)
        for index in np.argsort(-fractions)
        if fractions[index] >= _MIN_REPORTED_FRACTION
    }
