"""The evaluation protocol and its metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field

from kgc_ray.calibration.model import Calibration
from kgc_ray.calibration.scorer import CalibratedScorer
from kgc_ray.errors import SettingsError
from kgc_ray.evaluation.baselines import build_baselines
from kgc_ray.evaluation.ranks import compute_filtered_ranks
from kgc_ray.evaluation.scope import EvaluationScope
from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.query_batches import EvaluationBatch
from kgc_ray.score_masks import mask_answers
from kgc_ray.scorer import Scorer, select_top_k

Split = Literal["valid", "test"]
Direction = Literal["head", "tail", "both"]
Z_95 = 1.96  # half-width of a 95% confidence interval, in standard errors
_DEGREE_BINS = {0: "0", 1: "1-2", 3: "3-9", 10: "10-29", 30: "30-99", 100: "100 or more"}  # lower bound: label
_CALIBRATION_TOP_K = 10  # candidates per query that enter the calibration error
_RELIABILITY_BIN_COUNT = 10  # equal-width probability bins


class Metrics(BaseModel):
    """Filtered ranking metrics over a set of queries."""

    mrr: float = Field(description="Mean reciprocal rank.")
    hits_at_1: float = Field(description="Fraction of queries whose answer ranks first.")
    hits_at_3: float = Field(description="Fraction of queries whose answer ranks in the top 3.")
    hits_at_10: float = Field(description="Fraction of queries whose answer ranks in the top 10.")
    queries: int = Field(description="Number of queries. A fact gives one query per direction.")
    intervals: dict[str, tuple[float, float]] = Field(description="95% confidence interval of each metric, by name.")

    @classmethod
    def from_ranks(cls, ranks: np.ndarray, fact_indices: np.ndarray) -> "Metrics":
        """Compute the metrics of `ranks` [queries], where `fact_indices` [queries] identifies each query's fact.

        The two queries of a fact are correlated, so the standard errors are clustered by fact. A fact and its reverse
        under a symmetric or inverse relation must have the same index.
        """
        values = {"mrr": 1 / ranks} | {f"hits_at_{k}": (ranks <= k).astype(float) for k in (1, 3, 10)}
        means = {name: float(value.mean()) for name, value in values.items()}
        fact_count = len(np.unique(fact_indices))
        intervals = {}
        for name, mean in means.items():
            margin = 1.0
            if fact_count > 1:
                residuals = np.bincount(fact_indices, values[name] - mean)
                margin = Z_95 * np.sqrt((residuals**2).sum() * fact_count / (fact_count - 1)) / len(ranks)
            intervals[name] = (max(mean - margin, 0.0), min(mean + margin, 1.0))
        return cls(**means, queries=len(ranks), intervals=intervals)


class CalibrationBin(BaseModel):
    """One bin of a reliability diagram."""

    probability: float = Field(description="Mean predicted probability of the candidates in the bin.")
    frequency: float = Field(description="Fraction of those candidates that are held-out answers.")
    suggestions: int = Field(description="Number of candidates in the bin.")


class GroupedMetrics(Metrics):
    """Metrics overall, by direction and by relation."""

    by_direction: dict[str, Metrics] = Field(description="Metrics by predicted end: `head` or `tail`.")
    by_relation: dict[str, Metrics] = Field(description="Metrics by relation id.")


class Evaluation(GroupedMetrics):
    """The metrics of one split, overall and by group."""

    split: Split = Field(description="The split that was ranked.")
    direction: Direction = Field(description="Which end of each fact was predicted.")
    protocol: str = Field(description="A description of the candidates, the filtering and any sampling.")
    by_degree: dict[str, Metrics] = Field(default={}, description="Metrics by the query entity's training degree.")
    by_answer_degree: dict[str, Metrics] = Field(default={}, description="Metrics by the answer's training degree.")
    unseen_entities: Metrics | None = Field(
        description="Metrics of the facts with an entity that has no training fact, or None if there are none."
    )
    calibration_error: float | None = Field(
        default=None, description="Expected calibration error of each query's top 10. None for a single signal."
    )
    calibration: list[CalibrationBin] = Field(default=[], description="The non-empty bins of `calibration_error`.")
    baselines: dict[str, GroupedMetrics] = Field(
        default={},
        description="Metrics of `degree`, `relation_frequency` and `common_neighbours`, on the same queries and "
        "candidates. Empty if they were not requested.",
    )

    @property
    def best_baseline(self) -> str | None:
        """The name of the baseline with the highest MRR, or None if there are no baselines."""
        return max(self.baselines, key=lambda name: self.baselines[name].mrr, default=None)


@dataclass(frozen=True)
class _RankedQueries:
    """The queries of some held-out facts, and the ranks of their answers. Each array is [queries]."""

    queries: Queries
    facts: Facts  # the fact of each query
    query_degrees: np.ndarray  # in the scorer's context graph
    answer_degrees: np.ndarray
    ranks: np.ndarray
    baseline_ranks: dict[str, np.ndarray]


def evaluate_scorer(
    scorer: Scorer,
    graph: SplitGraph,
    split: Split = "test",
    direction: Direction = "both",
    calibration: Calibration | None = None,
    sample: int | None = None,
    scope: EvaluationScope | None = None,
    *,
    baselines: bool = False,
) -> Evaluation:
    """Rank the facts of `split`, or a random `sample` of them, with a `scorer` that is bound to `graph.train`.

    With `calibration`, the result includes the calibration error. `scope` limits the facts and the candidates.
    """
    if split not in ("valid", "test") or direction not in ("head", "tail", "both"):
        raise SettingsError(
            f"split must be valid or test, and direction head, tail or both; got {split=!r}, {direction=!r}."
        )
    if sample is not None and sample < 1:
        raise SettingsError(f"sample must be at least one fact; got {sample}.")
    if not len(graph.splits[split]):
        raise SettingsError(f"This graph has no {split} facts to evaluate on.")
    if scorer.graph is not graph.train:
        raise ValueError("scorer must be bound to the training graph, graph.train.")

    scope = scope or EvaluationScope()
    split_facts = scope.select_facts(graph.splits[split])
    facts = split_facts.sample(sample or len(split_facts))
    if split == "valid":
        scorer = scorer.bind_for_validation()
    reliability = ReliabilityBins(CalibratedScorer(scorer, calibration)) if calibration else None
    ranked = _rank_facts(scorer, facts, graph, direction, scope, reliability, baselines=baselines)
    if not len(ranked.ranks):
        raise SettingsError(
            f"No {split} query matches relations={list(scope.relations)}, types={list(scope.types)} and {direction=!r}."
            " Choose other relations or types, or train with --target-relation to hold out more facts of a relation."
        )
    protocol = _describe_protocol(graph, scope)
    if len(facts) < len(split_facts):
        protocol += f" These are {len(facts):,} of the {len(split_facts):,} {split} facts, drawn at random."
    return _summarize_ranks([ranked], graph, split, direction, protocol, reliability)


def evaluate_folds(folds: Sequence[tuple[Scorer, Facts]], graph: SplitGraph, scope: EvaluationScope) -> Evaluation:
    """Return the pooled metrics, with baselines, of scorers that were each fitted without their own facts.

    The facts are training or validation facts of `graph`, whose splits filter the ranks.
    """
    ranked = [
        _rank_facts(scorer.bind_for_validation(), facts, graph, "both", scope, None, baselines=True)
        for scorer, facts in folds
    ]
    protocol = _describe_protocol(graph, scope)
    protocol += f" The {sum(len(facts) for _, facts in folds):,} facts are pooled over {len(folds)} folds."
    return _summarize_ranks(ranked, graph, "valid", "both", protocol, None)


def evaluate_baselines(graph: SplitGraph, facts: Facts, scope: EvaluationScope) -> dict[str, GroupedMetrics]:
    """Return the `baselines` of an evaluation of `facts` in both directions, without running a model."""
    queries, answers = facts.to_queries()
    fact_indices = np.tile(graph.full_graph.logic.assign_units(facts), 2)
    return {
        name: _compute_grouped_metrics(graph, queries, fact_indices, ranks)
        for name, ranks in _rank_by_baselines(graph.train, queries, answers, graph.full_graph, scope).items()
    }


def _rank_by_baselines(
    context_graph: Graph, queries: Queries, answers: np.ndarray, filter_graph: Graph, scope: EvaluationScope
) -> dict[str, np.ndarray]:
    return {
        name: compute_filtered_ranks(baseline, queries, answers, filter_graph, scope=scope)
        for name, baseline in build_baselines(context_graph).items()
    }


def _rank_facts(
    scorer: Scorer,
    facts: Facts,
    graph: SplitGraph,
    direction: Direction,
    scope: EvaluationScope,
    reliability: "ReliabilityBins | None",
    *,
    baselines: bool,
) -> _RankedQueries:
    queries, answers = facts.to_queries()
    is_selected = (_get_directions(queries) == direction) | (direction == "both")
    rows = np.flatnonzero(is_selected if scope.type_mask is None else is_selected & scope.type_mask[answers])
    queries, answers = queries[rows], answers[rows]
    on_batch = reliability.add_batch if reliability else None
    return _RankedQueries(
        queries,
        Facts.concatenate([facts, facts])[rows],
        scorer.graph.degrees[queries.entities],
        scorer.graph.degrees[answers],
        compute_filtered_ranks(scorer, queries, answers, graph.full_graph, on_batch, scope),
        _rank_by_baselines(scorer.graph, queries, answers, graph.full_graph, scope) if baselines else {},
    )


def _summarize_ranks(
    parts: Sequence[_RankedQueries],
    graph: SplitGraph,
    split: Split,
    direction: Direction,
    protocol: str,
    reliability: "ReliabilityBins | None",
) -> Evaluation:
    facts = Facts.concatenate([part.facts for part in parts])
    queries = Queries.concatenate([part.queries for part in parts])
    fact_indices = graph.full_graph.logic.assign_units(facts)
    query_degrees = np.concatenate([part.query_degrees for part in parts])
    answer_degrees = np.concatenate([part.answer_degrees for part in parts])
    model_ranks = np.concatenate([part.ranks for part in parts])

    def compute_metrics(mask: np.ndarray) -> Metrics:
        return Metrics.from_ranks(model_ranks[mask], fact_indices[mask])

    def group_by_degree(degrees: np.ndarray) -> dict[str, Metrics]:
        labels = list(_DEGREE_BINS.values())
        bin_indices = np.digitize(degrees, list(_DEGREE_BINS)) - 1
        return {labels[index]: compute_metrics(bin_indices == index) for index in np.unique(bin_indices)}

    compute_grouped_metrics = partial(_compute_grouped_metrics, graph, queries, fact_indices)
    bins = reliability.compute_bins() if reliability else []
    has_unseen_entity = (query_degrees == 0) | (answer_degrees == 0)
    return Evaluation(
        **dict(compute_grouped_metrics(model_ranks)),
        split=split,
        direction=direction,
        protocol=protocol,
        unseen_entities=compute_metrics(has_unseen_entity) if has_unseen_entity.any() else None,
        by_degree=group_by_degree(query_degrees),
        by_answer_degree=group_by_degree(answer_degrees),
        calibration_error=_compute_calibration_error(bins) if reliability else None,
        calibration=bins,
        baselines={
            name: compute_grouped_metrics(np.concatenate([part.baseline_ranks[name] for part in parts]))
            for name in parts[0].baseline_ranks
        },
    )


def _compute_grouped_metrics(
    graph: SplitGraph, queries: Queries, fact_indices: np.ndarray, ranks: np.ndarray
) -> GroupedMetrics:
    def group_metrics(labels: np.ndarray) -> dict[Any, Metrics]:
        masks = {label: labels == label for label in np.unique(labels).tolist()}
        return {label: Metrics.from_ranks(ranks[mask], fact_indices[mask]) for label, mask in masks.items()}

    return GroupedMetrics(
        **dict(Metrics.from_ranks(ranks, fact_indices)),
        by_direction=group_metrics(_get_directions(queries)),
        by_relation={graph.relations.ids[index]: item for index, item in group_metrics(queries.relations // 2).items()},
    )


def _get_directions(queries: Queries) -> np.ndarray:
    return np.where(queries.relations % 2, "head", "tail")


def _describe_protocol(graph: SplitGraph, scope: EvaluationScope) -> str:
    same_time = " at the same time" if graph.full_graph.is_temporal else ""
    relations = f"Only facts of {', '.join(scope.relations)} are evaluated. " if scope.relations else ""
    return (
        f"{relations}{scope.describe_candidates(graph.train)} are ranked from training facts alone. Other true answers"
        f"{same_time} in train, valid and test are filtered out, and a tie takes its mean rank."
    )


def _compute_calibration_error(bins: list[CalibrationBin]) -> float:
    total_error = sum(abs(bin_.probability - bin_.frequency) * bin_.suggestions for bin_ in bins)
    return total_error / max(sum(bin_.suggestions for bin_ in bins), 1)


class ReliabilityBins:
    """Accumulates the probabilities of each distinct query's top candidates, as `predict` lists them, and labels."""

    def __init__(self, calibrated_scorer: CalibratedScorer) -> None:
        self._calibrated_scorer = calibrated_scorer
        self._batches: list[np.ndarray] = []  # each [2, candidates]: probabilities and labels

    def add_batch(self, batch: EvaluationBatch, scores: torch.Tensor) -> None:
        """Record the top candidates of `batch`. Overwrites `scores` [queries, entities]."""
        mask_answers(scores, self._calibrated_scorer.graph.get_answers(batch.queries))
        candidates, candidate_scores = select_top_k(scores, _CALIBRATION_TOP_K)
        labels = np.zeros(candidates.shape)
        np.add.at(labels, batch.rows, candidates[batch.rows] == batch.answers[:, None])
        probabilities = self._calibrated_scorer.compute_answer_probabilities(batch.queries, scores, candidates)
        self._batches.append(np.stack([probabilities, labels])[:, np.isfinite(candidate_scores)])

    def compute_bins(self) -> list[CalibrationBin]:
        """Return the non-empty bins, in ascending order of probability."""
        probabilities, labels = np.concatenate(self._batches, axis=1)
        bin_indices = np.minimum(probabilities * _RELIABILITY_BIN_COUNT, _RELIABILITY_BIN_COUNT - 1).astype(int)
        masks = (bin_indices == index for index in np.unique(bin_indices))
        return [
            CalibrationBin(
                probability=probabilities[mask].mean(), frequency=labels[mask].mean(), suggestions=mask.sum()
            )
            for mask in masks
        ]


def compute_mean_and_margin(values: np.ndarray) -> tuple[float, float]:
    """Return the mean of independent `values` [facts], and the half-width of its 95% confidence interval."""
    return float(values.mean()), float(Z_95 * values.std(ddof=1) / len(values) ** 0.5)
