"""`kgc update`: a model with facts and entities added, removed or corrected, and the same weights."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from kgc_ray.errors import InputError, SettingsError
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.model_directory import Model, check_replaceable, read_model, write_model
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.io.extend_graph import check_times, extend_graph, remove_facts
from kgc_ray.io.fact_tables import format_fact_rows, make_fact_table, match_facts
from kgc_ray.io.load import convert_memory_errors, describe_source, read_tables
from kgc_ray.io.merge_entities import list_merges, merge_entities, redirect_facts
from kgc_ray.io.merge_tables import UNDECIDED_ROWS, GraphTables
from kgc_ray.io.negatives import attach_negatives, replace_negatives
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.property_values import subtract_properties
from kgc_ray.io.resolve_ids import resolve_ids
from kgc_ray.io.tables import FACT_SCHEMA
from kgc_ray.io.verdicts import REJECTED
from kgc_ray.isolation import isolate_from_caller, preserve_random_state
from kgc_ray.pipeline.corrections import correct_graph, read_corrections, record_corrections, withdraw_acceptances
from kgc_ray.pipeline.locks import lock_output_directory
from kgc_ray.pipeline.runs import resolve_persistent_directory
from kgc_ray.pipeline.update_log import LOG_KEY, UpdateLog, read_replaced_updates
from kgc_ray.progress import log, show_logs
from kgc_ray.storage import PathLike

_RETRAIN_GROWTH_FRACTION = 0.25  # growth of the training facts above which retraining is advised
# Keys that an entry of `Manifest.updates` has only if they are nonzero.
OPTIONAL_COUNTS = (
    "removed_facts",
    "rows_not_in_graph",
    "rejected_facts",
    "undecided_rows",
    "edited_entities",
    "negative_facts",
    "property_values",
    "merged_entities",
)


@isolate_from_caller()
@preserve_random_state()
def update(
    model: PathLike,
    facts: Any = None,
    out: PathLike | None = None,
    *,
    entities: Any = None,
    properties: Any = None,
    negatives: Any = None,
    remove: Any = None,
    corrections: Any = None,
    reviewed: bool = False,
    force: bool = False,
    discard_updates: bool = False,
    **options: Any,
) -> Ranker:
    """Write `model` to `out` with `facts` and `entities` added and the facts of `remove` removed, and return it.

    `facts`, `remove`, `entities`, `properties`, `negatives` and `options` are as for `load_graph`. A split that `facts`
    has is added to that split, and rows marked as false become review rejections. An entity's new values of a property
    replace its old ones. The updates of another model that `force` replaces at `out` are kept, unless `discard_updates`
    is set.

    `corrections` is the output of `kgc audit` with its `action` column filled in, as a file or a table, or a list of
    `FactCorrection` and `PairCorrection`. `reviewed` applies the corrections and the accepted suggestions that the
    explorer stored for `model`. Both are applied before the other inputs.
    """
    show_logs()
    if "split_by" in options:
        raise SettingsError("An update holds out no facts, so it does not accept split_by. Remove that option.")
    if out is None:
        raise SettingsError("out is required: the directory to write the updated model to.")
    additions = {"source": facts, "entities": entities, "properties": properties, "negatives": negatives}
    additions = {name: item for name, item in additions.items() if item is not None}
    if not additions and remove is None and corrections is None and not reviewed:
        raise SettingsError(
            "There is nothing to update. Give FACTS, --entities, --properties, --negatives, --remove, --corrections "
            "or --reviewed."
        )
    source = resolve_persistent_directory(model)
    output_directory = resolve_persistent_directory(out)
    read_options = ReadOptions.parse(options)
    with lock_output_directory(output_directory):  # two updates in place would each drop the other's facts
        check_replaceable(output_directory, force=force)
        before = read_model(source)
        graph = before.graph
        updates = UpdateLog.from_model(before)
        if (
            not discard_updates
            and str(source) != str(output_directory)
            and (replaced := read_replaced_updates(output_directory, graph))
        ):
            updates = updates.merge(replaced)
            graph = updates.apply(graph)
        with convert_memory_errors("The updated graph"):
            given = [] if corrections is None else read_corrections(graph, corrections, read_options)
            corrected, correction_counts = correct_graph(graph, given, ReviewStore(source) if reviewed else None)
            changed, counts, (accepted, *verdicts) = _change_graph(corrected, additions, remove, read_options)
        counts |= {name: counts.get(name, 0) + count for name, count in correction_counts.items() if count}
        after = _build_updated_model(before, changed, updates.append_difference(graph, changed), counts)
        ranker = Ranker(after)
        for context in ("train", "all"):  # new text is encoded now, and stored with the model
            ranker.get_scorer(context).precompute_embeddings()
        ReviewStore(source).copy_to(output_directory)
        _record_verdicts(ReviewStore(output_directory), changed, *verdicts)
        record_corrections(ReviewStore(output_directory), changed, given, accepted)
        write_model(after, output_directory)
    ranker.apply_decisions(ReviewStore(output_directory).decisions)
    return ranker


def _change_graph(
    before: SplitGraph, additions: dict[str, Any], remove: Any, options: ReadOptions
) -> tuple[SplitGraph, dict[str, int], tuple[Facts, Facts, Facts]]:
    """Return the changed graph, the counts for the manifest, and the added, the rejected and the removed facts.

    `additions` has the inputs that the user gave, by their parameter names in `read_tables`.
    """
    source = describe_source(next(iter(additions.values()), None))
    inputs = {name: item for name, item in additions.items() if name != "negatives"}
    tables = _read_resolved(before, inputs, options, source) if inputs else GraphTables({})
    # Rows marked as false become review rejections, which a later review can withdraw, and not negatives.
    merges = list_merges(before.entities).items()  # inputs may still use the id of a merged entity
    graph = merge_entities(extend_graph(before, replace_negatives(tables, {}), source), merges)
    added = _concatenate_fact_tables(*tables.facts.values())
    accepted, _ = _match_merged_facts(graph, added)
    rejected, unmatched_count = _find_rejected(graph, tables, accepted, source)
    removed, missing_count = accepted[:0], 0
    if remove is not None:
        removed, missing_count = _find_removed(graph, remove, options, accepted)
    counts = {
        "facts": len(graph.full_graph.facts) - len(before.full_graph.facts),
        "entities": len(graph.entities) - len(before.entities),
        "relations": len(graph.relations) - len(before.relations),
    }
    counts["rows_known_already"] = len(added) - counts["facts"]
    graph = remove_facts(graph, removed)
    if (negatives := additions.get("negatives")) is not None:  # after the removal, since it may list a removed fact
        negative_tables = _read_resolved(graph, {"negatives": negatives}, options, describe_source(negatives))
        graph = merge_entities(attach_negatives(graph, negative_tables), merges)
    old_text = zip(before.entities.names, before.entities.descriptions, strict=True)
    new_text = zip(graph.entities.names, graph.entities.descriptions, strict=True)
    edited_count = sum(old != new for old, new in zip(old_text, new_text, strict=False))
    optional_counts = {
        "removed_facts": len(removed),
        "rows_not_in_graph": missing_count + unmatched_count,
        "rejected_facts": len(rejected),
        "undecided_rows": tables.skipped_rows[UNDECIDED_ROWS],
        "edited_entities": edited_count,
        "negative_facts": int((~graph.negative_facts.is_in(before.negative_facts)).sum()),
        "property_values": len(subtract_properties(graph.entities, before.entities)),
    }
    counts |= {name: count for name, count in optional_counts.items() if count}
    if tables.skipped_rows[UNDECIDED_ROWS]:
        log.warning(f"{source}: {tables.skipped_rows[UNDECIDED_ROWS]:,} row(s) have no verdict, and were not added.")
    if not len(graph.train.facts):
        raise InputError(f"--remove {describe_source(remove)} has every training fact of the model. Keep at least one.")
    if still_known := _format_facts(graph, rejected[rejected.is_in(graph.full_graph.facts)]):
        log.warning(f"{source} rejects facts that the graph has: {still_known}. They stay until --remove lists them.")
    return graph, counts, (accepted, rejected, removed)


def _read_resolved(graph: SplitGraph, inputs: dict[str, Any], options: ReadOptions, source: str) -> GraphTables:
    if graph.full_graph.has_time_steps:
        options = options.model_copy(update={"date_format": options.date_format or "steps"})
    tables = read_tables(**{"source": []} | inputs, options=options, known_ids=graph.entities.table["id"])
    return resolve_ids(graph, tables, source)


def _concatenate_fact_tables(*tables: pa.Table) -> pa.Table:
    return pa.concat_tables([FACT_SCHEMA.empty_table(), *tables])


def _match_merged_facts(graph: SplitGraph, table: pa.Table) -> tuple[Facts, np.ndarray]:
    """Return the result of `match_facts`, with each merged entity replaced by the one that was kept."""
    facts, is_matched = match_facts(graph, table)
    return redirect_facts(facts, graph.entities.merge_targets), is_matched


def _find_rejected(graph: SplitGraph, tables: GraphTables, accepted: Facts, source: str) -> tuple[Facts, int]:
    """Return the facts of the rows marked as false, and the number of such rows with an id that `graph` lacks."""
    table = tables.excluded_facts.get(REJECTED, _concatenate_fact_tables())
    check_times(table["time"].to_numpy(), graph.full_graph, source)
    rejected, is_matched = _match_merged_facts(graph, table)
    if conflicts := _format_facts(graph, rejected[rejected.is_in(accepted)]):
        raise InputError(f"{source} marks these facts both as true and as false: {conflicts}. Keep one row of each.")
    if unmatched := table.filter(~is_matched):
        log.warning(f"{source}: rejected rows with an unknown id are not recorded: {format_fact_rows(unmatched)}.")
    return rejected.deduplicate(), len(unmatched)


def _find_removed(graph: SplitGraph, remove: Any, options: ReadOptions, accepted: Facts) -> tuple[Facts, int]:
    """Return the facts of `graph` that `remove` lists, and the number of its rows that are not in `graph`."""
    source = describe_source(remove)
    tables = _read_resolved(graph, {"source": remove}, options, source)
    groups = [
        table for table in (_concatenate_fact_tables(*tables.facts.values()), *tables.excluded_facts.values()) if table
    ]
    if len(groups) > 1:
        raise InputError(
            f"--remove {source} has rows with different verdicts, so it is ambiguous which to remove. Keep only "
            "the rows to remove."
        )
    table = _concatenate_fact_tables(*groups)
    check_times(table["time"].to_numpy(), graph.full_graph, source)
    facts, is_known = _match_merged_facts(graph, table)
    is_in_graph = facts.is_in(graph.full_graph.facts)
    is_known[is_known] = is_in_graph
    if missing := table.filter(~is_known):
        log.warning(f"--remove {source}: {len(missing):,} row(s) are not in the graph: {format_fact_rows(missing)}.")
    removed = facts[is_in_graph].deduplicate()
    if conflicts := _format_facts(graph, removed[removed.is_in(accepted)]):
        raise InputError(f"FACTS adds and --remove {source} removes these facts: {conflicts}. Keep each in one file.")
    return removed, len(missing)


def _format_facts(graph: SplitGraph, facts: Facts) -> str:
    return format_fact_rows(make_fact_table(facts, graph.entities, graph.relations))


def _record_verdicts(review_store: ReviewStore, graph: SplitGraph, rejected: Facts, removed: Facts) -> None:
    """Record `rejected`, and withdraw the acceptance of `removed`, which would otherwise be added again."""
    withdraw_acceptances(review_store, graph, removed)
    verdict_by_key = {decision.key: decision.verdict for decision in review_store.decisions}
    decisions = [Decision(**dict(fact), verdict="rejected") for fact in format_named_facts(graph.train, rejected)]
    review_store.record_many([decision for decision in decisions if verdict_by_key.get(decision.key) != "rejected"])


def _build_updated_model(before: Model, graph: SplitGraph, updates: UpdateLog, counts: dict[str, int]) -> Model:
    training_graph = before.training_graph or before.graph
    data_hash = graph.compute_fingerprint()
    if counts["relations"] or len(graph.train.facts) > (1 + _RETRAIN_GROWTH_FRACTION) * len(training_graph.train.facts):
        log.info("With new relations, or this many new facts, `kgc train MODEL` would give better answers.")
    changes: dict[str, Any] = {
        "updates": [*before.manifest.updates, counts],
        "training": before.manifest.training | {LOG_KEY: updates.model_dump(mode="json")},
    }
    if data_hash == before.manifest.data_hash:
        log.info("The update changes no fact and no text.")
    else:  # the test metrics were those of the previous graph
        changes |= {"data_hash": data_hash, "test": None, "cross_validation": None, "test_without_llm_text": None}
    manifest = before.manifest.model_copy(update=changes)
    return replace(
        before,
        manifest=manifest,
        graph=graph,
        scorer=before.scorer.bind_graph(graph.train),
        training_graph=training_graph,
    )
