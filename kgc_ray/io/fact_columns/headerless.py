"""Checks tables without a recognized header: whether the first row is data, and the order of the columns."""

import re
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.io.column_samples import TableSample
from kgc_ray.io.rows import Rows

Order = tuple[int, int, int]  # column indices of the head, the relation and the tail

DEFAULT_ORDER = (0, 1, 2)
# The names that pandas, R, Spark, DuckDB, Polars, Excel and Arrow give to unnamed columns.
_GENERATED_NAME = re.compile(r"(|V|X|_c|f|(?i:col|column|field|unnamed:)[_ ]?)(\d{1,2})")
_LETTER = re.compile(r"[^\W\d_]")
_NAME = re.compile(r"[^\W\d]+(?:[ .:-][^\W\d]+)*(?:\d[^\W\d]*)?")  # words with at most one digit, unlike most ids
_MIN_EVIDENCE_ROWS = 20  # rows below a first row whose words are compared with it
_MIN_END_OVERLAP = 0.2  # Jaccard similarity from which two columns are taken to list the same entities
_MIN_ENTITY_COUNT = 10  # distinct values from which a column's count alone suggests that it lists entities
_MAX_RELATION_RATIO = 4  # distinct relations per distinct head or tail in a plausible table
_MAX_SEARCHED_COLUMNS = 12  # leading columns among which another order is searched for


def is_repeated_below(rows: Rows, index: int) -> bool:
    """Return whether the first row's cell at `index` recurs in its column, other than in a copy of that row."""
    first_row = rows.first_row
    matches = rows[np.asarray(pc.equal(rows.get_column(index), first_row[index]))]
    return any(row != first_row for row in TableSample(matches).rows.cells.to_pylist())


def remove_generated_header(rows: Rows) -> Rows:
    """Return `rows` without a first row that only numbers the columns, such as `0 1 2` or `V1 V2 V3`.

    A data frame's index column, whose header cell is empty, is removed with it. Above numbers, `0 1 2` is data.
    """
    names = rows.first_row
    has_index = names[:1] == [""]
    matches = [match for name in names[has_index:] if (match := _GENERATED_NAME.fullmatch(name))]
    if len(matches) < max(len(names) - has_index, 2) or len({match[1] for match in matches}) > 1:
        return rows
    if [int(match[2]) for match in matches] not in (list(range(start, start + len(matches))) for start in (0, 1)):
        return rows
    body = replace(rows[1:], is_headed=False)
    if has_index:
        return replace(body, cells=pc.list_slice(body.cells, 1))
    if rows.is_headed:
        return body
    sample = TableSample(body)
    is_numeric = not matches[0][1] and all(sample[index].is_numbers for index in range(min(len(names), 3)))
    return rows if not len(body) or is_numeric or is_repeated_below(rows, 1) else body


def check_first_row(rows: Rows, indices: dict[str, int]) -> None:
    """Raise `InputError` if the values below the first row of `rows` suggest that it is a header.

    `indices` has the columns of the head, the tail and, if there is one, the relation.
    """
    names, ends, relation = rows.first_row, (indices["head"], indices["tail"]), indices.get("relation")
    used_indices = [*ends, *([] if relation is None else [relation])]
    if max(used_indices) >= len(names) or len(rows) < 3 or not all(_LETTER.search(names[i]) for i in used_indices):
        return
    sample, first_cells = TableSample(rows[1:]), TableSample(rows[:1])
    is_above_values = [
        (sample[index].is_numbers or sample[index].is_dates)
        and _NAME.fullmatch(name)
        and not first_cells[index].is_dates
        for index, name in enumerate(names)
    ]
    has_enough_rows = len(rows) > _MIN_EVIDENCE_ROWS
    is_above_repeats = (
        has_enough_rows
        and relation is not None
        and all(_NAME.fullmatch(names[index]) for index in used_indices)
        and min(Counter(sample[relation].cells).values()) > 1
    )
    has_evidence = (
        is_above_repeats or all(is_above_values[end] for end in ends) or (any(is_above_values) and has_enough_rows)
    )
    if not has_evidence or (relation is not None and is_repeated_below(rows, relation)):
        return
    if not any(pc.any(pc.equal(rows[1:].get_column(index), names[end])).as_py() for end in ends for index in ends):
        rows[:1].reject_rows(
            np.ones(1),
            "this row could be a header or a fact: no other row has its values. If it is a header, name each role's "
            "column, as in --column head=NAME --column relation=NAME --column tail=NAME, with relation=none if there "
            "is no such column. If it is a fact, add a header with head, relation and tail above it.",
        )


def find_keyed_order(sample: TableSample) -> Order | None:
    """Return the order of a table whose first cell is an edge id composed of the next three, as in ConceptNet."""
    if not len(sample.rows) or not all(sample[index].is_complete for index in range(4)):
        return None
    rows = zip(*(sample[index].cells for index in range(4)), strict=True)
    if not all(len(key) > sum(map(len, cells)) and all(cell in key for cell in cells) for key, *cells in rows):
        return None
    return propose_order(sample, range(1, 4))


