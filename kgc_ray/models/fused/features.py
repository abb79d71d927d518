"""The combiner's input: a table of features for each shortlisted candidate."""

from dataclasses import dataclass

import numpy as np
import torch

from kgc_ray.graph.facts import Queries
from kgc_ray.models.fused.layout import SHORTLIST_GROUP, FeatureLayout, FeatureNames, select_arrays
from kgc_ray.models.fused.shortlist import Shortlist
from kgc_ray.models.fused.signal_set import SignalOutputs, SignalSet
from kgc_ray.signals.base import Arrays, gather_candidates

_MIN_LOG_PROB = -25.0  # a first-stage log-probability is clipped to this as a feature
_SHORTLIST_FEATURES = (
    "log_prob",
    "log_prob_gap",
    "log_rank",
    "remainder_log_prob",
    "log_known_answer_count",
    "is_new_entity",
    "is_new_relation",
    "is_fold",
)


@dataclass(frozen=True)
class CombinerInput:
    """A batch of queries with everything that the combiner reads."""

    queries: Queries
    outputs: SignalOutputs
    shortlist: Shortlist
    features: torch.Tensor  # [queries, k, features], standardized
    relations: torch.Tensor  # [members, queries]: indices of the combiner's relation table


def read_feature_layout(signal_set: SignalSet) -> FeatureLayout:
    """Return the layout of a new model: every array that the signals return, in their order."""
    shortlist_names = FeatureNames(dense_scores=(), features=_SHORTLIST_FEATURES)
    return {SHORTLIST_GROUP: shortlist_names} | signal_set.read_feature_names()


def build_feature_table(outputs: SignalOutputs, shortlist: Shortlist) -> np.ndarray:
    """Return float32 [queries, k, features], with the columns of `outputs.layout`."""
    candidates = shortlist.candidates
    shortlist_features = _compute_shortlist_features(outputs, shortlist)
    columns = select_arrays(SHORTLIST_GROUP, "feature", shortlist_features, outputs.layout[SHORTLIST_GROUP].features)
    for name in outputs.by_signal:
        scores = np.stack([gather_candidates(dense, candidates) for dense in outputs.select_dense_scores(name)])
        gaps = scores - scores.max(axis=2, keepdims=True)
        columns += [*scores, *gaps, *outputs.compute_features(name, candidates)]
    table = np.empty((len(candidates), len(columns), candidates.shape[1]), np.float32)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table.swapaxes(1, 2)


def _compute_shortlist_features(outputs: SignalOutputs, shortlist: Shortlist) -> Arrays:
    log_probs = np.maximum(shortlist.candidate_log_probs, _MIN_LOG_PROB)
    features = [
        log_probs,
        log_probs - log_probs[:, :1],
        np.log(np.arange(1, shortlist.candidates.shape[1] + 1)),
        np.maximum(shortlist.remainder_log_probs, _MIN_LOG_PROB)[:, None],
        np.log1p(outputs.known_answers.lengths)[:, None],
        *outputs.query_indicators.T[1:, :, None],
    ]
    return dict(zip(_SHORTLIST_FEATURES, features, strict=True))
