"""Classifies each table as facts, nodes, types or properties, and merges each class."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.io import columns
from kgc_ray.io.columns import (
    Header,
    check_named_columns,
    collect_header_names,
    get_numbered_columns,
    normalize_column_name,
)
from kgc_ray.io.fact_columns.ends import find_fact_table
from kgc_ray.io.fact_columns.table import FactTable
from kgc_ray.io.files import strip_compression_suffix
from kgc_ray.io.merge_tables.column_report import ColumnReport
from kgc_ray.io.merge_tables.edges import EdgeTable, group_facts, read_edges
from kgc_ray.io.merge_tables.end_identity import collect_ends
from kgc_ray.io.merge_tables.graph_tables import GraphTables
from kgc_ray.io.merge_tables.id_spaces import resolve_id_spaces
from kgc_ray.io.merge_tables.node_identity import resolve_identity
from kgc_ray.io.merge_tables.nodes import NodeTable, extract_properties, parse_nodes, parse_properties
from kgc_ray.io.merge_tables.relations import extract_axioms, parse_relation_tables
from kgc_ray.io.merge_tables.text import merge_end_names, merge_rows_by_id, merge_text
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.roles import infer_relation_name, infer_role
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import (
    FACT_SCHEMA,
    UNNAMED_RELATION,
    chain_columns,
    has_id_column,
    is_empty,
    parse_types,
    split_types,
)
from kgc_ray.io.verdicts import ACCEPTED, REJECTED


def merge_tables(
    tables: Iterable[tuple[Rows, str | None]],
    options: ReadOptions,
    *,
    has_multiple_tables: bool = False,
    known_ids: pa.ChunkedArray | None = None,
) -> GraphTables:
    """Merge `tables`, each paired with its role: that of `infer_role`, or "user_entities" for `--entities`.

    `known_ids` has the entity ids of an existing graph if the tables are an update to it.
    """
    merger = _TableMerger(options, has_multiple_tables, is_update=known_ids is not None)
    header_names: set[str] = set()
    for rows, role in tables:
        header_names |= collect_header_names(rows)
        merger.add(rows, role)
    check_named_columns(options, header_names)
    return merger.build_tables(known_ids)


class _TableMerger:
    """Accumulates facts, nodes, types and properties, one table at a time."""

    def __init__(self, options: ReadOptions, has_multiple_tables: bool, *, is_update: bool) -> None:
        self._options = options
        self._has_multiple_tables = has_multiple_tables
        self._skipped_rows = Counter[str]()
        self._is_update = is_update
        self._edges: list[EdgeTable] = []
        self._nodes: list[NodeTable] = []
        self._relations: list[Rows] = []
        self._types: list[pa.Table] = []
        self._properties: list[pa.Table] = []
        self._report = ColumnReport()
        # True: a table whose header reorders the columns. False: a headerless table. Having both is an error.
        self._table_by_reordering: dict[bool, str] = {}

    def add(self, rows: Rows, role: str | None) -> None:
        """Add `rows` as facts, nodes, types or properties, according to its header and its `role`."""
        if role == "properties":
            self._add_properties(rows)
        elif role in ("user_entities", "entities"):
            self._nodes.append(parse_nodes(rows, role, self._options))
        elif (table := find_fact_table(rows, self._options)).header:
            self._add_edges(self._extract_nodes(table, table.header), role)
        elif role == "types":
            self._types.append(parse_types(rows))
        elif role == "relations":
            self._relations.append(rows)
        elif (
            not role
            and self._has_multiple_tables
            and has_id_column(Header.find(rows, columns.TEXT_ALIASES, self._options))
        ):
            self._nodes.append(parse_nodes(rows, None, self._options))
        elif not role and self._is_update and (text_role := self._detect_text_role(rows)):
            self.add(rows, text_role)
            return
        elif len(rows):
            self._add_edges(table, role)
        self._skipped_rows.update(rows.skipped_rows)

    def _detect_text_role(self, rows: Rows) -> str | None:
        """Return the role of a file that holds text or types and no facts, by its header and its file name."""
        if get_numbered_columns(self._options, columns.FACT_ALIASES):
            return None
        header = Header.find(rows, columns.TEXT_ALIASES, self._options)
        role = infer_role(strip_compression_suffix(rows.path).stem)
        if role == "entities" or (has_id_column(header) and len(header.indices) > 1):
            return role if role in ("relations", "types") else "entities"
        return None

    def _extract_nodes(self, table: FactTable, edges: Header) -> FactTable:
        """Add the node rows of a Neo4j APOC export, which mixes nodes and edges, as nodes. Returns the other rows."""
        rows = edges.rows
        nodes = Header.find(rows, columns.TEXT_ALIASES)
        if not (
            nodes.indices.keys() >= {"id", "types"}
            and normalize_column_name(rows.first_row[nodes.indices["types"]]) == "labels"
        ):
            return table
        is_node = is_empty(rows.get_column(edges.indices["head"])) & is_empty(rows.get_column(edges.indices["tail"]))
        if not is_node.any():
            return table
        self._nodes.append(parse_nodes(rows[is_node | (np.arange(len(rows)) == 0)], "entities", self._options))
        return find_fact_table(rows[~is_node], self._options)

    def _add_edges(self, table: FactTable, role: str | None) -> None:
        """Add the facts of `table` by verdict, to the split that `role` implies."""
        rows = table.rows
        is_named_by_file = self._has_multiple_tables and role in (None, "negatives")
        relation_name = (
            infer_relation_name(rows.part or strip_compression_suffix(rows.path).stem) if is_named_by_file else None
        )
        edges, indices = read_edges(table, role, relation_name or UNNAMED_RELATION, self._skipped_rows)
        self._check_column_order(table, indices)
        self._report.add(rows, table.names, indices)
        self._edges += edges

    def _check_column_order(self, table: FactTable, indices: dict[str, list[int]]) -> None:
        """Raise `InputError` if one table has no header and another's header reorders the columns `indices`."""
        is_reordered = table.header is not None and any(
            indices.get(column, [index]) != [index] for index, column in enumerate(columns.FACT_ALIASES)
        )
        if (table.header is None and not self._options.columns) or is_reordered:
            self._table_by_reordering[is_reordered] = str(table.rows)
        if len(self._table_by_reordering) > 1:
            raise InputError(
                f"{self._table_by_reordering[False]} has no header, and that of {self._table_by_reordering[True]} "
                "has another order than head, relation, tail. Add the header to it."
            )

    def _add_properties(self, rows: Rows) -> None:
        properties, source = parse_properties(rows, self._options)
        self._properties.append(properties)
        is_long = "value" in source.indices
        self._report.add(
            rows, source.names, source.indices | ({} if is_long else {"properties": source.property_indices})
        )

    def build_tables(self, known_ids: pa.ChunkedArray | None) -> GraphTables:
        """Return everything that was added. `known_ids` is as for `merge_tables`."""
        self._edges, self._nodes = resolve_identity(self._edges, self._nodes, known_ids)
        for nodes in self._nodes:
            properties = extract_properties(nodes)
            self._properties += properties.values()
            self._types.append(split_types(nodes.text))
            self._report.add(nodes.body, nodes.names, nodes.indices | {"properties": list(properties)})
        # The facts of an update may name a relation in place of its id, so they cannot identify the id column.
        relation_cells = chain_columns(edges.facts["relation"] for edges in self._edges if not self._is_update)
        relations = parse_relation_tables(self._relations, relation_cells)
        for nodes in relations:
            self._report.add(nodes.body, nodes.names, nodes.indices)
        entities = merge_text(
            merge_rows_by_id([nodes for nodes in self._nodes if nodes.role == "user_entities"]),
            merge_rows_by_id([nodes for nodes in self._nodes if nodes.role != "user_entities"]),
        )
        lists_entities = entities is not None
        if not self._is_update and (ends := collect_ends([e for e in self._edges if e.verdict == ACCEPTED])):
            entities = merge_end_names(entities, ends)
            is_typed = pc.is_in(ends["id"], chain_columns(types["id"] for types in self._types).combine_chunks())
            self._types.append(
                split_types(pa.table({"id": ends["id"], "types": ends["type"]}).filter(pc.invert(is_typed)))
            )
        rejected = [edges for edges in self._edges if edges.verdict == REJECTED]
        tables = GraphTables(
            facts=group_facts([(e.split, e) for e in self._edges if e.verdict == ACCEPTED], has_names=self._is_update),
            entities=entities,
            relations=merge_rows_by_id(relations),
            types=_concatenate_tables(self._types),
            lists_entities=lists_entities,
            skipped_rows=+self._skipped_rows,
            excluded_facts=group_facts(
                [(edges.verdict, edges) for edges in self._edges if edges.verdict != ACCEPTED],
                has_names=self._is_update,
            ),
            negatives=_concatenate_tables([edges.facts.select(FACT_SCHEMA.names) for edges in rejected]),
            held_out_negatives=group_facts([(e.split, e) for e in rejected if e.split != "train"], has_names=False),
            properties=_concatenate_tables(self._properties),
            axioms=_concatenate_tables(list(map(extract_axioms, relations))),
            columns=self._report.columns,
            ignored_columns=self._report.ignored_columns,
        )
        return resolve_id_spaces(tables)


def _concatenate_tables(tables: list[pa.Table]) -> pa.Table | None:
    return pa.concat_tables(tables) if any(tables) else None