def propose_order(sample: TableSample, indices: range) -> Order | None:
    """Return the order that the values of the columns at `indices` suggest, or None.

    The ends are the two columns that share the most values. The relation is a column whose values vary: the one after
    the head, or else the one with the fewest values.
    """
    usable = [
        index
        for index in indices[:_MAX_SEARCHED_COLUMNS]
        if sample[index].is_complete and not sample[index].is_dates and not sample[index].cells[0].startswith("{")
    ]
    if len(usable) > 3:  # the other numbers may be times or weights, whose values overlap by chance
        words = [index for index in usable if not sample[index].is_numbers]
        usable = words if len(words) > 2 else []
    if len(usable) < 3:
        return None
    head, tail = max(combinations(usable, 2), key=lambda pair: sample[pair[0]].compute_overlap(sample[pair[1]]))
    if not sample[head].compute_overlap(sample[tail]):
        return None
    others = [index for index in usable if index not in (head, tail)]
    relation = min(
        others, key=lambda index: (len(sample[index].values) == 1, index != head + 1, len(sample[index].values))
    )
    return None if sample[relation].is_mostly_distinct else (head, relation, tail)


def format_order(order: Order, sample: TableSample) -> str:
    """Return the options that select the columns of `order`, and the first column of dates in `sample`, if any."""
    column_count = min(sample.rows.cell_counts.max(initial=0), _MAX_SEARCHED_COLUMNS)
    indices = [*order, *(index for index in range(column_count) if sample[index].is_dates)]
    roles = ("head", "relation", "tail", "time")
    return " ".join(f"--column {role}={index + 1}" for role, index in zip(roles, indices, strict=False))


def find_other_order(sample: TableSample, column_count: int) -> Order | None:
    """Return another order than head, relation, tail if the values of `column_count` columns clearly favor it."""
    if not len(sample.rows):
        return None
    counts = [len(sample[index].values) for index in range(3)]
    if counts[1] >= _MIN_ENTITY_COUNT and counts[1] > _MAX_RELATION_RATIO * counts[2] > 0:
        return propose_order(sample, range(column_count)) if column_count > 3 else (0, 2, 1)
    order = propose_order(sample, range(column_count))
    has_few_heads = counts[0] > 1 and counts[1] > _MAX_RELATION_RATIO * counts[0] and counts[1] >= _MIN_ENTITY_COUNT
    if order is None and has_few_heads and not sample[0].values & sample[2].values:
        return (1, 0, 2)
    if order is None or order == DEFAULT_ORDER:
        return None
    head, relation, tail = (sample[index] for index in order)
    # Entities and relations that are numbered separately share values, so their counts must differ more.
    min_ratio = 2 if relation.is_integers else 1
    is_clear = (
        len(head.values & tail.values) > 1
        and head.compute_overlap(tail) >= max(_MIN_END_OVERLAP, 2 * sample[0].compute_overlap(sample[2]))
        and min(len(head.values), len(tail.values)) > min_ratio * len(relation.values)
    )
    return order if is_clear else None


def check_order(rows: Rows, sample: TableSample, column_count: int) -> None:
    """Raise `InputError`, naming both readings, if `sample` of `rows` contradicts the order head, relation, tail."""
    order = find_other_order(sample, column_count)
    if sample[1].is_dates and column_count == 3:
        reading = "column 2 holds times. If so, add --column relation=none --column time=2 --column tail=3"
    elif _is_pair_list(sample, order):
        time_option = " --column time=3" * sample[2].is_dates
        reading = (
            "each row is a head, a tail and a weight, verdict or time. If so, add --column relation=none"
            f"{time_option}"
            + f". If column 3 numbers the relations, add {format_order((0, 2, 1), sample)}"
            * sample[2].is_integers
        )
    elif order and order != DEFAULT_ORDER:
        reading = (
            f"the head, the relation and the tail are columns {order[0] + 1}, {order[1] + 1} and {order[2] + 1}. "
            f"If so, add {format_order(order, sample)}"
        )
    else:
        return
    raise InputError(
        f"{rows}, {rows.unit} {rows.lines[0]}: there is no header, and the values suggest that {reading}. If columns "
        "1, 2 and 3 are the head, the relation and the tail, add a header with those names."
    )


def _is_pair_list(sample: TableSample, order: Order | None) -> bool:
    """Return whether columns 1 and 2 list entities and column 3 has weights, verdicts or times. `order` is proposed."""
    first, second, third = sample[0], sample[1], sample[2]
    if third.is_integers and first.is_integers:
        return order == (0, 2, 1) and third.values <= {"1", "0", "-1"} and "-1" in third.values
    has_shared_entities = first.compute_overlap(second) >= _MIN_END_OVERLAP
    return (third.is_numbers or third.is_dates) and (order == (0, 2, 1) or has_shared_entities)
