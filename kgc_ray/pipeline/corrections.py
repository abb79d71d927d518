"""Applies a reviewer's corrections and accepted suggestions to a graph."""

import os
import tempfile
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgc_ray.errors import InputError
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.audit.files import make_correction_table, parse_corrections
from kgc_ray.inference.audit.schemas import Correction, FactCorrection, PairCorrection
from kgc_ray.inference.input_tables import convert_to_rows
from kgc_ray.inference.review import Decision, ReviewStore
from kgc_ray.inference.schemas import Fact
from kgc_ray.io.dates import parse_formatted_time
from kgc_ray.io.extend_graph import extend_graph, remove_facts
from kgc_ray.io.fact_tables import make_fact_table, match_facts
from kgc_ray.io.files import read_table
from kgc_ray.io.merge_entities import list_merges, merge_entities, redirect_facts
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.negatives import replace_negatives
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.tables import FACT_SCHEMA
from kgc_ray.progress import log
from kgc_ray.storage import Directory


def read_corrections(graph: SplitGraph, source: Any, options: ReadOptions) -> list[Correction]:
    """Return the corrections of `source`: a file, a DataFrame, an Arrow table, or a list of corrections."""
    if isinstance(source, str | os.PathLike):
        with tempfile.TemporaryDirectory() as temporary_directory:
            name = os.fspath(source)
            path = (
                Directory(name).download_path(Path(temporary_directory)) if "://" in name else Path(name).expanduser()
            )
            if not path.is_file():
                raise InputError(f"--corrections {path} is not a file. Give the reviewed output of `kgc audit`.")
            rows = read_table(path, options)
    else:
        rows = convert_to_rows("corrections", make_correction_table(source) if isinstance(source, list) else source)
    corrections = [item for item in parse_corrections(graph, rows, options.date_format) if item.action != "undecided"]
    if not corrections:
        raise InputError(f"{rows} has no action in any row. Write remove, replace, merge or keep in its action column.")
    action_by_key: dict[Any, str] = {}
    for correction in corrections:
        if (action := action_by_key.setdefault(correction.key, correction.action)) != correction.action:
            listed = ", ".join(filter(None, correction.key))
            raise InputError(f"{rows} has the actions {action} and {correction.action} for ({listed}). Keep one row.")
    return corrections


def correct_graph(
    graph: SplitGraph, corrections: Sequence[Correction], review_store: ReviewStore | None
) -> tuple[SplitGraph, dict[str, int]]:
    """Return `graph` with `corrections` and the decisions of `review_store`, and the counts for the manifest.

    `corrections` override stored corrections of the same facts or pairs.
    """
    if not corrections and not review_store:
        return graph, {}
    known = graph.full_graph.facts
    if missing_count := int((~_index_facts(graph, _list_errors(corrections)).is_in(known)).sum()):
        log.warning(f"--corrections: {missing_count:,} row(s) to remove or replace are not in the graph.")
    stored = review_store.corrections if review_store else []
    latest = list({correction.key: correction for correction in (*stored, *corrections)}.values())
    corrected = _apply_corrections(graph, latest)
    if review_store:
        corrected = _add_accepted_facts(corrected, review_store, _list_errors(latest))
    old_facts = redirect_facts(known, corrected.entities.merge_targets).deduplicate()
    new_facts = corrected.full_graph.facts
    return corrected, {
        "facts": int((~new_facts.is_in(old_facts)).sum()),
        "removed_facts": int((~old_facts.is_in(new_facts)).sum()),
        "merged_entities": len(list_merges(corrected.entities)) - len(list_merges(graph.entities)),
        "rows_not_in_graph": missing_count,
    }


def record_corrections(
    review_store: ReviewStore, graph: SplitGraph, corrections: Sequence[Correction], added: Facts
) -> None:
    """Record `corrections`, and withdraw those that would remove one of the facts `added` at the next training."""
    stored = {correction.key: correction for correction in review_store.corrections}
    review_store.record_many([correction for correction in corrections if correction != stored.get(correction.key)])
    if errors := _list_errors(review_store.corrections):
        is_added = _index_facts(graph, errors).is_in(graph.full_graph.logic.add_reverses(added))
        review_store.record_many(
            [fact.model_copy(update={"action": "undecided"}) for fact in compress(errors, is_added)]
        )


