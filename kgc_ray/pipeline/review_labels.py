"""Facts rejected in review, as negative facts for training."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.schemas import Fact
from kgc_ray.io.dates import parse_formatted_time
from kgc_ray.io.fact_tables import match_facts
from kgc_ray.io.merge_entities import redirect_facts
from kgc_ray.io.tables import FACT_SCHEMA
from kgc_ray.progress import log


def add_rejected_facts(graph: SplitGraph, rejected: Sequence[Fact]) -> SplitGraph:
    """Return `graph` with `rejected` among its training negatives, except those that it has as facts or negatives.

    The result is for training only. A model does not store rejections as negatives, since a review may withdraw them.
    """
    if not rejected:
        return graph
    facts = _index_decisions(graph, rejected)
    facts = facts[~facts.is_in(graph.full_graph.facts) & ~facts.is_in(graph.negative_facts)]
    log.info(f"Using {len(facts):,} fact(s) rejected in review as negative facts.")
    negatives = Facts.concatenate([facts, graph.negatives.get("train", facts)]).deduplicate()
    return replace(graph, negatives=graph.negatives | {"train": negatives}) if negatives else graph


def _index_decisions(graph: SplitGraph, decisions: Sequence[Fact]) -> Facts:
    """Return the facts of `decisions` with merged entities redirected, and their reverses, which a decision covers."""
    full_graph = graph.full_graph
    # A decision needs a time if every fact has one, and may have none if no fact has.
    allows_time, requires_time = full_graph.is_temporal, full_graph.facts.times.all()
    rows = [
        dict(fact) | {"time": parse_formatted_time(fact.time)}
        for fact in decisions
        if (allows_time if fact.time else not requires_time)
    ]
    facts, _ = match_facts(graph, pa.Table.from_pylist(rows, FACT_SCHEMA))
    if skipped_count := len(decisions) - len(facts):
        log.warning(f"Skipping {skipped_count:,} rejected fact(s) whose ids or times do not fit the graph.")
    return graph.train.logic.add_reverses(redirect_facts(facts, graph.entities.merge_targets))
