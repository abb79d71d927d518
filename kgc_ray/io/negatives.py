"""Indexes the facts that are known to be false."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import NO_TIME, Facts
from kgc_ray.graph.graph import SPLITS, SplitGraph
from kgc_ray.io.fact_tables import format_fact_rows, make_fact_table, match_facts
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.progress import log

# Keys of `ReadReport.unused_negatives`.
_UNKNOWN_ID = "with an id that the graph lacks"
_MISMATCHED_TIME = "dated unlike the graph's facts"
_ALSO_TRUE = "also given as true"


def attach_negatives(graph: SplitGraph, tables: GraphTables) -> SplitGraph:
    """Return `graph` with its own negatives and those of `tables`, each in the last split that has it.

    A negative is skipped if `graph` lacks one of its ids or has it as a fact, or if it has a time and the facts have
    none, or the reverse. Those are logged, and counted in `read_report`. No index changes.
    """
    if not (tables.negatives or graph.negatives):
        return graph
    skipped_counts = Counter[str]()

    def report_skipped(table: pa.Table, reason: str) -> None:
        if table:
            skipped_counts[reason] = len(table)
            log.warning(f"Skipping {len(table):,} negative fact(s) {reason}: {format_fact_rows(table)}.")

    negatives = graph.negative_facts
    if tables.negatives:
        added, is_matched = match_facts(graph, tables.negatives)
        report_skipped(tables.negatives.filter(~is_matched), _UNKNOWN_ID)
        negatives = Facts.concatenate([negatives, added]).deduplicate()
    facts = Facts.concatenate(list(graph.splits.values()))
    has_valid_time = np.where(negatives.times == NO_TIME, not facts.times.all(), facts.times.any())
    is_true = negatives.is_in(facts)
    for mask, reason in ((~has_valid_time, _MISMATCHED_TIME), (is_true, _ALSO_TRUE)):
        report_skipped(make_fact_table(negatives[mask], graph.entities, graph.relations), reason)
    negatives = negatives[has_valid_time & ~is_true]

    split_indices = np.zeros(len(negatives), int)
    for index, split in enumerate(SPLITS):
        if split in graph.negatives:
            split_indices[negatives.is_in(graph.negatives[split])] = index
        if table := tables.held_out_negatives.get(split):
            split_indices[negatives.is_in(match_facts(graph, table)[0])] = index
    return replace(
        graph,
        negatives={split: kept for index, split in enumerate(SPLITS) if (kept := negatives[split_indices == index])},
        read_report=replace(graph.read_report, unused_negatives=dict(skipped_counts)),
    )


def replace_negatives(tables: GraphTables, negatives: dict[str, pa.Table]) -> GraphTables:
    """Return `tables` with `negatives`, a fact table for each of any splits, in place of its negatives."""
    held_out = {split: table for split, table in negatives.items() if split != "train"}
    combined = pa.concat_tables(negatives.values()) if negatives else None
    return replace(tables, negatives=combined, held_out_negatives=held_out)