def withdraw_acceptances(review_store: ReviewStore, graph: SplitGraph, removed: Facts) -> None:
    """Withdraw each acceptance that would add one of the facts `removed` again at the next training."""
    if not (len(removed) and (accepted := review_store.accepted)):
        return
    is_removed = _index_facts(graph, accepted).is_in(graph.full_graph.logic.add_reverses(removed))
    review_store.record_many(
        [Decision.model_validate(dict(fact) | {"verdict": "undecided"}) for fact in compress(accepted, is_removed)]
    )


def _apply_corrections(graph: SplitGraph, corrections: Sequence[Correction]) -> SplitGraph:
    """Return `graph` with the merges of `corrections`, and then their removals and replacements of facts that it has.

    A wrong fact and its reverse become negative facts, so that they are not suggested again. Its replacement becomes
    a training fact, with a reverse if the wrong fact had one.
    """
    pairs = [
        (pair.second, pair.first) for pair in corrections if isinstance(pair, PairCorrection) and pair.action == "merge"
    ]
    graph = merge_entities(graph, pairs) if pairs else graph
    if not (errors := _list_errors(corrections)):
        return graph
    known, logic = graph.full_graph.facts, graph.full_graph.logic
    wrong = _index_facts(graph, errors)
    is_present = wrong.is_in(known)
    replacements = _index_facts(graph, [(fact.action == "replace" and fact.replacement) or fact for fact in errors])
    is_replaced = is_present & (replacements.table != wrong.table).any(axis=1) & (replacements.heads >= 0)
    has_reverse = logic.reverse(wrong[is_replaced]).is_in(known)
    added = Facts.concatenate([replacements[is_replaced], logic.reverse(replacements[is_replaced][has_reverse])])
    removed = logic.add_reverses(wrong[is_present])
    added = added[~added.is_in(removed)]
    negatives = {"train": make_fact_table(removed[removed.is_in(known)], graph.entities, graph.relations)}
    return _add_facts(remove_facts(graph, removed), added, negatives)


def _add_accepted_facts(graph: SplitGraph, review_store: ReviewStore, errors: list[FactCorrection]) -> SplitGraph:
    """Return `graph` with the accepted facts of `review_store` and their reverses, except those among `errors`."""
    facts = _index_facts(graph, review_store.accepted)
    known = graph.full_graph.facts
    # A decision needs a time if every fact has one, and may have none if no fact has.
    is_valid = (facts.heads >= 0) & np.where(facts.times, known.times.any(), not known.times.all())
    if not is_valid.all():
        log.warning(
            f"Skipping {(~is_valid).sum():,} accepted fact(s) of {review_store.directory} whose ids or times do not "
            "fit the graph."
        )
    facts = facts[is_valid]
    wrong, logic = _index_facts(graph, errors), graph.full_graph.logic
    facts = facts[~(facts.is_in(wrong) | logic.reverse(facts).is_in(wrong))]
    return _add_facts(graph, logic.add_reverses(facts), {}) if len(facts) else graph


def _list_errors(corrections: Sequence[Correction]) -> list[FactCorrection]:
    return [fact for fact in corrections if isinstance(fact, FactCorrection) and fact.action in ("remove", "replace")]


def _index_facts(graph: SplitGraph, facts: Sequence[Fact]) -> Facts:
    """Return `facts` in order, with merged entities redirected. A fact with an unknown id is a row of -1."""
    rows = [dict(fact) | {"time": parse_formatted_time(fact.time)} for fact in facts]
    matched, is_matched = match_facts(graph, pa.Table.from_pylist(rows, FACT_SCHEMA))
    table = np.full((len(facts), 4), -1, np.int32)
    table[is_matched] = redirect_facts(matched, graph.entities.merge_targets).table
    return Facts(table)


def _add_facts(graph: SplitGraph, facts: Facts, negatives: dict[str, pa.Table]) -> SplitGraph:
    tables = GraphTables({"train": make_fact_table(facts, graph.entities, graph.relations)})
    extended = extend_graph(graph, replace_negatives(tables, negatives), "The review")
    return merge_entities(extended, list_merges(graph.entities).items())
