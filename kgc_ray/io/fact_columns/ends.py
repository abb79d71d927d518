"""Chooses the head and tail columns as a pair, and the columns of their names and types."""

import re
from dataclasses import replace

from kgc_ray.io import columns
from kgc_ray.io.column_samples import ColumnSample, TableSample
from kgc_ray.io.columns import Header, find_reserved_columns, get_numbered_columns, normalize_column_name
from kgc_ray.io.fact_columns import headerless
from kgc_ray.io.fact_columns.table import ENDS, HEADER_REMEDY, INTERVAL_STEMS, NON_RELATION_NAME, FactTable
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.rows import Rows

# The stems of the names of a head column and a tail column that belong together.
_END_PAIRS = [
    *(("head", "tail"), ("subject", "object"), ("start", "end"), ("source", "target"), ("from", "to")),
    *(
        ("src", "dst"),
        ("source", "destination"),
        ("subj", "obj"),
        ("sub", "obj"),
        ("node1", "node2"),
        ("entity1", "entity2"),
    ),
    *(("x", "y"), ("e1", "e2"), ("h", "t"), ("s", "o")),
]
_END_SUFFIX = re.compile(r"(?<=.)(?:nodeid|node|entity|index|id)$")
_END_ATTRIBUTES = {"name": ("name", "label", "propertiesname"), "type": ("type", "category", "kind", "labels")}


def find_fact_table(rows: Rows, options: ReadOptions) -> FactTable:
    """Return `rows` with its header, in which the head and the tail are chosen as a pair.

    Raises `InputError` if two pairs are equally plausible.
    """
    rows = headerless.remove_generated_header(rows)
    header = Header.find(rows, columns.FACT_ALIASES, options)
    numbered = get_numbered_columns(options, columns.FACT_ALIASES)
    if header.indices.keys() >= set(ENDS):
        if _is_first_row_a_fact(header):
            return FactTable(rows, None, options)
    elif not (header.indices.keys() | numbered.keys() >= set(ENDS) and header.explicit_roles):
        return FactTable(rows, None, options)
    for role, index in numbered.items():
        if index >= len(header.rows.first_row):
            header.raise_error(f"there is no column {index + 1} for the {role}. Give a name, or a number from 1.")
    candidates = {
        role: [numbered[role]]
        if role in numbered
        else [index for index in header.candidates.get(role, ()) if index not in numbered.values()]
        for role in columns.FACT_ALIASES | header.candidates
    }
    header = Header(header.rows, candidates, header.explicit_roles | set(numbered))
    if not (pair := _choose_ends(header)):
        return FactTable(header.rows, None, options)
    candidates = {role: [i for i in indices if i not in pair] for role, indices in candidates.items()}
    candidates |= {"head": [pair[0]], "tail": [pair[1]]}
    candidates = {role: indices for role, indices in candidates.items() if indices}
    return FactTable(header.rows, replace(header, candidates=candidates), options)


def _is_first_row_a_fact(header: Header) -> bool:
    """Return whether a row such as `head, part of, tail` is data: its middle cell is the relation of other rows."""
    rows, indices = header.rows, header.indices
    if rows.is_headed or header.explicit_roles or {indices["head"], indices["tail"]} != {0, 2}:
        return False
    name = normalize_column_name(rows.first_row[1])
    if name in columns.UNAMBIGUOUS_RELATION_ALIASES or not headerless.is_repeated_below(rows, 1):
        return False
    if 1 not in header.candidates.get("relation", ()):
        return True
    if any(headerless.is_repeated_below(rows, index) for index in (0, 2)):
        header.raise_error(
            "this row could be a header or a fact: other rows repeat its values. If it is a header, rename its "
            f"second cell to relation. {HEADER_REMEDY}"
        )
    return False


def get_stem(name: str) -> str:
    """Return the column name `name`, normalized and without a suffix such as `_id`: "source" for `source_node`."""
    return _END_SUFFIX.sub("", normalize_column_name(name))


