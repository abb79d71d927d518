"""Resolves the id spaces of Neo4j import headers, as in `:ID(Person)`."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.io.columns import (
    ID_SPACE_PATTERN,
    ID_SPACE_SEPARATOR,
)
from kgc_ray.io.merge_tables.graph_tables import GraphTables
from kgc_ray.io.tables import (
    chain_columns,
)


def resolve_id_spaces(graph_tables: GraphTables) -> GraphTables:
    """Remove Neo4j id spaces from all ids or, if any id occurs in two spaces, rewrite all as `space:id`."""
    tables = [
        *graph_tables.facts.values(),
        *graph_tables.excluded_facts.values(),
        graph_tables.entities,
        graph_tables.types,
        graph_tables.properties,
    ]
    ids = [table[name] for table in tables if table for name in ("head", "tail", "id") if name in table.column_names]
    if not any(ID_SPACE_SEPARATOR in chunk[0].as_py() for column in ids for chunk in column.chunks if len(chunk)):
        return graph_tables
    distinct = pc.unique(chain_columns(ids))
    is_unambiguous = pc.count_distinct(pc.replace_substring_regex(distinct, ID_SPACE_PATTERN, "")).as_py() == len(
        distinct
    )
    pattern, replacement = (ID_SPACE_PATTERN, "") if is_unambiguous else (r"\x00", ":")

    def rewrite_ids(table: pa.Table | None) -> pa.Table | None:
        for column_index, name in enumerate(table.column_names if table else ()):
            if table and name in ("head", "tail", "id"):
                table = table.set_column(
                    column_index, name, pc.replace_substring_regex(table[name], pattern, replacement)
                )
        return table

    facts = {split: rewrite_ids(table) for split, table in graph_tables.facts.items()}
    excluded = {verdict: rewrite_ids(table) for verdict, table in graph_tables.excluded_facts.items()}
    return replace(
        graph_tables,
        facts=facts,
        excluded_facts=excluded,
        entities=rewrite_ids(graph_tables.entities),
        types=rewrite_ids(graph_tables.types),
        negatives=rewrite_ids(graph_tables.negatives),
        held_out_negatives={split: rewrite_ids(table) for split, table in graph_tables.held_out_negatives.items()},
        properties=rewrite_ids(graph_tables.properties),
    )
