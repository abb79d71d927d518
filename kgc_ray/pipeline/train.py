"""`kgc train`: resolve the graph, the settings and the LLM text, then run the method's training function."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kgc_ray.distributed.runner import open_runner
from kgc_ray.errors import InputError, SettingsError
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.splits import select_target_facts
from kgc_ray.graph.summary import count_common_facts, count_known_facts
from kgc_ray.inference.model_directory import check_replaceable, read_model
from kgc_ray.inference.ranker import Ranker
from kgc_ray.isolation import isolate_from_caller, preserve_random_state
from kgc_ray.llm.backend import load_backend_class
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.context import Overrides, PretrainedModel, TrainingContext
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.registry import get_method, list_methods
from kgc_ray.nn.language import is_english
from kgc_ray.pipeline.enrich import LlmOptions
from kgc_ray.pipeline.finalize import ModelFinalizer
from kgc_ray.pipeline.llm_client import BatchLlmClient
from kgc_ray.pipeline.llm_text import FINGERPRINT_KEY, prepare_enrichment
from kgc_ray.pipeline.load_model import load_model
from kgc_ray.pipeline.locks import lock_output_directory
from kgc_ray.pipeline.recipe import (
    LLM_SETTINGS_KEYS,
    Recipe,
    check_overrides_apply,
    flatten_settings,
    read_overrides,
    resolve_recipe,
)
from kgc_ray.pipeline.replaced_inputs import read_replaced_targets
from kgc_ray.pipeline.retrain import TrainingInput, copy_llm_responses, find_model, inherit_settings, read_method
from kgc_ray.pipeline.review_labels import add_rejected_facts
from kgc_ray.pipeline.runs import open_work_directory, resolve_persistent_directory
from kgc_ray.pipeline.targets import prepare_targets
from kgc_ray.pipeline.update_log import LOG_FILE
from kgc_ray.progress import log, show_logs
from kgc_ray.runner import Runner
from kgc_ray.storage import Directory, PathLike

_MIN_TRAINING_FACTS = 50  # fewer are an error
_RECOMMENDED_TRAINING_FACTS = 1_000  # fewer cause a warning
_HELD_OUT_SPLITS = ("valid", "test")


@isolate_from_caller()
@preserve_random_state()
def train(
    graph: Any,
    out: PathLike | Directory,
    *,
    method: str | None = None,
    llm: str | None = None,
    llm_url: str | None = None,
    relation_llm: str | None = None,
    max_calls: int | None = None,
    enrichment: PathLike | None = None,
    recipe: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    time_budget: str | float | None = None,
    target_relations: Sequence[str] | None = None,
    refit: bool | None = None,
    workers: int | None = None,
    address: str | None = None,
    force: bool = False,
    discard_updates: bool = False,
) -> Ranker:
    """Train a model, evaluate it on the test facts, and write it. Calling again resumes an interrupted run.

    Args:
        graph: Anything that `load_graph` takes, or the path of a model, whose facts, updates, review decisions,
            settings and LLM text are then used.
        out: The model directory to write. Review decisions that are stored beside it become training labels.
        method: The name of the method to train.
        llm: The LLM that generates text for training, as `backend:model`.
        llm_url: The URL of the server for `llm`.
        relation_llm: Another LLM for the relations' phrases.
        max_calls: Maximum number of LLM requests.
        enrichment: A directory that `enrich` wrote.
        recipe: A YAML file or a bundled recipe's name, or several joined by `+`.
        settings: Values by setting name, as for `--set`. They override `recipe`.
        seed: Seed of every random draw.
        time_budget: Approximate training time, in seconds or like `"90s"`, `"60m"` or `"2h"`.
        target_relations: Ids or names of the relations to hold out, fit, calibrate and report on. The others are
            context. An empty list selects all relations, whatever the targets of the model that is trained again.
        refit: How the fused ranker's signals learn the held-out facts, for prediction. By default the embeddings
            continue their training. True fits every signal again from scratch, and False skips the step.
        workers: Number of Ray workers. Without it and `address`, everything runs in this process.
        address: Address of the Ray cluster to join.
        force: Whether to replace a finished model, or an unfinished run with other data or settings.
        discard_updates: Whether to drop the updates, properties, negative facts and target relations of the model
            that `force` replaces.

    Returns:
        The `Ranker` of the new model.
    """
    show_logs()
    source_model = find_model(graph)
    if source_model:
        method = method or read_method(source_model, recipe, settings)
    if isinstance(target_relations, str):  # one name, which may contain a comma
        target_relations = [target_relations]
    overrides = read_overrides(
        recipe,
        settings,
        method=method,
        seed=seed,
        time_budget=time_budget,
        target_relations=target_relations,
        refit=refit,
    )
    output_directory = resolve_persistent_directory(out)
    requested_recipe = resolve_recipe(overrides)
    check_overrides_apply(overrides, requested_recipe.method)
    get_method(requested_recipe.method).check_settings(requested_recipe)
    if not llm and (llm_url or relation_llm or max_calls is not None):
        raise SettingsError("--llm-url, --relation-llm and --max-calls require --llm. Give that too, or none of them.")
    llm_options = LlmOptions(llm, llm_url, relation_llm, max_calls) if llm else None
    if not source_model:  # before the graph is loaded, which may download it
        _check_llm_options(requested_recipe, llm_options, enrichment, Enrichment.empty())
    with lock_output_directory(output_directory), open_runner(workers, address) as runner:
        check_replaceable(output_directory, force=force)
        source = TrainingInput.from_source(graph, source_model, output_directory, discard_updates=discard_updates)
        if source_model:
            overrides = inherit_settings(source_model, overrides, has_llm=bool(llm), has_enrichment=bool(enrichment))
            _check_llm_options(resolve_recipe(overrides), llm_options, enrichment, source.enrichment)
            if llm:
                copy_llm_responses(source_model, output_directory)
        elif "target_relations" not in overrides and not discard_updates:
            overrides["target_relations"] = read_replaced_targets(source.graph, output_directory)
        overrides = resolve_model_paths(overrides)
        context = _create_context(source, overrides, llm_options, enrichment, runner, output_directory, force=force)
        get_method(context.recipe.method).train(context)
        context.work_directory.delete_tree()
    return load_model(output_directory)


def _create_context(
    source: TrainingInput,
    overrides: Overrides,
    llm_options: LlmOptions | None,
    enrichment_path: PathLike | None,
    runner: Runner,
    output_directory: Directory,
    *,
    force: bool,
) -> TrainingContext:
    """Validate the run, prepare its LLM text and work directory, and return the method's inputs."""
    method = get_method(resolve_recipe(overrides).method)
    target_names = resolve_recipe(overrides).target_relations
    graph, target_ids = prepare_targets(source.graph, target_names, source.original_graph, source.former_targets)
    target_indices = tuple(map(graph.relations.resolve, target_ids))
    overrides = overrides | {"target_relations": target_ids}
    check_trainable(graph)
    enrichment = source.enrichment
    if method.uses_enrichment and (llm_options or enrichment_path):
        enrichment, overrides = prepare_enrichment(
            graph, overrides, llm_options, enrichment_path, runner, output_directory
        )
        llm_options = None  # the method reads the LLM's text, and sends no request itself

    development_graph = add_rejected_facts(graph, source.rejected).drop_test_split()
    development_graph = replace(development_graph, valid=select_target_facts(development_graph.valid, target_indices))
    english = not method.has_multilingual_defaults or is_english(development_graph.entities)
    resolve = partial(resolve_recipe, gpu=runner.has_gpu, english=english)
    max_calls = llm_options.max_calls if llm_options else None
    llm_overrides = method.resolve_settings(resolve(overrides), has_llm=llm_options is not None, max_calls=max_calls)
    recipe = resolve(overrides | llm_overrides)
    llm = LlmConfig.parse(llm_options.name, llm_options.url, recipe.llm) if llm_options else None
    if llm:
        load_backend_class(llm).check(llm)
    log.info(f"Settings: {recipe.get_group(method.settings_class).model_dump_json(exclude_none=True)}")

    identity = {FINGERPRINT_KEY: enrichment.compute_fingerprint()} if method.uses_enrichment else {"LLM": str(llm)}
    identity |= _select_identifying_settings(recipe) | {"data": development_graph.compute_fingerprint()}
    identity["properties"] = development_graph.entities.properties.compute_fingerprint()
    identity["negative facts"] = hashlib.sha256(development_graph.negative_facts.table.tobytes()).hexdigest()
    work_directory = open_work_directory(output_directory, identity, force=force)
    if source.updates:
        work_directory.write_json(LOG_FILE, source.updates.model_dump(mode="json"))
    else:
        work_directory.delete_file(LOG_FILE)

    refit_graph = None
    if method.requests_refit(recipe):
        refit_graph = SplitGraph(
            graph.full_graph, graph.valid[:0], graph.test[:0], negatives={"train": development_graph.negative_facts}
        )
    llm_cache_directory = output_directory.get_sibling(".llm")
    return TrainingContext(
        graph=development_graph,
        target_indices=target_indices,
        encoding_graph=graph.train,
        refit_graph=refit_graph,
        test_fact_count=len(select_target_facts(graph.test, target_indices)),
        recipe=recipe,
        runner=runner,
        work_directory=work_directory,
        finalizer=ModelFinalizer(graph, development_graph, recipe, work_directory, output_directory),
        enrichment=enrichment,
        llm=llm,
        llm_cache_directory=llm_cache_directory,
        create_llm_client=partial(BatchLlmClient, llm_cache_directory, runner, max_calls),
        load_pretrained_model=partial(_load_pretrained_model, graph),
    )


