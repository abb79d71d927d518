"""Parses tables that name and describe relations."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.io import columns
from kgc_ray.io.axioms import AXIOM_COLUMN, split_axioms
from kgc_ray.io.column_samples import TableSample
from kgc_ray.io.columns import Header, find_named_column
from kgc_ray.io.merge_tables.nodes import NodeTable, parse_nodes
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import has_id_column


def parse_relation_tables(tables: list[Rows], relation_cells: pa.ChunkedArray) -> list[NodeTable]:
    """Return each of `tables` as a table of relations. `relation_cells` has the ids that the facts use."""
    relation_ids = pc.unique(relation_cells) if tables else None
    return [_parse_relations(rows, relation_ids) for rows in tables]


def extract_axioms(relations: NodeTable) -> pa.Table:
    """Return the axioms of `relations` as rows (id, axiom)."""
    index = next(iter(relations.indices.get(AXIOM_COLUMN, ())), None)
    return split_axioms(relations.text["id"], relations.body.get_column(index))


def _parse_relations(rows: Rows, relation_ids: pa.Array) -> NodeTable:
    """Return the relations in `rows`. If its id column lacks `relation_ids`, a column that has them replaces it."""
    header = Header.find(rows, columns.TEXT_ALIASES)
    is_used = [
        np.asarray(pc.is_in(header.rows.get_column(index), relation_ids), bool)
        for index in range(header.rows.cell_counts.max(initial=0))
    ]
    match_counts = [mask.sum() for mask in is_used]
    has_id = has_id_column(header)
    if any(match_counts) and (
        not match_counts[header.indices["id"] if has_id else 0] or (header.indices and not has_id and not is_used[0][0])
    ):
        id_index = int(np.argmax(match_counts))
        return _parse_used_rows(header, id_index, is_used[id_index])
    nodes = parse_nodes(rows, "relations")
    nodes.indices.pop("types", None)
    if (index := find_named_column(nodes.names, AXIOM_COLUMN)) is not None:
        nodes.indices[AXIOM_COLUMN] = [index]
    return nodes


def _parse_used_rows(header: Header, id_index: int, is_used: np.ndarray) -> NodeTable:
    """Return the rows of `header.rows` that `is_used` selects, with the ids in the column `id_index`.

    Without a name column, the first other column of text has the names, as `metaedge` does in Hetionet.
    """
    body, names = header.rows[is_used], [] if is_used[0] else header.rows.first_row
    indices = {role: header.indices.get(role) if names else None for role in ("name", "description")}
    indices = {"id": id_index} | {role: None if index == id_index else index for role, index in indices.items()}
    sample = TableSample(body)
    has_names_as_ids = header.indices.get("name") == id_index if names else not sample[id_index].is_integers
    if indices["name"] is None and not has_names_as_ids:
        others = (index for index in range(body.cell_counts.max()) if index not in indices.values())
        indices["name"] = next((index for index in others if not sample[index].is_numbers), None)
    text = pa.table({role: body.get_column(indices.get(role)) for role in columns.TEXT_ALIASES})
    return NodeTable("relations", body, names, {role: [i] for role, i in indices.items() if i is not None}, text)
