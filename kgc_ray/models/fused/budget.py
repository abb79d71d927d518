"""Dividing the time budget among the frozen text encoder, KERMIT and the other signals."""

from collections.abc import Sequence
from functools import partial

from kgc_ray.graph.graph import SplitGraph
from kgc_ray.models.context import BaseRecipe
from kgc_ray.models.fused.plan import Plan, estimate_plan_flops, make_plan
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.nn.entities import has_natural_language
from kgc_ray.progress import log
from kgc_ray.training import hardware

_MAX_TEXT_SECONDS = 900  # for encoding all entities, without a time budget
_MAX_TEXT_BUDGET_FRACTION = 0.5  # the same limit as a fraction of the time budget
_MIN_KERMIT_BUDGET_FRACTION = 0.25  # lower bound of KERMIT's fraction of the time budget, if it is trained
# KERMIT's costs, in units of one forward pass of the frozen encoder over one entity's text:
_TRAINING_PASSES_PER_FACT = 10  # in one epoch
_ENCODING_PASSES_PER_ENTITY = 3  # for validating and for the stored embeddings
_QUERY_PASSES_PER_VALIDATION_FACT = 8  # for the combiner, the calibration and the test
_FIXED_QUERY_PASSES = 10_000  # for the same steps, whatever the number of validation facts


def plan_training(
    graph: SplitGraph,
    recipe: BaseRecipe,
    models: set[str],
    text_seconds: float,
    *,
    prefers_kermit: bool,
    targets: Sequence[int] = (),
) -> Plan:
    """Return the plan that fits `recipe.time_budget` on this machine.

    `models` names the available shared models. `text_seconds` is the frozen encoder's time for all entities. With
    `prefers_kermit`, `train_kermit=auto` trains KERMIT even if the budget leaves less than half an epoch for it.
    `targets` are the indices of the target relations.
    """
    settings = recipe.get_group(FusionSettings)
    make_graph_plan = partial(make_plan, graph, settings, targets=targets)
    budget = recipe.time_budget
    if text_seconds > (budget * _MAX_TEXT_BUDGET_FRACTION if budget else _MAX_TEXT_SECONDS):
        log.info(
            f"Encoding the text would take {text_seconds / 60:.1f} minutes, so only its words are used. "
            "A --time-budget of twice that enables the text encoder."
        )
        models = models - {"text"}
        text_seconds = 0.0
    cpu_flops = hardware.estimate_device_flops("fp32", cpu=True)
    spare_seconds = 0.0
    if budget:
        default_plan = make_graph_plan(models, None)
        spare_seconds = budget - text_seconds - estimate_plan_flops(graph, settings, default_plan, targets) / cpu_flops

    pass_seconds = text_seconds / len(graph.entities)
    half_epoch_seconds = pass_seconds * (
        _TRAINING_PASSES_PER_FACT * len(graph.train.facts) / 2 + _ENCODING_PASSES_PER_ENTITY * len(graph.entities)
    )
    can_train_kermit = "kermit" not in models | settings.excluded_signals and has_natural_language(graph.entities)
    is_worthwhile = prefers_kermit or spare_seconds > half_epoch_seconds > 0
    should_train_kermit = is_worthwhile if settings.train_kermit == "auto" else settings.train_kermit
    if not (can_train_kermit and should_train_kermit):
        if can_train_kermit:
            log.info(
                "KERMIT is not trained. A longer --time-budget, a GPU, LLM text or --set train_kermit=true adds it."
            )
        return make_graph_plan(models, (budget - text_seconds) * cpu_flops if budget else None)

    plan = make_graph_plan(models | {"kermit"}, None)
    if budget is None:
        return plan
    query_seconds = pass_seconds * (_QUERY_PASSES_PER_VALIDATION_FACT * len(graph.valid) + _FIXED_QUERY_PASSES)
    kermit_seconds = max(spare_seconds - query_seconds, _MIN_KERMIT_BUDGET_FRACTION * budget)
    if kermit_seconds > spare_seconds - query_seconds:  # the other signals get less time
        signal_seconds = budget - text_seconds - query_seconds - kermit_seconds
        plan = make_graph_plan(models | {"kermit"}, max(signal_seconds, 1.0) * cpu_flops)
    return plan.model_copy(update={"kermit_seconds": kermit_seconds})
