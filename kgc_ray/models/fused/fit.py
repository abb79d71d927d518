"""Training the fused ranker: the signals, then the first-stage weights, then the combiner."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.models.fused.combiner_task import fit_combiner
from kgc_ray.models.fused.examples import (
    QUERIES_PER_BATCH,
    FeatureExtractionStage,
    build_query_table,
    collect_examples,
    fit_shortlist,
)
from kgc_ray.models.fused.layout import FeatureLayout
from kgc_ray.models.fused.plan import Plan
from kgc_ray.models.fused.query_sets import QuerySet, build_query_sets, get_shortlist_query_count
from kgc_ray.models.fused.scorer import FusedScorer
from kgc_ray.models.fused.signal_set import SignalSet
from kgc_ray.progress import create_progress_bar, log_duration
from kgc_ray.signals.base import Arrays, FitContext
from kgc_ray.signals.fitting import continue_fitting, fit_signals
from kgc_ray.stages import map_locally


def fit_fused_scorer(
    context: FitContext,
    plan: Plan,
    targets: Sequence[int],
    shortlist_size: int,
    call: Callable[[Callable[[], Any]], Any],
) -> tuple[FusedScorer, list[tuple[FusedScorer, Facts]]]:
    """Return the trained scorer and, if `plan.is_cross_validated`, each fold's scorer with its held-out facts.

    `context.graph` must have no test facts. `targets` are the indices of the target relations.
    `call(function)` returns `function()` from a process with the hardware that the signals need for scoring.
    """
    graph = context.graph.train
    signal_set = SignalSet(fit_signals(context, plan.signal_classes, "signals"))
    query_sets = prepare_query_sets(context, plan, targets, signal_set)
    with log_duration("Fitting the shortlist"):
        query_count = get_shortlist_query_count(context.graph, context.effort)
        layout, weights = call(partial(fit_shortlist, query_sets, query_count, context.seed))
    examples = build_examples(context, query_sets, layout, weights, shortlist_size)
    with log_duration(f"Fitting the combiner to {len(examples['labels']):,} queries"):
        combiner = fit_combiner(examples, 2 * len(graph.relations), context.seed, context.directory)
    scorer = FusedScorer(signal_set, layout, weights, shortlist_size, combiner, graph)
    return scorer, [
        (replace(scorer, signal_set=query_set.signal_set), query_set.fold_facts)
        for query_set in query_sets
        if plan.is_cross_validated and query_set.fold_facts
    ]


def refit_signals(context: FitContext, plan: Plan, scorer: FusedScorer) -> FusedScorer:
    """Return `scorer` with signals for inference that have learned from `context.graph.train`, which has every fact."""
    if plan.refit == "full":
        signals = fit_signals(context, plan.signal_classes, "refit")
    else:
        signals = continue_fitting(context, scorer.signal_set.signals, "refit")
    return replace(scorer, refitted=SignalSet(signals) if signals else None)


def prepare_query_sets(
    context: FitContext, plan: Plan, targets: Sequence[int], signal_set: SignalSet
) -> list[QuerySet]:
    """Return the combiner's query sets, after fitting the signals again for each of `plan.folds`."""

    def fit_fold(index: int, fold: SplitGraph) -> SignalSet:
        # Folds are planned with an effort at which fitting is fast, so Ray actors would cost more than they save.
        fold_context = replace(context, graph=fold, map_stage=map_locally, is_fold=True, seed=context.seed + index + 1)
        return SignalSet(fit_signals(fold_context, plan.signal_classes, f"fold {index + 1}"))

    return build_query_sets(
        context.graph, signal_set, fit_fold, plan.folds, plan.effort, context.seed, targets, plan.fold_fraction
    )


def build_examples(
    context: FitContext, query_sets: list[QuerySet], layout: FeatureLayout, weights: np.ndarray, shortlist_size: int
) -> Arrays:
    """Return the combiner's examples for all `query_sets`, from `FeatureExtractionStage` on `context.map_stage`."""
    rows = build_query_table(query_sets)
    arguments = (query_sets, layout, weights, shortlist_size, context.seed)

    def iterate_tables() -> Iterator[pa.Table]:
        with create_progress_bar("Computing features", len(rows), "query") as progress_bar:
            for table in context.map_stage(FeatureExtractionStage, arguments, rows, QUERIES_PER_BATCH):
                progress_bar.update(len(table))
                yield table

    with log_duration("Computing the shortlists' features"):
        return collect_examples(iterate_tables(), len(rows))
