"""Training the fused ranker: the plan, then the shared text models, then the signals and the combiner."""

from dataclasses import replace
from functools import partial
from typing import Any

from kgc_ray.models.context import TrainingContext
from kgc_ray.models.fused.budget import plan_training
from kgc_ray.models.fused.fit import fit_fused_scorer, refit_signals
from kgc_ray.models.fused.plan import Plan
from kgc_ray.models.fused.query_sets import hold_out_negatives
from kgc_ray.models.fused.settings import FusionSettings
from kgc_ray.models.fused.text_models import encode_entities, load_shared_models
from kgc_ray.models.kermit.scorer import KermitScorer
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.models.kermit.training import has_kermit_scorer, load_kermit_scorer, train_kermit_scorer
from kgc_ray.progress import log, log_duration
from kgc_ray.runner import LocalRunner, make_stage_mapper
from kgc_ray.signals.base import FitContext
from kgc_ray.training import hardware

_PLAN_FILE = "plan.json"


def train_fused(context: TrainingContext) -> None:
    """Train the fused ranker and finalize the model. An interrupted run resumes from the work directory."""
    settings = context.recipe.get_group(FusionSettings)
    available_models = load_shared_models(context, settings)
    plan = _load_or_make_plan(context, available_models)
    log.info(
        f"Signals: {', '.join(plan.signals)}. Effort {plan.effort:g}, with {plan.folds} fold(s) beside validation."
    )
    fit_context = FitContext(
        hold_out_negatives(context.graph),
        settings.structure,
        context.recipe.seed,
        plan.effort,
        context.work_directory,
        make_stage_mapper(context.runner, uses_gpu=plan.uses_gpu),
        _prepare_shared_models(context, plan, available_models),
    )
    scoring_runner = context.runner if plan.uses_gpu else LocalRunner()
    call = partial(scoring_runner.call, directory=context.work_directory)
    scorer, folds = fit_fused_scorer(fit_context, plan, context.target_indices, settings.shortlist, call)
    if context.refit_graph is not None:
        scorer = refit_signals(replace(fit_context, graph=context.refit_graph), plan, scorer)
    training_record = plan.model_dump()
    for signal in scorer.signal_set.signals:
        training_record |= signal.get_training_record()
    finalize_model = partial(
        context.finalizer.finalize_model, max_validation_facts=plan.max_validation_facts, folds=folds
    )
    call(partial(finalize_model, scorer, training_record, plan.most_test_facts, plan.calibration_queries))


def _load_or_make_plan(context: TrainingContext, models: dict[str, Any]) -> Plan:
    """The plan is stored, because it depends on measured speeds and a resumed run must keep it."""
    work_directory = context.work_directory
    if not work_directory.has_file(_PLAN_FILE):
        enrichment = context.enrichment
        has_llm_text = len(enrichment.predicted_texts) > 0 or len(enrichment.relation_phrases) > 0
        prefers_kermit = context.runner.has_gpu or has_llm_text
        text_seconds = 0.0
        if "text" in models:
            device_flops = context.runner.call(partial(hardware.estimate_device_flops, "auto"), work_directory)
            text_seconds = models["text"].estimate_flops(context.graph.entities) / device_flops
        plan = plan_training(
            context.graph,
            context.recipe,
            set(models),
            text_seconds,
            prefers_kermit=prefers_kermit,
            targets=context.target_indices,
        )
        work_directory.write_json(_PLAN_FILE, plan.model_dump())
    return Plan(**work_directory.read_json(_PLAN_FILE))


def _prepare_shared_models(context: TrainingContext, plan: Plan, available_models: dict[str, Any]) -> dict[str, Any]:
    """Return the shared models that the plan's signals use, by name, after training or encoding what they lack."""
    models = {name: model for name, model in available_models.items() if name in plan.shared_models}
    if "kermit" in plan.shared_models and "kermit" not in models:
        models["kermit"] = _train_kermit(context, plan)
    if "text" in models:
        all_entities = context.encoding_graph.entities
        encode = partial(
            encode_entities, models["text"], all_entities, len(context.graph.entities), context.work_directory
        )
        with log_duration("Encoding text"):
            models["text"] = context.runner.call(encode, context.work_directory)
    return models


def _train_kermit(context: TrainingContext, plan: Plan) -> KermitScorer:
    """Train KERMIT within `plan.kermit_seconds` unless it is stored already, and record its steps in `plan`."""
    directory = context.work_directory / "kermit"
    if not has_kermit_scorer(directory):
        settings = context.recipe.get_group(KermitSettings)
        training = settings.training.model_copy(update={"time_budget": plan.kermit_seconds})
        # hops=0 disables the proximity bonus, which the path signals make redundant.
        settings = settings.model_copy(update={"training": training, "hops": 0})
        plan.kermit_steps = train_kermit_scorer(context, settings, directory)
        context.work_directory.write_json(_PLAN_FILE, plan.model_dump())
    return load_kermit_scorer(directory, context.encoding_graph)
