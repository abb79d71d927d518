"""The fused ranker as a `Scorer`. A score is a log-probability, except that a known answer's is in (0, 1)."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from kgc_ray.errors import ModelError
from kgc_ray.graph.facts import Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.models.fused.attribution import compute_corrections_and_contributions, normalize_contributions
from kgc_ray.models.fused.combiner import MEMBER_COUNT, Combiner, assign_held_out_members
from kgc_ray.models.fused.features import CombinerInput, build_feature_table
from kgc_ray.models.fused.layout import SHORTLIST_GROUP, FeatureLayout, list_column_groups, list_dense_score_groups
from kgc_ray.models.fused.migration import infer_feature_layout
from kgc_ray.models.fused.shortlist import MASKED_LOG_PROB, select_shortlist
from kgc_ray.models.fused.signal_set import SignalSet
from kgc_ray.models.fused.signals import get_signal_class
from kgc_ray.scorer import Attributions, EvidencePath, Scorer, check_finite, compute_known_score
from kgc_ray.signals.base import load_signals, map_relation_indices, score_in_chunks

_CONFIG_FILE = "fusion.json"
_WEIGHTS_FILE = "fusion.safetensors"
_REFITTED_DIRECTORY = "refitted"
_SHORTLIST_MARGIN = 1e-3  # in log-probability, of every candidate over the best entity outside the shortlist


class _StoredConfig(BaseModel):
    signals: list[str]
    shortlist: int
    feature_names: FeatureLayout | None = None  # absent from the first models of format 1


@dataclass(frozen=True, eq=False)
class FusedScorer(Scorer):
    """Scores all entities with the first-stage weights, then corrects the shortlist's scores with the combiner."""

    signal_set: SignalSet
    layout: FeatureLayout  # names the columns of `first_stage_weights` and of the combiner's input
    first_stage_weights: np.ndarray  # [query indicators, dense scores]
    shortlist_size: int
    combiner: Combiner
    training_graph: Graph  # its relations index the combiner's relation table
    refitted: SignalSet | None = None  # those signals that have a fit to all splits, for `bind_for_inference`
    is_cross_fitted: bool = False  # score each query with its held-out member instead of the ensemble

    @property
    def graph(self) -> Graph:
        return self.signal_set.graph

    @property
    def signals(self) -> dict[str, Scorer]:
        return {signal.name: signal for signal in self.signal_set.signals}

    @property
    def models(self) -> dict[str, Any]:
        """The signals' shared models, by name."""
        return self.signal_set.signals[0].models

    def bind_graph(self, graph: Graph) -> Self:
        return self if graph is self.graph else replace(self, signal_set=self.signal_set.bind_graph(graph))

    def bind_for_inference(self, full_graph: Graph, training_graph: Graph) -> Self:
        if not self.refitted:
            return self.bind_graph(full_graph)
        refitted = {signal.name: replace(signal, training_graph=training_graph) for signal in self.refitted.signals}
        signals = (refitted.get(signal.name, signal).bind_graph(full_graph) for signal in self.signal_set.signals)
        return replace(self, signal_set=SignalSet(tuple(signals)))

    def bind_for_validation(self) -> Self:
        """Return a cross-fitted copy with its own indexes, which are freed before those for the test are built."""
        return replace(self, signal_set=self.signal_set.bind_graph(self.graph), is_cross_fitted=True)

    def replace_shared_model(self, name: str, model: object) -> Self:
        """Return a copy whose signals use `model` as the shared model `name`."""
        models = self.models | {name: model}

        def replace_models(signal_set: SignalSet) -> SignalSet:
            return SignalSet(tuple(replace(signal, models=models) for signal in signal_set.signals))

        refitted = self.refitted and replace_models(self.refitted)
        return replace(self, signal_set=replace_models(self.signal_set), refitted=refitted)

    def save(self, directory: Path) -> None:
        for signal in self.signal_set.signals:
            signal.save(directory)
        if self.refitted:
            (directory / _REFITTED_DIRECTORY).mkdir()
            for signal in self.refitted.signals:
                signal.save_parameters(directory / _REFITTED_DIRECTORY)
        config = _StoredConfig(signals=list(self.signals), shortlist=self.shortlist_size, feature_names=self.layout)
        (directory / _CONFIG_FILE).write_text(config.model_dump_json(indent=2), encoding="utf-8")
        tensors = self.combiner.state_dict() | {"shortlist": torch.from_numpy(self.first_stage_weights)}
        save_file(tensors, directory / _WEIGHTS_FILE)

    @classmethod
    def load(cls, directory: Path, graph: Graph) -> Self:
        config = _StoredConfig.model_validate_json((directory / _CONFIG_FILE).read_bytes())
        signal_classes = [get_signal_class(name) for name in config.signals]
        signals = load_signals(signal_classes, directory, graph)
        refitted = None
        refitted_directory = directory / _REFITTED_DIRECTORY
        if classes := [item for item in signal_classes if (refitted_directory / f"{item.name}.safetensors").is_file()]:
            refitted = SignalSet(load_signals(classes, refitted_directory, graph, signals[0].models))
        tensors = load_file(directory / _WEIGHTS_FILE)
        weights = tensors.pop("shortlist").numpy()
        combiner = Combiner(len(tensors["means"]), tensors["relations"].shape[1] - 1).requires_grad_(False)
        combiner.load_state_dict(tensors)
        layout = config.feature_names or infer_feature_layout(signals)
        if (
            list(layout) != [SHORTLIST_GROUP, *config.signals]
            or len(list_column_groups(layout)) != len(combiner.means)
            or len(list_dense_score_groups(layout)) != weights.shape[1]
        ):
            raise ModelError(
                f"The model's signals and feature names do not match the columns of {_WEIGHTS_FILE}. "
                "Copy the whole model again, or train it again."
            )
        return cls(SignalSet(signals), layout, weights, config.shortlist, combiner, graph, refitted)

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        by_signal = [signal.explain(query, candidates) for signal in reversed(self.signal_set.signals)]
        explanations = []
        for by_candidate in zip(*by_signal, strict=True):
            # Keyed by their facts, since two signals may find the same path. Evidence without facts comes last.
            distinct = {(path.facts.table.tobytes(), path.text): path for paths in by_candidate for path in paths}
            explanations.append(sorted(distinct.values(), key=lambda path: not len(path.facts)))
        return explanations

    def score_with_attributions(self, queries: Queries) -> tuple[torch.Tensor, Attributions]:
        by_row: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # a query's candidates and their contributions

        def score_rows(rows: np.ndarray) -> np.ndarray:
            batch = self._build_combiner_input(queries[rows])
            corrections, contributions = compute_corrections_and_contributions(
                batch, self.combiner, self.first_stage_weights
            )
            by_row.update(zip(rows, zip(batch.shortlist.candidates, contributions, strict=True), strict=True))
            return self._apply_corrections(batch, corrections)

        def get_attributions(row: int, entity: int) -> dict[str, float]:
            candidates, contributions = by_row[row]
            return normalize_contributions(list(self.signals), contributions[candidates == entity].sum(axis=0))

        return check_finite(score_in_chunks(score_rows, queries, self.graph)), get_attributions

    def _score_all(self, queries: Queries) -> torch.Tensor:
        def score_rows(rows: np.ndarray) -> np.ndarray:
            batch = self._build_combiner_input(queries[rows])
            corrections = self.combiner(batch.features.expand(MEMBER_COUNT, -1, -1, -1), batch.relations)
            return self._apply_corrections(batch, corrections)

        return score_in_chunks(score_rows, queries, self.graph)

    def _build_combiner_input(self, queries: Queries) -> CombinerInput:
        outputs = self.signal_set.score_queries(queries, self.layout)
        shortlist = select_shortlist(outputs, self.first_stage_weights, self.shortlist_size)
        features = self.combiner.standardize(torch.from_numpy(build_feature_table(outputs, shortlist)).contiguous())
        relations = torch.from_numpy(self._training_relation_indices[queries.relations]).expand(MEMBER_COUNT, -1)
        return CombinerInput(queries, outputs, shortlist, features, relations)

    def _apply_corrections(self, batch: CombinerInput, corrections: torch.Tensor) -> np.ndarray:
        """Return the final [queries, entities] scores, written over `batch.shortlist.first_stage_scores`."""
        shortlist = batch.shortlist
        log_probs = self._compute_log_probs(batch, corrections).numpy()
        scores = shortlist.first_stage_scores
        known_index = (batch.outputs.known_answers.row_indices, batch.outputs.known_answers.values)
        known_scores = compute_known_score(scores[known_index])

        # Entities outside the shortlist keep their first-stage order and divide the remainder's corrected probability.
        has_remainder = shortlist.remainder_log_probs > MASKED_LOG_PROB
        shifts = np.where(has_remainder, log_probs[:, -1] - shortlist.remainder_log_probs, 0)[:, None]
        scores += shifts
        # Every candidate stays above all of them.
        last_log_probs = np.where(has_remainder, shortlist.candidate_log_probs[:, -1], MASKED_LOG_PROB)[:, None]
        candidate_scores = np.logaddexp(log_probs[:, :-1], last_log_probs + shifts + _SHORTLIST_MARGIN).clip(max=0)
        np.put_along_axis(scores, shortlist.candidates, candidate_scores, 1)
        scores[known_index] = known_scores
        return scores

    def _compute_log_probs(self, batch: CombinerInput, corrections: torch.Tensor) -> torch.Tensor:
        """Return [queries, k + 1]: the corrected log-probabilities of the candidates and of the remainder."""
        if self.is_cross_fitted:
            members = assign_held_out_members(batch.queries, batch.outputs.is_new_relation)
            correction = corrections[members, np.arange(len(members))]
        else:
            correction = corrections.mean(dim=0)
        first_stage = np.column_stack([batch.shortlist.candidate_log_probs, batch.shortlist.remainder_log_probs])
        return torch.as_tensor(torch.from_numpy(first_stage.astype(np.float32)) + correction).log_softmax(dim=1)

    @cached_property
    def _training_relation_indices(self) -> np.ndarray:
        return map_relation_indices(self.training_graph, self.graph)
