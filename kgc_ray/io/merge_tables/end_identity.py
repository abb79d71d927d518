"""Checks that each id denotes one entity, by the names and types that fact tables give their heads and tails."""

import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.io.fact_columns.table import ENDS
from kgc_ray.io.merge_tables.edges import EdgeTable
from kgc_ray.progress import log

_END_SCHEMA = pa.schema([(name, pa.string()) for name in ("id", "name", "type")])
_SEPARATION_REMEDY = "If they are two entities, give them distinct ids."


def collect_ends(tables: list[EdgeTable]) -> pa.Table:
    """Return the distinct (id, name, type) rows of the ends that have a name or type column in `tables`."""
    parts = [_END_SCHEMA.empty_table()]
    for facts in (table.facts for table in tables):
        for end in ENDS:
            present = {name: f"{end}_{name}" for name in ("name", "type") if f"{end}_{name}" in facts.column_names}
            if present:
                distinct = facts.group_by([end, *present.values()], use_threads=False).aggregate([])
                cells = {
                    name: distinct[present[name]] if name in present else pa.repeat("", len(distinct))
                    for name in ("name", "type")
                }
                parts.append(pa.table({"id": distinct[end]} | cells))
    return pa.concat_tables(parts).group_by(_END_SCHEMA.names, use_threads=False).aggregate([])


def qualify_known_ends(table: EdgeTable, known_ids: pa.Array) -> EdgeTable:
    """Return `table` with `type:id` in place of each typed end for which `known_ids` has that form."""
    ids_by_end = {}
    for end in (end for end in ENDS if f"{end}_type" in table.facts.column_names):
        qualified = pc.binary_join_element_wise(table.facts[f"{end}_type"], table.facts[end], ":")
        ids_by_end[end] = pc.if_else(pc.is_in(qualified, known_ids), qualified, table.facts[end])
    return table.replace_ends(ids_by_end)


def separate_entities(tables: list[EdgeTable], listed_ids: pa.Array) -> list[EdgeTable]:
    """Return `tables` with `type:id` in place of each id that denotes a different entity under each of its types.

    That is an id with several types and either several names, or a number with no name. An id with one name, a CURIE,
    an IRI and a word in `listed_ids`, the ids of the node tables, may have several types. Any other id with several
    types or names is an `InputError`.
    """
    if not (ends := collect_ends(tables)):
        return tables
    counts = _count_attributes(ends)
    is_number, is_listed = pc.utf8_is_digit(pc.field("id")), pc.field("id").isin(listed_ids)
    has_types, name_count = pc.field("type_count") > 1, pc.field("name_count")
    is_unverified = has_types & (name_count == 0) & ~pc.match_substring(pc.field("id"), ":")
    if words := counts.filter(is_unverified & ~is_number & ~is_listed):
        _raise_conflict(tables, ends, words["id"], "type", "add --column head_type=none --column tail_type=none.")
    is_shared = (has_types & (name_count > 1) & (is_number | ~is_listed)) | (is_unverified & is_number)
    if len(shared_ids := counts.filter(is_shared)["id"].combine_chunks()):
        typed = ends.filter(pc.field("id").isin(shared_ids) & (pc.field("type") != ""))
        qualified_ids = pc.binary_join_element_wise(typed["type"], typed["id"], ":").combine_chunks()
        separated = [qualify_known_ends(table, qualified_ids) for table in tables]
        for ids in (listed_ids, *(table.facts[end] for table in separated for end in ENDS)):
            if len(untyped_ids := ids.filter(pc.is_in(ids, shared_ids))):
                _raise_conflict(tables, ends, untyped_ids, "type", "give it one type.")
        log.warning(
            f"{len(shared_ids):,} id(s), such as {shared_ids[0].as_py()!r}, denote a different entity under each of "
            f"their types, and are read as type:id, such as {qualified_ids[0].as_py()!r}."
        )
        tables, ends = separated, collect_ends(separated)
        counts = _count_attributes(ends)
    if homonyms := counts.filter((name_count > 1) & ~is_listed):
        _raise_conflict(tables, ends, homonyms["id"], "name", "give it one name, in those columns or with --entities.")
    return tables


def _count_attributes(ends: pa.Table) -> pa.Table:
    """Return (id, name_count, type_count) for the ids with several rows in `ends`. Case does not distinguish values."""
    values = {
        name: pc.if_else(pc.equal(ends[name], ""), None, pc.utf8_lower(pc.utf8_normalize(ends[name], "NFKC")))
        for name in ("name", "type")
    }
    counts = pa.table({"id": ends["id"]} | values).group_by("id", use_threads=False)
    counts = counts.aggregate([(name, "count_distinct") for name in values])
    return pa.table({"id": counts["id"]} | {f"{name}_count": counts[f"{name}_count_distinct"] for name in values})


def _raise_conflict(tables: list[EdgeTable], ends: pa.Table, ids: pa.Array, attribute: str, remedy: str) -> None:
    """Raise `InputError` for the first of `ids`, with two of its `attribute` values. `remedy` keeps it one entity."""
    id_ = ids[0].as_py()
    values = sorted(set(ends.filter(pc.field("id") == id_)[attribute].to_pylist()) - {""})
    sources = [table.source for table in tables if any(pc.any(pc.equal(table.facts[end], id_)).as_py() for end in ENDS)]
    raise InputError(
        f"{', '.join(dict.fromkeys(sources))}: the id {id_!r} has two {attribute}s, {values[0]!r} and {values[1]!r}. "
        f"{_SEPARATION_REMEDY} If they are one, {remedy}"
    )
