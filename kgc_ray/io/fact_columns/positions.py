"""Chooses the columns of a table without a recognized header, by position."""

from collections.abc import Collection

from kgc_ray.io import columns
from kgc_ray.io.columns import Header, normalize_column_name
from kgc_ray.io.fact_columns import headerless
from kgc_ray.io.fact_columns.table import ENDS, HEADER_REMEDY, FactTable

_COLUMN_REMEDY = "Name them, as in --column head=NAME --column relation=NAME --column tail=NAME."


def choose_positions(table: FactTable, excluded: Collection[int], is_order_checked: bool) -> dict[str, int]:
    """Return the column index of each role in a table without a recognized header."""
    rows, numbered, selected = table.rows, table.numbered, table.options.columns
    header = Header.find(rows, columns.FACT_ALIASES, table.options)
    if header.explicit_roles or not numbered:
        _reject_unrecognized_header(header)
    column_count = int(table.body.cell_counts.max(initial=0))
    if not numbered and column_count > 3 and (keyed_order := headerless.find_keyed_order(table.sample)):
        return dict(zip(columns.FACT_ALIASES, keyed_order, strict=False))
    has_relation = selected.get("relation") != "none"
    defaults = {"head": 0, "relation": 1, "tail": 2, "time": 3} if has_relation else {"head": 0, "tail": 1, "time": 3}
    indices = columns.override_indices(defaults, numbered)
    if missing := [role for role in defaults if role not in indices and role != "time"]:
        Header(rows, {}).raise_error(f"no column is left for the {missing[0]}. Add --column {missing[0]}=NUMBER.")
    if is_order_checked and not rows.is_headed:
        headerless.check_first_row(rows, indices)
    if is_order_checked and has_relation and column_count > 2 and not numbered:
        headerless.check_order(rows, table.sample, 3 if 3 in excluded else column_count)
    if selected.get("time") == "none" or (numbered and "time" not in numbered):
        indices.pop("time", None)
    elif not numbered and column_count > 4 + sum(index > 3 for index in excluded):
        order = headerless.propose_order(table.sample, range(column_count)) or headerless.DEFAULT_ORDER
        is_default = order == headerless.DEFAULT_ORDER
        example = "--column head=NUMBER, and likewise relation, tail and time" if is_default else None
        table.body.reject_rows(
            table.body.cell_counts > 4,
            "this row has over 4 cells. Quote any cell that holds a separator, add a header, or number the columns, "
            f"as in {example or headerless.format_order(order, table.sample)}.",
        )
    return {
        role: index
        for role, index in indices.items()
        if index not in excluded and (role != "time" or index < column_count)
    }


def _reject_unrecognized_header(header: Header) -> None:
    """Raise `InputError` if the first row matches two roles, or has a relation alias, and no row below repeats it."""
    rows, names, indices = header.rows, header.rows.first_row, header.indices
    if not rows.is_headed and not header.explicit_roles:
        has_relation_alias = len(rows) > 3 and indices.get("relation") == 1
        has_relation_alias = (
            has_relation_alias and normalize_column_name(names[1]) in columns.UNAMBIGUOUS_RELATION_ALIASES
        )
        if not all(len(name) > 1 for name in names) or not (len(indices) > 1 or has_relation_alias):
            return
        if headerless.is_repeated_below(rows, 1):
            return
    if indices.keys() >= set(ENDS):
        header.raise_error(
            f"the columns {names[indices['head']]} and {names[indices['tail']]} hold times, and no other columns are "
            f"named head and tail. {_COLUMN_REMEDY}"
        )
    remedy = _COLUMN_REMEDY if rows.is_headed else f"{_COLUMN_REMEDY} {HEADER_REMEDY}"
    header.raise_error(f"this looks like a header, but not one with head, relation and tail. {remedy}")
