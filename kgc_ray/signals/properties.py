"""The `properties` signal: which values, differences and distances go with the facts of each relation."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.io.property_columns import PropertyColumns
from kgc_ray.progress import log
from kgc_ray.scorer import EvidencePath
from kgc_ray.settings import Settings
from kgc_ray.signals.base import Arrays, FitContext, Signal, SignalOutput, gather_candidates
from kgc_ray.signals.property_evidence import describe_terms
from kgc_ray.signals.property_fitting import MAX_EXAMPLES, MIN_EXAMPLES, fit_terms
from kgc_ray.signals.property_restatement import RestatementDetector
from kgc_ray.signals.property_terms import Term, TermEvaluator
from kgc_ray.signals.settings import PropertySettings

_GROUPS = ("pair", "peer", "value")  # the dense scores
_FEATURES = (
    "plausible_pair",
    "plausible_peer",
    "min_plausible_weight",
    "plausible_distance",
    "log_distance",
    "has_distance",
    "measured_fraction",
    "query_value",
)
_MAX_CACHED_ROWS = 2**20  # directed relations × entities of the evaluators that one signal keeps
_MAX_LISTED_RESTATEMENTS = 10  # bounds the relations in the warning
_FLOPS_PER_EXAMPLE = 3e6  # the time to fit one directed fact


class PropertyModel(BaseModel):
    """What the signal stores."""

    terms: list[list[Term]]  # for each directed relation
    restatements: dict[str, list[str]]  # by relation id, the properties that restate it


class PropertySignal(Signal):
    """An additive model of step functions for each directed relation. It reads the context graph's properties."""

    name = "properties"

    @classmethod
    def is_applicable(cls, graph: Graph) -> bool:
        return len(graph.entities.properties) >= MIN_EXAMPLES

    @classmethod
    def estimate_flops(cls, graph: Graph, settings: Settings, effort: float) -> float:
        return float(2 * np.minimum(graph.relation_sizes, MAX_EXAMPLES).sum() * _FLOPS_PER_EXAMPLE)

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        graph = context.graph.train
        uses_restatements = PropertySettings.from_settings(context.settings).use_restating_properties
        columns = PropertyColumns(graph.entities)
        detector = RestatementDetector(columns, graph.entities)
        model = PropertyModel(terms=[], restatements={})
        for relation, relation_id in enumerate(graph.relations.ids):
            generator = np.random.default_rng([context.seed, relation])
            evaluators = [TermEvaluator(graph, columns, 2 * relation + is_inverse) for is_inverse in (0, 1)]
            names = {name for evaluator in evaluators for name in detector.find_properties(evaluator.edges, generator)}
            if names:
                model.restatements[relation_id] = sorted(names)
            excluded = set() if uses_restatements else names
            model.terms += [fit_terms(evaluator, excluded, generator) for evaluator in evaluators]
        if model.restatements and not context.is_fold:
            _warn_of_restatements(model.restatements, is_used=uses_restatements)
        return {"model": np.frombuffer(model.model_dump_json(exclude_defaults=True).encode(), np.uint8)}

    def get_training_record(self) -> dict[str, Any]:
        return {"restating_properties": self._model.restatements}

    def score_queries(self, queries: Queries) -> SignalOutput:
        shape = (len(queries), len(self.graph.entities))
        dense_scores = {group: np.zeros(shape, np.float32) for group in _GROUPS}
        binned_terms: list[tuple[int, np.ndarray, list[tuple[Term, np.ndarray]]]] = []
        for relation in np.unique(queries.relations).tolist():
            rows = np.flatnonzero(queries.relations == relation)
            evaluator = self._get_evaluator(relation)
            terms = [
                (term, term.assign_bins(evaluator.measure_term(term, queries.entities[rows], None)))
                for term in self._get_terms(relation)
            ]
            for term, bins in terms:
                dense_scores[term.group][rows] += np.array(term.weights, np.float32).take(bins)
            binned_terms.append((relation, rows, terms))

        def compute_features(candidates: np.ndarray) -> Arrays:
            features = {name: np.zeros(candidates.shape, np.float32) for name in _FEATURES}
            for relation, rows, terms in binned_terms:
                arrays = self._compute_features(relation, queries.entities[rows], candidates[rows], terms)
                for name, values in arrays.items():
                    features[name][rows] = values
            return features

        return SignalOutput(dense_scores, compute_features)

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        relation = int(query.relations[0])
        terms = self._get_terms(relation)
        texts = describe_terms(self._get_evaluator(relation), terms, int(query.entities[0]), candidates)
        return [[EvidencePath(self.name, self.graph.facts[:0], text) for text in row] for row in texts]

    def _compute_features(
        self, relation: int, entities: np.ndarray, candidates: np.ndarray, terms: list[tuple[Term, np.ndarray]]
    ) -> dict[str, Any]:
        """Return the features of the queries of one directed relation. `terms` have their bins for all entities."""
        evaluator = self._get_evaluator(relation)
        features: dict[str, Any] = dict.fromkeys(_FEATURES, 0.0)
        for term, dense_bins in reversed(terms):  # so that the distance features are those of the strongest term
            bins = gather_candidates(dense_bins, candidates)
            features["measured_fraction"] += (bins > 0) / len(terms)
            if term.plausible_weights:
                weights = np.take(term.plausible_weights, bins)
                features[f"plausible_{term.group}"] += weights
                features["min_plausible_weight"] = np.minimum(features["min_plausible_weight"], weights)
            if term.kind == "distance":
                distances = evaluator.measure_term(term, entities, candidates)
                features["log_distance"] = np.nan_to_num(np.log((distances + 1) / (np.median(term.edges) + 1)))
                features["plausible_distance"] = weights
                features["has_distance"] = bins > 0
        for term in self._get_terms(relation ^ 1):
            if term.group == "value":
                bins = term.assign_bins(evaluator.measure_term(term, entities, entities[:, None]))
                features["query_value"] += np.take(term.weights, bins)
        return features

    def _get_terms(self, relation: int) -> list[Term]:
        index = self._training_relation_indices[relation]
        return self._model.terms[index] if index >= 0 else []

    @cached_property
    def _model(self) -> PropertyModel:
        return PropertyModel.model_validate_json(self.parameters["model"].tobytes())

    @cached_property
    def _get_evaluator(self) -> Callable[[int], TermEvaluator]:
        """Maps a directed relation to its evaluator, through an LRU cache."""
        create_evaluator = partial(TermEvaluator, self.graph, PropertyColumns(self.graph.entities))
        return lru_cache(_MAX_CACHED_ROWS // len(self.graph.entities) + 2)(create_evaluator)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_get_evaluator"}


def _warn_of_restatements(restatements: dict[str, list[str]], *, is_used: bool) -> None:
    entries = [f"{', '.join(map(repr, names))} for {relation!r}" for relation, names in restatements.items()]
    omitted_count = len(entries) - _MAX_LISTED_RESTATEMENTS
    listed = "; ".join(entries[:_MAX_LISTED_RESTATEMENTS]) + (
        f"; and {omitted_count} more" if omitted_count > 0 else ""
    )
    effect = (
        "With use_restating_properties=true they inflate its validation and test metrics."
        if is_used
        else "They are not used for that relation, since they would reveal its held-out facts."
    )
    log.warning(f"These properties restate a relation: {listed}. {effect}")
