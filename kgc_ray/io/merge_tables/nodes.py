"""Parses tables of nodes into text, types and properties."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.io import columns
from kgc_ray.io.column_samples import TableSample
from kgc_ray.io.columns import Header, find_named_column, find_reserved_columns, normalize_column_name
from kgc_ray.io.number_formats import parse_numbers
from kgc_ray.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import is_empty, locate_id_columns, reject_long_ids

PROPERTY_SCHEMA = pa.schema([(name, pa.string()) for name in ("id", "property", "value")])
INTERNAL_ID_PREFIX = "_id:"  # of a Neo4j node without an `id` property, in an export where others have one
_SUBSTITUTE_NAME = re.compile(r"(code|symbol|iata|ticker|acronym|abbreviation)|.*name")
_MIN_DISTINCT_NAMES = 0.8  # fraction of a column's nonempty cells that must be distinct for it to name entities


@dataclass(frozen=True)
class NodeTable:
    """One table of nodes or relations. `text` (id, name, description, types) has a row for each row of `body`."""

    role: str | None  # "entities", "user_entities" or "relations"; None if only its header marks it as nodes
    body: Rows
    names: list[str]  # the header's cells; empty without a header
    indices: dict[str, list[int]]  # role: the columns that it is read from
    text: pa.Table
    internal_ids: pa.ChunkedArray | None = None  # the database's own ids in an APOC export, if `text` has the user's

    @property
    def property_indices(self) -> list[int]:
        """The indices of the named columns that have no role and that no export format reserves."""
        assigned = find_reserved_columns(self.names).union(*self.indices.values())
        if find_internal_id_column(self.names) is not None and "_id" not in self.names:
            return [i for i, name in enumerate(self.names) if i not in assigned and name.startswith("properties.")]
        return [
            index
            for index, name in enumerate(self.names)
            if index not in assigned and not re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__|.*:IGNORE", name)
        ]

    def replace_ids(self, ids: pa.ChunkedArray) -> "NodeTable":
        """Return this table with `ids` as its id column."""
        return replace(self, text=self.text.set_column(0, "id", ids))


def parse_nodes(rows: Rows, role: str | None, options: ReadOptions = DEFAULT_READ_OPTIONS) -> NodeTable:
    """Return the node table in `rows`, which has the role `role`. Headerless columns are id, name and description."""
    header, body, index_by_role = locate_id_columns(rows, columns.TEXT_ALIASES, options, 3)
    if header and _ends_with_totals(body, index_by_role["id"]):
        body.skipped_rows["totals"] += 1
        body = body[:-1]
    cells = {role: body.get_column(index_by_role.get(role)) for role in columns.TEXT_ALIASES}
    indices = {role: [index] for role, index in index_by_role.items()}
    names, internal_ids = header.rows.first_row if header else [], None
    if header:
        if "id" not in columns.get_numbered_columns(options, columns.TEXT_ALIASES):
            cells["id"] = header.read_ids(body, "id")
        for name in str(options.columns.get("description", "")).split("+")[1:]:
            if (index := find_named_column(names, name)) is not None:
                joined = pc.binary_join_element_wise(cells["description"], body.get_column(index), "; ")
                cells["description"] = pc.utf8_trim(joined, "; ")
                indices.setdefault("description", []).append(index)
        if (internal_index := find_internal_id_column(names)) is not None:
            if "id" not in options.columns:
                user_indices = [i for i, name in enumerate(names) if name.lower() in ("id", "properties.id")]
                indices["id"] = [i for i in user_indices if i != internal_index][:1] or indices["id"]
            if indices["id"] != [internal_index] and not is_empty(user_ids := body.get_column(indices["id"][0])).all():
                internal_ids = body.get_column(internal_index)
                cells["id"] = pc.if_else(is_empty(user_ids), prefix_internal_ids(internal_ids), user_ids)
            else:
                cells["id"], indices["id"] = body.get_column(internal_index), [internal_index]
        if "name" not in options.columns:
            cells["name"] = _fill_names(header, body, cells, indices)
    body.reject_rows(is_empty(cells["id"]), "the id is empty. Add it, or remove the row.")
    reject_long_ids(body, cells["id"])
    return NodeTable(role, body, names, indices, pa.table(cells), internal_ids)


def _ends_with_totals(body: Rows, id_index: int) -> bool:
    """Return whether the last row of `body` has the id "Total" and the sum of a column, as a spreadsheet adds it."""
    if len(body) < 3 or body[-1:].get_column(id_index)[0].as_py().lower() not in ("total", "grand total", "sum"):
        return False
    number_columns = (parse_numbers(body.get_column(index)) for index in range(body.cell_counts[-1]))
    return any(np.isclose(np.nansum(numbers[:-1]), numbers[-1]) for numbers in number_columns)


def prefix_internal_ids(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `ids` with `INTERNAL_ID_PREFIX`, so that they cannot equal a user's id."""
    return pc.binary_join_element_wise(INTERNAL_ID_PREFIX, ids, "")


