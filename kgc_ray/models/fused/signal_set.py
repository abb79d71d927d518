"""A model's signals together, and their joint output for a batch of queries."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.fused.layout import FeatureLayout, FeatureNames, select_arrays
from kgc_ray.signals.base import Signal, SignalOutput
from kgc_ray.threads import map_on_threads

INDICATOR_COUNT = 4  # columns of the query indicators


@dataclass(frozen=True)
class SignalOutputs:
    """The output of every signal for one batch of queries."""

    by_signal: dict[str, SignalOutput]
    layout: FeatureLayout
    known_answers: Ragged
    query_indicators: np.ndarray  # [queries, 4]: constant 1, entity has no facts, relation has no facts, is a fold
    entity_count: int

    @property
    def is_new_relation(self) -> np.ndarray:
        """[queries]: whether the query's relation has no fact in the context graph."""
        return self.query_indicators[:, 2] > 0

    @property
    def dense_scores(self) -> list[np.ndarray]:
        """The dense scores of all signals, in the order of `layout`."""
        return [scores for name in self.by_signal for scores in self.select_dense_scores(name)]

    def select_dense_scores(self, name: str) -> list[np.ndarray]:
        """Return the dense scores that `layout` lists for the signal `name`, each [queries or 1, entities]."""
        return select_arrays(name, "dense score", self.by_signal[name].dense_scores, self.layout[name].dense_scores)

    def compute_features(self, name: str, candidates: np.ndarray) -> list[np.ndarray]:
        """Return the features of `candidates`, [queries, k], that `layout` lists for the signal `name`."""
        features = self.by_signal[name].compute_features(candidates)
        return select_arrays(name, "feature", features, self.layout[name].features)


@dataclass(eq=False)
class SignalSet:
    """Signals that are bound to one context graph."""

    signals: tuple[Signal, ...]
    is_fold: bool = False
    _has_indexes: bool = field(default=False, init=False)

    @property
    def graph(self) -> Graph:
        """The context graph."""
        return self.signals[0].graph

    def bind_graph(self, graph: Graph) -> Self:
        """Return a copy bound to `graph`. It builds its own indexes, which are freed with it."""
        return replace(self, signals=tuple(replace(signal, context_graph=graph) for signal in self.signals))

    def score_queries(self, queries: Queries, layout: FeatureLayout) -> SignalOutputs:
        """Return every signal's output for `queries`, from which `layout` selects the arrays."""
        graph = self.graph
        indicators = np.ones((len(queries), INDICATOR_COUNT), np.float32)
        indicators[:, 1] = (queries.entities < 0) | (graph.degrees[queries.entities] == 0)
        indicators[:, 2] = graph.relation_sizes[queries.relations // 2] == 0
        indicators[:, 3] = self.is_fold
        outputs = self._compute_outputs(queries)
        return SignalOutputs(outputs, layout, graph.get_answers(queries), indicators, len(graph.entities))

    def read_feature_names(self) -> dict[str, FeatureNames]:
        """Return the names that each signal's code gives now, by scoring one query of the context graph."""
        query = self.graph.facts[:1].to_queries()[0][:1]
        candidates = np.arange(min(2, len(self.graph.entities)), dtype=np.int64)[None]
        return {
            name: FeatureNames(
                dense_scores=tuple(output.dense_scores), features=tuple(output.compute_features(candidates))
            )
            for name, output in self._compute_outputs(query).items()
        }

    def _compute_outputs(self, queries: Queries) -> dict[str, SignalOutput]:
        # The first call builds each signal's indexes, which is slow enough to run on threads.
        map_signals = map if self._has_indexes else map_on_threads
        self._has_indexes = True
        return dict(map_signals(lambda signal: (signal.name, signal.compute_output(queries)), self.signals))
