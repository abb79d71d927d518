"""The base class of the signals that wrap a shared model which was trained on all training facts."""

import numpy as np

from kgc_ray.graph.facts import Queries
from kgc_ray.signals.base import Arrays, FitContext, Signal

_ENABLED_KEY = "is_heard"  # the stored name of the enabled flag


class SharedModelSignal(Signal):
    """A signal that is disabled in a fold, and for a relation with no training facts."""

    uses_gpu = True

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        """Disable the signal when `is_fold`: the shared model was trained on the fold's held-out facts."""
        return {_ENABLED_KEY: np.array([not context.is_fold])}

    def _compute_enabled_mask(self, queries: Queries) -> np.ndarray:
        """Return whether the signal is enabled for each query, as booleans [queries, 1]."""
        is_trained = self._training_relation_indices[queries.relations] >= 0
        return np.asarray(is_trained[:, None] & self.parameters[_ENABLED_KEY])