def find_internal_id_column(names: list[str]) -> int | None:
    """Return the index of the database's own id if `names` is the header of an APOC export, in CSV or JSON."""
    for id_name, label_name in (("_id", "_labels"), ("id", "labels")):
        if id_name in names and label_name in names and names.index(id_name) in find_reserved_columns(names):
            return names.index(id_name)
    return None


def _fill_names(
    header: Header, body: Rows, cells: dict[str, pa.ChunkedArray], indices: dict[str, list[int]]
) -> pa.ChunkedArray:
    """Return the names of `cells`, completed for numeric ids from a column such as `code`, which joins `indices`."""
    entity_names = cells["name"]
    is_numeric = np.asarray(pc.match_substring_regex(cells["id"], rf"(?:^|\x00|^{INTERNAL_ID_PREFIX})\d+$"))
    matches = map(_SUBSTITUTE_NAME.fullmatch, map(normalize_column_name, header.rows.first_row))
    priorities = sorted((bool(match[1]), index) for index, match in enumerate(matches) if match)
    for index in dict.fromkeys([*header.candidates.get("name", ()), *(index for _, index in priorities)]):
        is_unnamed = is_numeric & is_empty(entity_names)
        if not is_unnamed.any() or any(index in assigned for assigned in indices.values()):
            continue
        sample = TableSample(body[is_unnamed])[index]
        if sample.values and len(sample.values) >= _MIN_DISTINCT_NAMES * sum(map(bool, sample.cells)):
            entity_names = pc.if_else(is_unnamed, body.get_column(index), entity_names)
            indices.setdefault("name", []).append(index)
    return entity_names


def extract_properties(nodes: NodeTable) -> dict[int, pa.Table]:
    """Return a table with `PROPERTY_SCHEMA` for each property column of `nodes` that has a value, by column index."""
    tables = {}
    for index in nodes.property_indices:
        ids, values, name = nodes.text["id"], nodes.body.get_column(index), nodes.names[index]
        if name.endswith("[]"):
            lists = pc.split_pattern_regex(values.combine_chunks(), r"\s*;\s*")
            ids, values = ids.take(lists.value_parent_indices()), lists.flatten()
        pairs = pa.table({"id": ids, "value": values}).filter(~is_empty(values))
        if pairs:
            tables[index] = pairs.add_column(1, "property", pa.repeat(columns.get_property_name(name), len(pairs)))
    return tables


def parse_properties(rows: Rows, options: ReadOptions) -> tuple[pa.Table, NodeTable]:
    """Return the properties in `rows` with `PROPERTY_SCHEMA`, and the table that they were read from.

    `rows` has an id, a property and a value in each row, or has a header with an id and a column for each property.
    """
    is_long = Header.find(rows, columns.PROPERTY_ALIASES, options).indices.keys() >= {"property", "value"}
    aliases = columns.PROPERTY_ALIASES if is_long else {"id": columns.TEXT_ALIASES["id"]}
    if not is_long and "id" in (header := Header.find(rows, aliases, options)).indices:
        body = header.body
        ids = pa.table({"id": header.read_ids(body, "id")})
        nodes = NodeTable(None, body, header.rows.first_row, {"id": [header.indices["id"]]}, ids)
        return pa.concat_tables([PROPERTY_SCHEMA.empty_table(), *extract_properties(nodes).values()]), nodes
    long_header, body, indices = locate_id_columns(rows, columns.PROPERTY_ALIASES, options, 3)
    table = pa.table({role: body.get_column(indices.get(role)) for role in PROPERTY_SCHEMA.names})
    has_value = ~is_empty(table["value"])
    body.reject_rows(
        is_empty(table["id"]) | is_empty(table["property"]) | (not has_value.any()),
        "a row needs an id, a property and a value. Complete it, or add a header with id and the properties' names.",
    )
    names = long_header.rows.first_row if long_header else []
    return table.filter(has_value), NodeTable(None, body, names, {role: [i] for role, i in indices.items()}, table)
