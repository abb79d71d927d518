"""The training plan: which signals to fit, with how much effort, and on how many folds."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from kgc_ray.calibration.fit import MAX_ANSWERED_QUERIES, SCORED_PER_ANSWERED_QUERY
from kgc_ray.errors import SettingsError
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.models.fused.combiner_task import FLOPS_PER_EXAMPLE
from kgc_ray.models.fused.query_sets import FOLD_FRACTION, get_shortlist_query_count, get_target_query_count
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.models.fused.signals import get_signal_class, list_signal_names
from kgc_ray.signals.base import CONTINUED_STEP_FRACTION, Signal

_MAX_FOLDS = 4  # bounds the fold count if the `folds` setting is not given
_MAX_FOLD_FLOPS = 7e12  # for refitting the signals on all folds, at effort 1
_MIN_VALIDATION_FACTS = 500  # of relations that have training facts; with fewer, there is at least one fold
_MAX_CROSS_VALIDATION_FLOPS = 1.5e13  # for fitting the signals once and on all folds, unless an effort or budget is set
_MIN_CROSS_VALIDATION_EFFORT = 0.25  # takes precedence over that
_MAX_NEW_RELATION_FRACTION = 0.1  # of the validation facts; with more, a short training could not learn the relations
_REFIT_COSTS = {"none": 0, "continued": CONTINUED_STEP_FRACTION, "full": 1}  # in fits of the signals
_MAX_VALIDATION_FACTS = 5_000  # bounds the sample of the validation MRR
_EFFORTS = np.geomspace(4, 1 / 32, 22)  # tried in this order under a time budget
_FLOPS_PER_QUERY = 1.5e8  # fixed part of the estimated cost of scoring one query
_FLOPS_PER_QUERY_AND_ENTITY = 1.2e4  # the part that is multiplied by the entity count
# Fitting reads embedding rows at random, so it slows down over this range of entity counts as they leave the cache.
_CACHE_MISS_ENTITY_RANGE = (1e5, 1e6)
_MAX_CACHE_MISS_SLOWDOWN = 2.5  # factor on the cost of fitting at the end of that range
_QUERIES_PER_FACT = 1.4  # distinct queries: a fact has two, but some facts have a query in common
_DEFAULT_FLOP_BUDGET = 2e14  # bounds the test and the calibration when there is no time budget
_TEST_BUDGET_FRACTION = 0.2
_CALIBRATION_BUDGET_FRACTION = 0.1
_MIN_TEST_FACTS = 500  # lower bound of the test sample, whatever the budget
_MIN_CALIBRATION_QUERIES = 200  # lower bound of the calibration sample, whatever the budget


class Plan(BaseModel):
    """The decisions of one run. It is stored in the work directory and in the manifest."""

    signals: list[str]
    effort: float
    folds: int
    is_cross_validated: bool = False  # the folds cover the few facts of the target relations, and are reported
    refit: Literal["none", "continued", "full"] = "none"  # how the signals learn the held-out facts
    most_test_facts: int | None = None  # a larger test split is sampled
    calibration_queries: int = MAX_ANSWERED_QUERIES
    kermit_seconds: float | None = None  # the part of the time budget for training KERMIT
    kermit_steps: int | None = None

    @property
    def fold_fraction(self) -> float:
        """The fraction of the training facts, or of those of the target relations, that one fold holds out."""
        return 1 / max(self.folds, _MAX_FOLDS) if self.is_cross_validated else FOLD_FRACTION

    @property
    def max_validation_facts(self) -> int:
        """The size of the sample for the validation MRR: at most half of that of the test."""
        return min(self.most_test_facts // 2, _MAX_VALIDATION_FACTS) if self.most_test_facts else _MAX_VALIDATION_FACTS

    @property
    def signal_classes(self) -> list[type[Signal]]:
        """The class of each of `signals`."""
        return [get_signal_class(name) for name in self.signals]

    @property
    def shared_models(self) -> set[str]:
        """The names of the shared models that the signals require."""
        return {name for cls in self.signal_classes for name in cls.shared_models}

    @property
    def uses_gpu(self) -> bool:
        """Whether any signal scores queries on a GPU when there is one."""
        return any(cls.uses_gpu for cls in self.signal_classes)


def check_signal_names(settings: FusionSettings) -> None:
    """Raise `SettingsError` if `settings.without` names an unknown signal."""
    names = list_signal_names()
    if unknown := settings.excluded_signals - set(names):
        raise SettingsError(f"There is no signal {min(unknown)}. The signals are: {', '.join(names)}.")


def make_plan(
    graph: SplitGraph, settings: FusionSettings, models: set[str], flops: float | None, targets: Sequence[int] = ()
) -> Plan:
    """Return the plan with the highest effort whose cost is within `flops`, or the default plan if that is None.

    `models` holds the names of the shared models that are available, and `targets` the target relations' indices.
    """
    signal_classes = [get_signal_class(name) for name in list_signal_names() if name not in settings.excluded_signals]
    names = [
        cls.name for cls in signal_classes if cls.is_applicable(graph.train) and cls.shared_models.keys() <= models
    ]
    if not names:
        raise SettingsError("No signal is left for this graph. Exclude fewer signals in `without`.")
    efforts = [settings.effort or 1.0] if settings.effort or flops is None else _EFFORTS
    is_cross_validated = bool(targets) and len(graph.valid) < _MIN_VALIDATION_FACTS and settings.folds != 0
    query_budget = (_DEFAULT_FLOP_BUDGET if flops is None else flops) / _estimate_query_flops(graph)
    calibration_budget = query_budget * _CALIBRATION_BUDGET_FRACTION / SCORED_PER_ANSWERED_QUERY
    for effort in efforts:
        plan = Plan(
            signals=names,
            effort=round(effort, 3),
            folds=0,
            is_cross_validated=is_cross_validated,
            refit=_choose_refit(graph, settings),
            most_test_facts=max(int(query_budget * _TEST_BUDGET_FRACTION / _QUERIES_PER_FACT), _MIN_TEST_FACTS),
            calibration_queries=int(np.clip(calibration_budget, _MIN_CALIBRATION_QUERIES, MAX_ANSWERED_QUERIES)),
        )
        plan.folds = _choose_fold_count(graph, settings, plan, targets) if settings.folds is None else settings.folds
        if flops is None or estimate_plan_flops(graph, settings, plan, targets) <= flops:
            break
    if is_cross_validated and flops is None and not settings.effort:
        affordable_effort = _MAX_CROSS_VALIDATION_FLOPS / max(
            _estimate_fit_flops(graph, settings, plan) * (1 + plan.folds), 1
        )
        plan.effort = round(float(np.clip(affordable_effort, _MIN_CROSS_VALIDATION_EFFORT, 1)), 3)
    return plan


def estimate_plan_flops(graph: SplitGraph, settings: FusionSettings, plan: Plan, targets: Sequence[int] = ()) -> float:
    """Return the floating-point operations of `plan`, from fitting to the test metrics, without the text encoders."""
    held_out_count = len(graph.valid) + plan.folds * plan.fold_fraction * _count_target_facts(graph, targets)
    example_count = min(get_target_query_count(graph, plan.effort), _QUERIES_PER_FACT * held_out_count)
    # The test split must not influence the plan, so it is assumed to be the size of the validation split.
    test_queries = _QUERIES_PER_FACT * min(len(graph.valid), plan.most_test_facts or len(graph.valid))
    validation_facts = min(len(graph.valid), plan.max_validation_facts) + plan.is_cross_validated * held_out_count
    evaluation_queries = test_queries + _QUERIES_PER_FACT * validation_facts
    calibration_queries = SCORED_PER_ANSWERED_QUERY * min(len(graph.valid), plan.calibration_queries)
    shortlist_queries = min(get_shortlist_query_count(graph, plan.effort), example_count)
    return (
        _estimate_fit_flops(graph, settings, plan) * (1 + plan.folds + _REFIT_COSTS[plan.refit])
        + (example_count + evaluation_queries + calibration_queries + shortlist_queries) * _estimate_query_flops(graph)
        + example_count * FLOPS_PER_EXAMPLE
    )


def _count_target_facts(graph: SplitGraph, targets: Sequence[int]) -> int:
    return int(graph.train.relation_sizes[list(targets)].sum()) if targets else len(graph.train.facts)


def _choose_refit(graph: SplitGraph, settings: FusionSettings) -> Literal["none", "continued", "full"]:
    if settings.refit == "auto":
        return "full" if graph.new_relation_fraction > _MAX_NEW_RELATION_FRACTION else "continued"
    return "full" if settings.refit else "none"


def _estimate_query_flops(graph: SplitGraph) -> float:
    return _FLOPS_PER_QUERY + _FLOPS_PER_QUERY_AND_ENTITY * len(graph.entities)


def _estimate_fit_flops(graph: SplitGraph, settings: FusionSettings, plan: Plan) -> float:
    slowdown = float(np.interp(len(graph.entities), _CACHE_MISS_ENTITY_RANGE, (1, _MAX_CACHE_MISS_SLOWDOWN)))
    return slowdown * sum(
        cls.estimate_flops(graph.train, settings.structure, plan.effort) for cls in plan.signal_classes
    )


def _choose_fold_count(graph: SplitGraph, settings: FusionSettings, plan: Plan, targets: Sequence[int]) -> int:
    """Return enough folds to supplement a small validation split, within the budget for refitting the signals."""
    if plan.is_cross_validated:
        return _MAX_FOLDS
    usable_fact_count = int((graph.train.relation_sizes[graph.valid.relations] > 0).sum())
    missing_fact_count = get_target_query_count(graph, plan.effort) / 2 - usable_fact_count
    required_folds = missing_fact_count / (FOLD_FRACTION * max(_count_target_facts(graph, targets), 1))
    affordable_folds = _MAX_FOLD_FLOPS * plan.effort**2 / max(_estimate_fit_flops(graph, settings, plan), 1)
    return max(round(min(required_folds, affordable_folds, _MAX_FOLDS)), int(usable_fact_count < _MIN_VALIDATION_FACTS))
