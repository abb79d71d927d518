"""The graph, settings and LLM text of a training run that starts from a model or replaces one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SPLITS, SplitGraph
from kgc_ray.graph.inverses import find_inverse_pairs
from kgc_ray.graph.summary import format_input_summary
from kgc_ray.inference.model_directory import read_manifest, read_model
from kgc_ray.inference.review import ReviewStore
from kgc_ray.inference.schemas import Fact
from kgc_ray.io.axioms import make_axiom_table
from kgc_ray.io.build_graph import build_split_graph, make_type_table
from kgc_ray.io.datasets import list_benchmark_names
from kgc_ray.io.fact_tables import make_fact_table
from kgc_ray.io.load import is_model_directory, load_graph
from kgc_ray.io.merge_entities import merge_entities
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.negatives import replace_negatives
from kgc_ray.io.property_values import make_property_table
from kgc_ray.models.context import Overrides
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.registry import list_methods
from kgc_ray.pipeline.corrections import correct_graph
from kgc_ray.pipeline.recipe import Recipe, flatten_settings, read_overrides, resolve_recipe
from kgc_ray.pipeline.replaced_inputs import keep_replaced_inputs
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.pipeline.update_log import UpdateLog, read_replaced_updates
from kgc_ray.progress import log
from kgc_ray.storage import Directory, PathLike

_FORMER_DEFAULTS = {"fusion.refit": False}


def find_model(source: Any) -> Directory | None:
    """Return the model directory that the GRAPH argument `source` names, or None if it names anything else."""
    if not isinstance(source, str | os.PathLike | Directory):
        return None
    directory = Directory(source)
    if directory.is_local and not os.path.exists(directory.path):
        if str(source).lower() in ("places", *list_benchmark_names()):
            return None
        directory = resolve_persistent_directory(source)
    return directory if is_model_directory(directory) else None


@dataclass(frozen=True)
class TrainingInput:
    """The graph to train on, the updates that it includes, and what else it takes from a model."""

    graph: SplitGraph
    updates: UpdateLog
    original_graph: SplitGraph  # before `updates`
    former_targets: list[str]  # the ids of the target relations of the model that is trained again
    rejected: list[Fact]  # in review
    enrichment: Enrichment

    @classmethod
    def from_source(cls, source: Any, model: Directory | None, out: Directory, *, discard_updates: bool) -> Self:
        """Load `model`, or else the graph `source`, and apply the review decisions of `model` and `out`.

        The decisions of `model` are copied to `out`. Unless `discard_updates`, the updates, properties and negative
        facts of the model at `out` are added.
        """
        if model:
            original, updates, enrichment = _load_model(model)
            ReviewStore(model).copy_to(out)
        else:
            original, updates, enrichment = load_graph(source), UpdateLog(), Enrichment.empty()
        if not discard_updates and str(model) != str(out):
            updates = updates.merge(read_replaced_updates(out, original))
            original = keep_replaced_inputs(original, out)
        log.info(format_input_summary(original))
        review = ReviewStore(out)
        if review.accepted or review.corrections:
            updated = updates.apply(original)
            reviewed, counts = correct_graph(updated, [], review)
            updates = updates.append_difference(updated, reviewed)
            log.info(
                f"The decisions in {review.directory} add {counts['facts']:,} fact(s), remove "
                f"{counts['removed_facts']:,}, and merge {counts['merged_entities']:,} entities."
            )
        graph = _apply_updates(original, updates) if updates or model else original
        former_targets = read_manifest(model).target_relations if model else []
        return cls(graph, updates, original, former_targets, review.rejected, enrichment)


def read_method(model: Directory, recipe: PathLike | None, settings: Mapping[str, Any] | None) -> str:
    """Return the method that `settings` or `recipe` selects, or else that of `model`."""
    return str((read_overrides(recipe, None) | dict(settings or {})).get("method") or read_manifest(model).method)


def inherit_settings(model: Directory, overrides: Overrides, *, has_llm: bool, has_enrichment: bool) -> Overrides:
    """Return every setting of `model`, except where `overrides` or a default derived from them replaces it."""

    def resolve_settings(selected: Overrides) -> Overrides:
        return dict(flatten_settings(resolve_recipe(selected).model_dump()))

    settings = read_manifest(model).settings
    stored = dict(flatten_settings(Recipe.parse(settings).model_dump()))
    defaults = resolve_settings({})
    if "target_relations" not in settings:  # the model is from a release with other defaults
        stored |= {name: defaults[name] for name, value in _FORMER_DEFAULTS.items() if stored[name] == value}
    requested = resolve_settings(overrides)
    # Settings derived from an overridden one, such as `fusion.text_encoder` from `kermit.encoder`, are derived again.
    derived = resolve_settings({name: stored[name] for name in overrides})
    inherited = {
        name: requested[name] if value in (defaults[name], derived[name]) else value
        for name, value in stored.items()
        if not (has_enrichment and name.startswith("enrichment."))  # the directory's own settings apply
    }
    for method in list_methods():
        inherited |= {name: defaults[name] for name in method.list_stale_settings(inherited, has_llm=has_llm)}
    return inherited | overrides


def copy_llm_responses(model: Directory, out: Directory) -> None:
    """Copy the cached LLM responses of `model` to `out`."""
    for suffix, subdirectory in ((".llm", ""), (".enrichment", "/replies")):
        source, target = (directory.get_sibling(suffix + subdirectory) for directory in (model, out))
        for name in set(source.list_files()) - set(target.list_files()):
            target.write_bytes(name, source.read_bytes(name))


def _load_model(directory: Directory) -> tuple[SplitGraph, UpdateLog, Enrichment]:
    """Return the graph that the model was trained on, its updates, and its LLM text."""
    model = read_model(directory)
    updates = UpdateLog.from_model(model)
    log.info(
        f"Training again on {directory}, with its settings and its updates ({updates.format_changes() or 'none'})."
    )
    enrichment = model.manifest.get_method().get_enrichment(model.scorer)
    return model.training_graph or model.graph, updates, enrichment or Enrichment.empty()


def _apply_updates(graph: SplitGraph, updates: UpdateLog) -> SplitGraph:
    """Return `graph` with `updates`, indexed as a newly loaded graph, with no leak between its splits."""
    updated = updates.apply(graph)
    by_date = graph.is_forecast and not updated.is_forecast
    if by_date:
        log.info("The updates have facts as recent as the held-out ones, so the graph is split by date again.")
    splits = (
        {"train": updated.full_graph.facts} if by_date else _separate_inverse_facts(updated, graph.full_graph.facts)
    )
    entities, relations = updated.entities, updated.relations
    tables = GraphTables(
        {split: make_fact_table(facts, entities, relations) for split, facts in splits.items()},
        entities.table.select(["id", "name", "description"]),
        relations.table.select(["id", "name", "description"]),
        make_type_table(entities) or None,
        lists_entities=bool(graph.listed_entity_count or not updated.full_graph.degrees.all()),
        properties=make_property_table(entities),
        axioms=make_axiom_table(relations),
    )
    negatives = {split: make_fact_table(facts, entities, relations) for split, facts in updated.negatives.items()}
    rebuilt = build_split_graph(replace_negatives(tables, negatives), "The updated graph", by_date=by_date)
    return merge_entities(rebuilt, updates.merges.items())


def _separate_inverse_facts(graph: SplitGraph, original: Facts) -> dict[str, Facts]:
    """Return the splits of `graph`. A training fact outside `original` moves to its held-out inverse's split."""
    facts = Facts.concatenate(list(graph.splits.values()))
    split_indices = np.repeat(np.arange(len(SPLITS)), [len(split) for split in graph.splits.values()])
    is_added = (split_indices == 0) & ~facts.is_in(original)
    new_split_indices = split_indices.copy()
    first, second = find_inverse_pairs(facts)
    for rows, inverses in ((first, second), (second, first)):
        np.maximum.at(new_split_indices, rows[is_added[rows]], split_indices[inverses[is_added[rows]]])
    if moved_count := int((new_split_indices != split_indices).sum()):
        log.info(f"{moved_count:,} added fact(s) are inverses of held-out facts, and are held out with them.")
    return {split: facts[new_split_indices == index] for index, split in enumerate(SPLITS)}