def _check_llm_options(
    recipe: Recipe, llm_options: LlmOptions | None, enrichment_path: PathLike | None, inherited_text: Enrichment
) -> None:
    """Raise `SettingsError` if LLM text is given to a method that reads none, or is required and missing."""
    method = get_method(recipe.method)
    if not method.uses_enrichment:
        if enrichment_path or (llm_options and llm_options.relation_llm):
            raise SettingsError(f"--method {method.name} takes neither --enrichment nor --relation-llm.")
        return
    if llm_options or enrichment_path or inherited_text.predicted_texts or inherited_text.relation_phrases:
        return
    if recipe.needs_llm:
        raise SettingsError("These settings need LLM text. Give --llm, or the output of `kgc enrich` as --enrichment.")
    method.check_without_llm_text(recipe)


def check_trainable(graph: SplitGraph) -> None:
    """Raise `InputError` if `graph` has too few facts, and warn if it is small or leaks held-out facts."""
    fact_count = len(graph.train.facts)
    if fact_count < _MIN_TRAINING_FACTS:
        raise InputError(
            f"This graph is too small to learn from: it has {fact_count} training facts. The minimum is "
            f"{_MIN_TRAINING_FACTS}, and about {_RECOMMENDED_TRAINING_FACTS:,} are recommended."
        )
    if not len(graph.valid):
        raise InputError(
            f"The graph has {fact_count:,} training facts but no validation facts for model selection. "
            "Add facts to valid.tsv, or give entities several facts each, so that some can be held out."
        )
    if fact_count < _RECOMMENDED_TRAINING_FACTS:
        log.warning(f"With only {fact_count} training facts, the model's metrics and probabilities are imprecise.")
    for split in _HELD_OUT_SPLITS:
        if leaked_count := count_common_facts(graph.train.facts, graph.splits[split]):
            log.warning(f"{leaked_count:,} {split} facts are also training facts, which inflates the {split} metrics.")


