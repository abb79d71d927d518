"""Parses `Rows` into validated Arrow tables of facts, text and types, with string ids."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.io import columns
from kgc_ray.io.columns import ColumnAliases, Header, get_numbered_columns, normalize_column_name
from kgc_ray.io.dates import detect_date_format, parse_times
from kgc_ray.io.fact_columns import headerless
from kgc_ray.io.fact_columns.choice import choose_columns
from kgc_ray.io.fact_columns.ends import find_fact_table
from kgc_ray.io.fact_columns.table import ENDS, FactTable
from kgc_ray.io.options import DEFAULT_READ_OPTIONS, MAX_ID_BYTES, ReadOptions
from kgc_ray.io.rows import Rows

TRIPLE_COLUMNS = ("head", "relation", "tail")
FACT_SCHEMA = pa.schema([*((role, pa.string()) for role in TRIPLE_COLUMNS), ("time", pa.int32())])
UNNAMED_RELATION = "linked to"
_MAX_VERDICT_VALUES = 3  # distinct values of a column that may be verdicts with a typing error


def is_empty(cells: pa.ChunkedArray) -> np.ndarray:
    """Return the mask of empty strings in `cells`."""
    return np.asarray(pc.equal(cells, ""), bool)


def is_integer(cells: pa.ChunkedArray) -> np.ndarray:
    """Return the mask of the strings in `cells` that are nonnegative integers."""
    return np.asarray(pc.ascii_is_decimal(cells), bool)


def chain_columns(string_columns: Iterable[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Return `string_columns` as one column, without copying."""
    return pa.chunked_array([chunk for column in string_columns for chunk in column.chunks], pa.string())


def parse_facts(rows: Rows, options: ReadOptions = DEFAULT_READ_OPTIONS) -> tuple[pa.Table, Rows]:
    """Return a table with `FACT_SCHEMA`, and the rows of `rows` that it was parsed from, in the same order."""
    table = find_fact_table(rows, options)
    return read_facts(table, choose_columns(table, (), is_order_checked=False)), table.body


def read_facts(table: FactTable, indices: dict[str, int], default_relation: str = UNNAMED_RELATION) -> pa.Table:
    """Return a table with `FACT_SCHEMA` and a row for each row of `table.body`, from the columns `indices` by role.

    `default_relation` is used if `indices` has no relation.
    """
    body, header = table.body, table.header
    cells_by_role = {
        end: header.read_ids(body, end) if header and end not in table.numbered else body.get_column(indices[end])
        for end in ENDS
    }
    cells_by_role["relation"] = (
        body.get_column(indices["relation"])
        if "relation" in indices
        else pa.chunked_array([pa.repeat(default_relation, len(body))])
    )
    for end, other_end in (ENDS, ENDS[::-1]):
        cells_by_role[end] = _restore_integers(cells_by_role[end], cells_by_role[other_end])
    remedies = {
        1: "Separate the cells by tabs or commas, or name another --separator, as in --separator space.",
        2: "Complete the row or remove it. For a list of pairs, add --column relation=none.",
    }
    remedy = remedies.get(0 if header else body.cell_counts.max(initial=0), "Complete the row or remove it.")
    for role in TRIPLE_COLUMNS:
        body.reject_rows(
            is_empty(cells_by_role[role])
            | np.asarray(pc.ends_with(cells_by_role[role], columns.ID_SPACE_SEPARATOR), bool),
            f"a fact needs a head, a relation and a tail, and this row has no {role}. {remedy}",
        )
        reject_long_ids(body, cells_by_role[role])
    triples = pa.table({role: cells_by_role[role] for role in TRIPLE_COLUMNS})
    return triples.append_column("time", _read_times(table, indices.get("time"), triples))


