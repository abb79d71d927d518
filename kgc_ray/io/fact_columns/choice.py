"""Chooses the relation and time columns, which completes the choice."""

import re
from collections.abc import Collection

from kgc_ray.io import columns
from kgc_ray.io.column_samples import ColumnSample
from kgc_ray.io.columns import Header, find_reserved_columns, normalize_column_name
from kgc_ray.io.dates import detect_date_format
from kgc_ray.io.fact_columns.ends import find_end_attributes, get_stem
from kgc_ray.io.fact_columns.positions import choose_positions
from kgc_ray.io.fact_columns.table import HEADER_REMEDY, INTERVAL_STEMS, NON_RELATION_NAME, FactTable

_INTERVAL_NAME = re.compile(r"(valid|date|time|year|)(start|from|begin|since)(date|time|year|timestamp|)")
_STEP_NAMES = {"timestep", "timeid", "step", "snapshot", "ts", "t"}
# Values of the `type` column in graph exports that are not relations.
_NON_RELATION_VALUES = {"directed", "undirected", "mixed", "node", "relationship"}


def list_relation_columns(table: FactTable, excluded: Collection[int]) -> list[int]:
    """Return the indices outside `excluded` of the columns whose names and values denote relations, best first."""
    if not table.header:
        return []
    indices = [index for index in table.header.candidates.get("relation", ()) if index not in excluded]
    if "relation" in table.header.explicit_roles or not len(table.body):
        return indices

    def holds_relations(sample: ColumnSample) -> bool:
        is_measurement = sample.is_dates or (sample.is_numbers and not sample.is_integers and len(sample.values) > 1)
        return not is_measurement and not {value.lower() for value in sample.values} <= _NON_RELATION_VALUES

    is_named = {index: normalize_column_name(table.names[index]) in ("relation", "predicate") for index in indices}
    return [i for i in indices if (is_named[i] and table.sample[i].values) or holds_relations(table.sample[i])]


def choose_columns(table: FactTable, excluded: Collection[int], *, is_order_checked: bool) -> dict[str, int]:
    """Return the column index of the head, the tail and, if `table` has them, the relation and the time.

    The columns at the indices `excluded` get no role. With `is_order_checked=True`, a headerless table is rejected if
    its values contradict the default order. An ambiguous choice is an `InputError`.
    """
    if not table.header:
        return choose_positions(table, excluded, is_order_checked)
    indices = {role: index for role, index in table.header.indices.items() if role != "relation"}
    if "time" not in indices and "time" not in table.options.columns:
        indices |= _find_time_column(table, set(indices.values()))
    if table.options.columns.get("relation") != "none":
        indices |= _choose_relation(table, table.header, {*excluded, *indices.values()})
    return {role: indices[role] for role in columns.FACT_ALIASES if role in indices and indices[role] not in excluded}


def _find_time_column(table: FactTable, assigned: set[int]) -> dict[str, int]:
    """Return the role "time" for start dates that have end dates beside them, or for time steps, outside `assigned`."""
    names = list(map(normalize_column_name, table.names))
    for index, name in ((index, name) for index, name in enumerate(names) if index not in assigned):
        if match := _INTERVAL_NAME.fullmatch(name):
            has_end = f"{match[1]}{INTERVAL_STEMS[match[2]]}{match[3]}" in names
            if has_end and (table.sample[index].is_dates or table.sample[index].is_years):
                return {"time": index}
        elif name in _STEP_NAMES and (
            table.sample[index].is_dates
            or (table.sample[index].is_integers and detect_date_format(table.body.get_column(index)))
        ):
            return {"time": index}
    return {}


def _choose_relation(table: FactTable, header: Header, assigned: set[int]) -> dict[str, int]:
    """Return the role "relation" with its column, or no role if all rows have one relation."""
    names, sample = table.names, table.sample
    indices = list_relation_columns(table, assigned)
    if indices and ("relation" in header.explicit_roles or indices[0] in find_reserved_columns(names)):
        return {"relation": indices[0]}
    has_subject = get_stem(names[header.indices["head"]]) == "subject"

    def get_rank(index: int) -> tuple[bool, bool, int]:
        name = normalize_column_name(names[index])
        tiers = [
            ("predicate", "edgelabel") * has_subject,
            ("relation", "predicate"),
            columns.UNAMBIGUOUS_RELATION_ALIASES,
        ]
        tier = next((tier for tier, aliases in enumerate(tiers) if name in aliases), len(tiers))
        return sample[index].is_mostly_distinct, not sample[index].is_complete, tier

    if not indices:
        key = names.index("key") if "key" in names else None  # of a networkx multigraph: a counter or the relation
        if (
            key is not None
            and not sample[key].is_numbers
            and sample[key].is_complete
            and 2 * len(sample[key].values) <= len(sample.rows)
        ):
            return {"relation": key}
        _check_unrecognized_columns(table, header, assigned)
        return {}
    best, *others = sorted(indices, key=get_rank)
    if (
        sample[best].is_mostly_distinct
        and normalize_column_name(names[best]) not in columns.UNAMBIGUOUS_RELATION_ALIASES
    ):
        _check_unrecognized_columns(table, header, assigned)
        header.raise_error(
            f"most rows have their own value in the column {names[best]}, so it may not hold relations. If all rows "
            "have one relation, add --column relation=none. Otherwise name the relation column relation."
        )
    for other in others:
        pair_count = len(set(zip(sample[best].cells, sample[other].cells, strict=True)))
        is_equivalent = pair_count == len(sample[best].values) == len(sample[other].values)
        if get_rank(other) == get_rank(best) and not is_equivalent and not sample[other].is_numbers:
            header.raise_error(
                f"two columns could be the relation. Add --column relation={names[best]} or "
                f"--column relation={names[other]}."
            )
    return {"relation": best}


def _check_unrecognized_columns(table: FactTable, header: Header, assigned: set[int]) -> None:
    """Raise `InputError` if a column outside `assigned`, whose name is no relation alias, may hold relations."""
    names, sample = table.names, table.sample
    assigned = assigned.union(*header.candidates.values(), find_end_attributes(table).values())
    unassigned = [
        index
        for index, name in enumerate(names)
        if index not in assigned
        and not NON_RELATION_NAME.fullmatch(normalize_column_name(name))
        and sample[index].values
        and not (sample[index].is_dates or sample[index].is_years)
        and (not sample[index].is_numbers or (sample[index].is_integers and not sample[index].is_mostly_distinct))
    ]
    if not unassigned:
        return
    plausible = [index for index in unassigned if sample[index].is_complete and not sample[index].is_mostly_distinct]
    best = min(plausible, key=lambda index: (sample[index].is_numbers, len(sample[index].values)), default=None)
    remedy = "Name it with --column relation=NAME."
    if best is not None and not sample[best].is_numbers:
        remedy = f"If values such as {sample[best].cells[0]!r} are relations, add --column relation={names[best]}."
    elif best is not None and len(sample[best].values) == 2 and sample[best].values <= {"1", "0", "-1"}:
        header.raise_error(
            f"no column is named relation, and {names[best]} could hold verdicts or relations. Add --column "
            f"verdict={names[best]} --column relation=none, or --column relation={names[best]}."
        )
    could_be_fact = not table.rows.is_headed and not header.explicit_roles and unassigned == [1] and len(names) == 3
    header.raise_error(
        f"no column is named relation. {remedy} If all rows have one relation, add --column relation=none."
        + f" {HEADER_REMEDY}" * could_be_fact
    )