def resolve_model_paths(overrides: Overrides) -> Overrides:
    """Make the paths of local pretrained models absolute, because workers have other working directories."""
    names = [name for method in list_methods() for name in method.model_path_settings if name in overrides]
    return overrides | {name: str(Path(overrides[name]).resolve()) for name in names if Path(overrides[name]).is_dir()}


def _select_identifying_settings(recipe: Recipe) -> Overrides:
    """Return the settings that a resumed run must keep. The LLM's are exempt, since its text or name is compared."""
    exempt_names = {"needs_llm", *(name for method in list_methods() for name in method.resume_safe_settings)}
    settings = flatten_settings(recipe.model_dump(mode="json", exclude=set(LLM_SETTINGS_KEYS)))
    return {name: value for name, value in settings if name not in exempt_names}


def _load_pretrained_model(graph: SplitGraph, path: str) -> PretrainedModel:
    """Load the model at `path`, and compare its training facts with the held-out facts of `graph`."""
    model = read_model(resolve_persistent_directory(path))
    leaked_fact_counts = {}
    for split in _HELD_OUT_SPLITS:
        known_count = count_known_facts(model.graph.train, graph.splits[split], graph)
        if known_count > count_common_facts(graph.train.facts, graph.splits[split]):  # the graph's own overlap
            leaked_fact_counts[split] = known_count
    has_same_graph = model.training_graph is None and model.manifest.data_hash == graph.compute_fingerprint()
    return PretrainedModel(model.manifest.method, model.scorer, has_same_graph, leaked_fact_counts)
