"""Gives one spelling to ids that differ only in Unicode normalization form or invisible characters."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary, normalize_id
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.tables import chain_columns, make_text_table
from kgc_ray.progress import log

_TEXT_COLUMNS = ("name", "description")
_TABLE_GROUPS = ("facts", "excluded_facts", "held_out_negatives")  # the fields of `GraphTables` that are dictionaries


def unify_ids(tables: GraphTables, graph: SplitGraph | None = None) -> GraphTables:
    """Return `tables` with one spelling for each entity id and each relation id.

    That spelling is always one that the user wrote: the one in `graph`, if `tables` update it, or else the one in a
    table of entities or relations, or else the shortest in UTF-8.
    """
    entities, relations = (graph.entities, graph.relations) if graph else (None, None)
    tables = _unify_kind(tables, ("head", "tail"), ("entities", "types", "properties"), entities)
    return _unify_kind(tables, ("relation",), ("relations", "axioms"), relations)


def _unify_kind(
    tables: GraphTables, fact_columns: tuple[str, ...], id_fields: tuple[str, ...], known: Vocabulary | None
) -> GraphTables:
    """Unify the ids in `fact_columns` and in the `id` column of `id_fields`, of which the first is the text table."""
    fact_tables = [*(table for group in _TABLE_GROUPS for table in getattr(tables, group).values()), tables.negatives]
    id_columns = [table[name] for table in fact_tables if table for name in fact_columns]
    id_columns += [table["id"] for name in id_fields if (table := getattr(tables, name))]
    text = getattr(tables, id_fields[0])
    spellings = _select_spellings(_find_variants(id_columns + ([known.table["id"]] if known else [])), text, known)
    if not spellings:
        return tables
    variant, spelling = next(iter(spellings.items()))
    log.info(
        f"{len(spellings):,} id(s) differ from another only in Unicode form or invisible characters, and are read as "
        f"that one, such as {variant!a} as {spelling!a}."
    )
    variants, replacements = pa.array(spellings.keys()), pa.array(spellings.values())

    def rewrite_ids(table: pa.Table | None, names: tuple[str, ...] = fact_columns) -> pa.Table | None:
        if not table:
            return table
        for name in names:
            ids = pc.coalesce(replacements.take(pc.index_in(table[name], variants)), table[name])
            table = table.set_column(table.column_names.index(name), name, ids)
        return table

    changes: dict[str, Any] = {name: rewrite_ids(getattr(tables, name), ("id",)) for name in id_fields}
    if text:  # the rows of one id now repeat or complement each other
        merged = pa.table(changes[id_fields[0]]).group_by("id").aggregate([(name, "max") for name in _TEXT_COLUMNS])
        changes[id_fields[0]] = make_text_table(merged["id"], merged["name_max"], merged["description_max"])
    for group in _TABLE_GROUPS:
        changes[group] = {key: rewrite_ids(table) for key, table in getattr(tables, group).items()}
    return replace(tables, negatives=rewrite_ids(tables.negatives), **changes)


def _find_variants(id_columns: list[pa.ChunkedArray]) -> list[list[str]]:
    """Return each group of two or more distinct ids in `id_columns` that `normalize_id` makes equal."""
    ids = chain_columns(id_columns)
    groups = defaultdict(list)
    for id_ in pc.unique(ids.filter(pc.invert(pc.string_is_ascii(ids)))).to_pylist():
        if (normalized := normalize_id(id_)) != id_:
            groups[normalized].append(id_)
    if groups:
        for id_ in pc.unique(ids.filter(pc.is_in(ids, pa.array(groups.keys())))).to_pylist():
            groups[id_].append(id_)
    return [group for group in groups.values() if len(group) > 1]


def _select_spellings(groups: list[list[str]], text: pa.Table | None, known: Vocabulary | None) -> dict[str, str]:
    """Return the replacement for each id of `groups` that needs one.

    Ids that `text` lists with different names or descriptions stay distinct, and so do those of `known`.
    """
    if not groups:
        return {}
    ids = pa.array([id_ for group in groups for id_ in group])
    known_ids = set(ids.filter(known.find_ids(ids) >= 0).to_pylist()) if known else set()
    listed = {row["id"]: row for row in text.filter(pc.is_in(text["id"], ids)).to_pylist()} if text else {}
    spellings: dict[str, str] = {}
    distinct_groups = []
    for group in groups:
        rows = [listed[id_] for id_ in group if id_ in listed]
        if any(len({normalize_id(row[name]) for row in rows} - {""}) > 1 for name in _TEXT_COLUMNS):
            distinct_groups.append(group)
            continue
        spelling = min(group, key=lambda id_: (id_ not in known_ids, id_ not in listed, len(id_.encode()), id_))
        spellings |= {id_: spelling for id_ in group if id_ != spelling and id_ not in known_ids}
    if distinct_groups:
        log.warning(
            f"{len(distinct_groups):,} group(s) of ids look identical but have different names or descriptions, so "
            f"they stay distinct, such as {distinct_groups[0]!a}. Give them the same text to merge them."
        )
    return spellings
