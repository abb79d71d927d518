"""Resolving the cells of an update to the ids of the graph that it changes."""

from dataclasses import replace
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError, QueryError
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.merge_tables import GraphTables, merge_end_names
from kgc_ray.io.spreadsheet_ids import IdRestorer
from kgc_ray.io.tables import FACT_SCHEMA
from kgc_ray.io.unify_ids import unify_ids
from kgc_ray.progress import log

_MAX_LISTED_NAMES = 10  # names in one error message
_ENDS = ("head", "tail")


def resolve_ids(graph: SplitGraph, tables: GraphTables, source: str) -> GraphTables:
    """Return `tables` with the ids of `graph` in place of its names, other Unicode forms and spreadsheet conversions.

    A name column of a fact table names new entities only. `source` names the input in messages.
    """
    tables = unify_ids(tables, graph)
    entity_restorer = IdRestorer(graph.entities, tables.entities, source)
    relation_restorer = IdRestorer(graph.relations, tables.relations, source)

    def restore_facts(table: pa.Table) -> pa.Table:
        for end in _ENDS:
            table = _restore_column(table, end, entity_restorer, f"{end}_name")
        return _restore_column(table, "relation", relation_restorer)

    facts = {split: restore_facts(table) for split, table in tables.facts.items()}
    excluded = {verdict: restore_facts(table) for verdict, table in tables.excluded_facts.items()}
    negatives = tables.negatives and restore_facts(tables.negatives)
    held_out_negatives = {split: restore_facts(table) for split, table in tables.held_out_negatives.items()}
    entities, types, properties = (
        table and _restore_column(table, "id", entity_restorer)
        for table in (tables.entities, tables.types, tables.properties)
    )
    relations = tables.relations and _restore_column(tables.relations, "id", relation_restorer)
    entity_restorer.check_restored()
    relation_restorer.check_restored()
    if names := [_find_new_names(table, end, graph.entities) for table in facts.values() for end in _ENDS]:
        entities = merge_end_names(entities, pa.concat_tables(names))

    def resolve_names(table: pa.Table) -> pa.Table:
        table = _replace_names_with_ids(table, _ENDS, graph.entities, entities, source)
        return _replace_names_with_ids(table, ("relation",), graph.relations, relations, source).select(
            FACT_SCHEMA.names
        )

    return replace(
        tables,
        facts={split: resolve_names(table) for split, table in facts.items()},
        excluded_facts={verdict: resolve_names(table) for verdict, table in excluded.items()},
        entities=entities,
        relations=relations,
        types=types,
        properties=properties and _replace_names_with_ids(properties, ("id",), graph.entities, entities, source),
        negatives=negatives and resolve_names(negatives),
        held_out_negatives={split: resolve_names(table) for split, table in held_out_negatives.items()},
    )


def _restore_column(table: pa.Table, column: str, restorer: IdRestorer, name_column: str = "") -> pa.Table:
    names = table[name_column] if name_column in table.column_names else None
    return table.set_column(table.column_names.index(column), column, restorer.restore_column(table[column], names))


def _find_new_names(facts: pa.Table, end: str, vocabulary: Vocabulary) -> pa.Table:
    """Return (id, name) for the cells of the column `end` that have a name and are neither a known id nor a name."""
    if f"{end}_name" not in facts.column_names:
        return pa.table({"id": facts[end][:0], "name": facts[end][:0]})
    pairs = pa.table({"id": facts[end], "name": facts[f"{end}_name"]})
    is_known_name = pc.and_(pc.equal(pairs["id"], pairs["name"]), pc.is_in(pairs["id"], vocabulary.table["name"]))
    return pairs.filter(pc.and_not(vocabulary.find_ids(pairs["id"]) < 0, is_known_name))


def _replace_names_with_ids(
    table: pa.Table, columns: tuple[str, ...], vocabulary: Vocabulary, text: pa.Table | None, source: str
) -> pa.Table:
    """Replace each name of `vocabulary` in `columns` with its id, unless it is an id there or in `text`."""
    for column in columns:
        cells = pc.unique(table[column])
        cells = cells.filter(vocabulary.find_ids(cells) < 0)
        if text is not None:
            cells = cells.filter(pc.invert(pc.is_in(cells, text["id"].combine_chunks())))
        if names := [cell for cell in cells.to_pylist() if vocabulary.find_by_name(cell)]:
            ids = pa.array(_find_ids_by_name(vocabulary, names, source))
            log.info(
                f"{len(names):,} {column}s, such as {names[0]}, match names in the graph and are resolved to their ids."
            )
            resolved = pc.coalesce(ids.take(pc.index_in(table[column], pa.array(names))), table[column])
            table = table.set_column(table.column_names.index(column), column, resolved)
    return table


def _find_ids_by_name(vocabulary: Vocabulary, names: list[str], source: str) -> list[str]:
    """Return the id of each of `names`.

    A match that differs in case is an `InputError`: it may be a typo or a new id.
    """
    try:
        index_by_name = {name: vocabulary.resolve(name) for name in names}
    except QueryError as error:
        raise InputError(f"{source}: {error}") from None
    spellings = ((name, vocabulary.names[index]) for name, index in index_by_name.items())
    if case_mismatches := [pair for pair in spellings if len({normalize("NFKC", name) for name in pair}) > 1]:
        listed = ", ".join(f"{cell!r} and {graph_name!r}" for cell, graph_name in case_mismatches[:_MAX_LISTED_NAMES])
        raise InputError(
            f"{source}: {len(case_mismatches):,} name(s) differ only in case from one that the graph has: {listed}. "
            f"Spell each as the graph does, "
            f"or list it in {vocabulary.text_source} to add it as a new {vocabulary.kind}."
        )
    return [vocabulary.ids[index] for index in index_by_name.values()]