def _choose_ends(header: Header) -> tuple[int, int] | None:
    """Return the indices of the head and tail columns, or None if every candidate pair holds times."""
    names, reserved = header.rows.first_row, find_reserved_columns(header.rows.first_row)
    pairs = [(head, tail) for head in header.candidates["head"] for tail in header.candidates["tail"] if head != tail]
    if not pairs or header.explicit_roles >= set(ENDS) or reserved >= set(pairs[0]):
        return next(iter(pairs), None)
    stems = {pair: (get_stem(names[pair[0]]), get_stem(names[pair[1]])) for pair in pairs}
    if stems[pairs[0]] == ENDS:
        return pairs[0]
    sample = TableSample(header.rows[1:])
    has_name_column = "name" in map(normalize_column_name, names)
    has_other_text = has_name_column or sum(not sample[i].is_numbers for i in range(len(names))) > 1

    def is_interval_bound(index: int) -> bool:
        is_bound = normalize_column_name(names[index]) in (*INTERVAL_STEMS, *INTERVAL_STEMS.values())
        return is_bound and (sample[index].is_dates or (sample[index].is_years and has_other_text))

    # In a pair of bounds, one may be empty or "present". A single column of dates can be a legitimate end.
    matched = [pair for pair in pairs if stems[pair] in _END_PAIRS]
    bounds = {
        index
        for pair in matched
        if is_interval_bound(pair[0])
        and (sample[pair[0]].is_dates or not sample[pair[1]].is_integers or _is_range(sample[pair[0]], sample[pair[1]]))
        and (is_interval_bound(pair[1]) or not sample[pair[1]].is_integers)
        for index in pair
    }
    for end in set(ENDS) - header.explicit_roles:
        unmatched = set(header.candidates[end]).difference(*matched)
        bounds |= {index for index in unmatched if is_interval_bound(index) and sample[index].is_dates}
    pairs = [pair for pair in pairs if not bounds & set(pair)]
    best_by_stems = {stems[pair]: pair for pair in reversed(pairs) if pair in matched}
    readings = sorted(best_by_stems.values(), key=pairs.index)
    readings = [pair for pair in readings if all(sample[index].is_complete for index in pair)] or readings
    # Beside other ends, numbers under `start` and `end` are offsets or times.
    readings = [
        (head, tail)
        for head, tail in readings
        if normalize_column_name(names[head]) not in INTERVAL_STEMS or not _is_range(sample[head], sample[tail])
    ] or readings
    if len(readings) > 1:
        first, second = (f"--column head={names[head]} --column tail={names[tail]}" for head, tail in readings[:2])
        header.raise_error(f"two pairs of columns could be the head and the tail. Add {first}, or {second}.")
    if pair := next(iter(readings or pairs), None):
        _check_provenance(header, sample, *pair)
    return pair


def _check_provenance(header: Header, sample: TableSample, head: int, tail: int) -> None:
    """Raise `InputError` if the column `head` may be the row's provenance, as in `drug, relation, target, source`."""
    names = header.rows.first_row
    is_source = normalize_column_name(names[head]) == "source" and "head" not in header.explicit_roles
    if not is_source or head < tail or sample[head].compute_overlap(sample[tail]):
        return
    assigned = set().union(*header.candidates.values())
    for index in (index for index in range(tail) if index not in assigned):
        is_other_role = NON_RELATION_NAME.fullmatch(normalize_column_name(names[index]))
        if not is_other_role and sample[index].is_complete and len(sample[index].values) >= len(sample[head].values):
            header.raise_error(
                f"two columns could be the head. Add --column head={names[index]} or --column head={names[head]}."
            )


def _is_range(starts: ColumnSample, ends: ColumnSample) -> bool:
    if not (starts.is_integers and ends.is_integers):
        return False
    return all(int(start) <= int(end) for start, end in zip(starts.cells, ends.cells, strict=True) if start and end)


def find_end_attributes(table: FactTable) -> dict[str, int]:
    """Return the indices of the columns of `table` with the roles head_name, tail_name, head_type and tail_type."""
    roles: columns.ColumnAliases = {f"{end}_{attribute}": [] for attribute in _END_ATTRIBUTES for end in ENDS}
    numbered = get_numbered_columns(table.options, roles)
    if not table.header:
        return numbered
    ends = [table.header.indices[end] for end in ENDS]
    stems = [get_stem(table.names[index]) for index in ends]
    aliases = {
        f"{end}_{attribute}": [prefix + suffix for prefix in (stem, end) for suffix in suffixes if prefix]
        for attribute, suffixes in _END_ATTRIBUTES.items()
        for end, stem in zip(ENDS, stems, strict=True)
    }
    header = Header.find(replace(table.rows, is_headed=True), aliases, table.options)
    indices = {role: index for role, index in header.indices.items() if index not in ends} | numbered
    # A lone `source_type` describes the provenance of the row as often as its head.
    if len(types := indices.keys() & {"head_type", "tail_type"}) == 1 and not types <= table.options.columns.keys():
        del indices[types.pop()]
    return indices