def _restore_integers(ids: pa.ChunkedArray, other_ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `ids` without `.0` if all end in it and `other_ids` are integers, as when pandas had a missing value."""
    if not (len(ids) and ids[0].as_py().endswith(".0") and is_integer(other_ids).all()):
        return ids
    is_float = pc.all(pc.match_substring_regex(ids, r"^(?:\d+\.0)?$")).as_py()
    return pc.utf8_slice_codeunits(ids, 0, -2) if is_float else ids


def _read_times(table: FactTable, index: int | None, triples: pa.Table) -> pa.ChunkedArray:
    """Return the times in the column `index` of `table`, whose facts are `triples`, or raise `InputError`."""
    cells, is_declared = table.body.get_column(index), bool(table.header or table.numbered)
    date_format = table.options.date_format
    if is_declared and index is not None and "year" not in "".join(table.names[index : index + 1]).lower():
        date_format = date_format or detect_date_format(cells)
    times, remedy = parse_times(cells, date_format, allow_periods=is_declared)
    if not times.null_count or index is None:
        return times
    sample = table.sample[index]
    if not sample.is_dates and times.null_count == np.count_nonzero(~is_empty(cells)):
        order = None if is_declared else headerless.propose_order(table.sample, range(len(table.names)))
        if order and index in order:
            options = headerless.format_order(order, table.sample)
            remedy = f"this is not a date. If the values are entities or relations, add {options}."
        elif sample.is_integers and _count_rows(triples) < _count_rows(triples.append_column("time", cells)):
            remedy += " Facts recur with other values in that column: for time steps, add --date-format steps."
        elif not is_declared and sample.values & {"0", "-1"} and len(sample.values) <= _MAX_VERDICT_VALUES:
            remedy += f" If that column marks facts as true or false, add --column verdict={index + 1}."
        elif not (sample.is_years or (is_declared and sample.is_numbers)):  # those are times in another format
            remedy += " If that column is neither a time nor a verdict, add --column time=none."
    table.body.reject_rows(times.is_null(), remedy)
    return times


def _count_rows(table: pa.Table) -> int:
    return len(table.group_by(table.column_names).aggregate([]))


def find_undirected_edges(table: FactTable) -> np.ndarray:
    """Return the mask of the rows of `table.body` whose Gephi `Type` column is "undirected"."""
    names = list(map(normalize_column_name, table.names))
    if not table.header or "type" not in names or columns.find_reserved_columns(table.names):
        return np.zeros(len(table.body), bool)
    return np.asarray(pc.equal(pc.utf8_lower(table.body.get_column(names.index("type"))), "undirected"), bool)


def reject_long_ids(body: Rows, ids: pa.ChunkedArray) -> None:
    """Raise `InputError` for the first row of `body` whose id in `ids` is over `MAX_ID_BYTES`."""
    body.reject_rows(
        pc.greater(pc.binary_length(ids), MAX_ID_BYTES),
        f"an id is over the limit of {MAX_ID_BYTES:,} bytes. Shorten it.",
    )


def has_id_column(header: Header) -> bool:
    """Return whether `header` names an id column. Its cells must differ: "entity, entity" is data in an ontology."""
    first_row = header.rows.first_row
    is_header = (
        header.rows.is_headed
        or "id" in header.explicit_roles
        or "~id" in first_row
        or len(header.indices) > 1
        or first_row == ["id"]
        or ":ID" in "".join(first_row)
        or "id" in map(str.lower, first_row)
    )
    return (
        "id" in header.indices
        and is_header
        and len(set(map(normalize_column_name, first_row))) >= min(len(first_row), 2)
    )


def parse_types(rows: Rows) -> pa.Table:
    """Return the (id, type) table of `rows`. A third column, if present, has the type's name and replaces it."""
    _, body, indices = locate_id_columns(rows, columns.TYPE_ALIASES, DEFAULT_READ_OPTIONS, 3)
    ids, types, names = (body.get_column(indices.get(column)) for column in columns.TYPE_ALIASES)
    types = pc.if_else(pc.equal(names, ""), types, names)
    body.reject_rows(is_empty(ids) | is_empty(types), "a row needs an id and a type. Complete or remove it.")
    return pa.table({"id": ids, "type": types})


def split_types(text: pa.Table) -> pa.Table:
    """Return the (id, type) rows of the `types` column of `text`, whose cells are like `a;b`, `a|b` or `:a:b`."""
    cells = text["types"].combine_chunks()
    cells = pc.if_else(pc.starts_with(cells, ":"), pc.replace_substring(cells, ":", ";"), cells)
    lists = pc.split_pattern_regex(cells, r"\s*[;|]\s*")
    pairs = pa.table({"id": text["id"].take(lists.value_parent_indices()), "type": lists.flatten()})
    return pairs.filter(pc.not_equal(pairs["type"], ""))


def locate_id_columns(
    rows: Rows, aliases: ColumnAliases, options: ReadOptions, max_cells: int
) -> tuple[Header | None, Rows, dict[str, int]]:
    """Return the header of a table keyed by id (None if it has none), its data rows, and each role's column index."""
    rows = headerless.remove_generated_header(rows)
    header, numbered = Header.find(rows, aliases, options), get_numbered_columns(options, aliases)
    if has_id_column(header):
        indices = header.indices
        if "name" in indices and indices.get("types") is None and len(header.candidates["name"]) > 1:
            # If there is also a name column, `label` holds types, as in a property graph.
            second = header.candidates["name"][1]
            indices |= {"types": second} if normalize_column_name(header.rows.first_row[second]) == "label" else {}
        return header, header.body, indices | numbered
    if not numbered and (rows.is_headed or len(header.indices) > 1) and "id" not in header.indices:
        header.raise_error("this looks like a header, but no column is named id. Add --column id=NAME.")
    if len(rows) > 1 and rows.cell_counts[0] == 1 and rows.cell_counts[1:].min() > 1:
        header.raise_error("this could be a title or an id with no name. Remove it, or add a header.")
    if numbered:
        return None, rows[int(rows.is_headed) :], {"id": 0} | numbered
    rows.reject_rows(
        rows.cell_counts > max_cells,
        f"this row has over {max_cells} cells. Quote any text that holds a separator, or add a header.",
    )
    return None, rows, {role: index for index, role in enumerate(list(aliases)[:max_cells])}


def make_text_table(ids: object, names: object = None, descriptions: object = None) -> pa.Table:
    """Return a table (id, name, description) from sequences of equal length. Omitted columns are empty strings."""
    id_column = pa.array(ids, pa.string())
    name_column, description_column = (
        pa.repeat("", len(id_column)) if texts is None else pc.utf8_trim_whitespace(pa.array(texts, pa.string()))
        for texts in (names, descriptions)
    )
    return pa.table({"id": id_column, "name": name_column, "description": description_column})
