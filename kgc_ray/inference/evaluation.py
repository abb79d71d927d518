"""Evaluation of a trained model, or of one of its signals, on its own graph or on another."""

from collections.abc import Sequence

from kgc_ray.calibration.scorer import CalibratedScorer
from kgc_ray.errors import InputError, SettingsError
from kgc_ray.evaluation.evaluator import Direction, Evaluation, Split, evaluate_scorer
from kgc_ray.evaluation.scope import EvaluationScope
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.summary import count_known_facts


def check_evaluation_graph(training_graph: Graph, graph: SplitGraph, split: Split) -> None:
    """Raise `InputError` if `split` of `graph` overlaps the model's `training_graph`, or they share no relation."""
    if leaked_count := count_known_facts(training_graph, graph.splits.get(split, graph.test), graph):
        raise InputError(
            f"{leaked_count:,} of that graph's {split} facts are training facts of this model, which would inflate "
            "the metrics. Give a graph whose held-out facts the model was not trained on."
        )
    if (training_graph.relations.find_ids(graph.relations.table["id"]) < 0).all():
        raise InputError(
            f"That graph has none of this model's relations, such as {training_graph.relations.ids[0]!r}. "
            "Give its relations the same ids, or train on it."
        )


def evaluate_model(
    calibrated_scorer: CalibratedScorer,
    graph: SplitGraph,
    split: Split,
    direction: Direction,
    signal: str | None,
    sample: int | None,
    *,
    relations: Sequence[str] | None = None,
    types: Sequence[str] | None = None,
    target_relations: Sequence[str] = (),
    baselines: bool = True,
) -> Evaluation:
    """Bind the scorer to `graph.train` and rank `split`. A single `signal` is uncalibrated, so it has only ranks.

    `relations`, `types` and `target_relations` are as for `EvaluationScope.from_names`.
    """
    scope = EvaluationScope.from_names(graph.train, relations, types, target_relations)
    scorer = calibrated_scorer.scorer.bind_graph(graph.train)
    if signal is not None:
        if signal not in scorer.signals:
            raise SettingsError(f"This model has no signal {signal}; available: {', '.join(scorer.signals) or 'none'}.")
        scorer = scorer.signals[signal]
    calibration = calibrated_scorer.calibration if signal is None else None
    return evaluate_scorer(scorer, graph, split, direction, calibration, sample, scope, baselines=baselines)
