"""Reads a fact table as edges, grouped by split and verdict."""

from collections import Counter
from dataclasses import dataclass, replace

import pyarrow as pa

from kgc_ray.io.fact_columns.choice import choose_columns
from kgc_ray.io.fact_columns.ends import find_end_attributes
from kgc_ray.io.fact_columns.table import ENDS, FactTable
from kgc_ray.io.roles import infer_negatives_split
from kgc_ray.io.tables import (
    FACT_SCHEMA,
    find_undirected_edges,
    read_facts,
)
from kgc_ray.io.verdicts import ACCEPTED, REJECTED, UNDECIDED, find_verdict_columns, read_verdicts

# Keys of `GraphTables.skipped_rows`.
UNDECIDED_ROWS = "without a verdict"
_REJECTED_ROWS = "marked as false"
_TRUE_NEGATIVE_ROWS = "marked as true among negatives"


@dataclass(frozen=True)
class EdgeTable:
    """Facts of one file with one verdict. `facts` has `FACT_SCHEMA`, and any of the ends' name and type columns."""

    source: str  # names the file in messages
    split: str
    verdict: int
    facts: pa.Table
    has_internal_ids: bool = False  # the ends are the database's own ids in an APOC export

    def replace_ends(self, ids_by_end: dict[str, pa.ChunkedArray]) -> "EdgeTable":
        """Return this table with new ids in the columns that `ids_by_end` has."""
        columns = {name: ids_by_end.get(name, self.facts[name]) for name in self.facts.column_names}
        return replace(self, facts=pa.table(columns))


def read_edges(
    table: FactTable, role: str | None, default_relation: str, skipped_rows: Counter[str]
) -> tuple[list[EdgeTable], dict[str, list[int]]]:
    """Return the facts of `table` by verdict, in the split that `role` implies, and the columns of each role.

    `default_relation` is used if `table` has no relation column. Rows that are no facts are counted in `skipped_rows`.
    """
    rows, body = table.rows, table.body
    verdict_columns = find_verdict_columns(table)
    verdict_indices = [column.index for column in verdict_columns]
    indices = choose_columns(table, verdict_indices, is_order_checked=role in (None, "train"))
    facts = read_facts(table, indices, default_relation)
    attribute_indices = find_end_attributes(table)
    for name, index in attribute_indices.items():
        facts = facts.append_column(name, body.get_column(index))

    verdicts = read_verdicts(body, verdict_columns)
    split = role if role in ("valid", "test") else "train"
    if role == "negatives":
        split = infer_negatives_split(rows.part or rows.path) or "train"
        is_true = (verdicts == ACCEPTED) & bool(verdict_columns) & (verdicts == REJECTED).any()
        skipped_rows[_TRUE_NEGATIVE_ROWS] += int(is_true.sum())
        mask_by_verdict = {REJECTED: ~is_true}
    else:
        mask_by_verdict = {verdict: verdicts == verdict for verdict in (ACCEPTED, REJECTED, UNDECIDED)}
        for verdict, reason in ((REJECTED, _REJECTED_ROWS), (UNDECIDED, UNDECIDED_ROWS)):
            skipped_rows[reason] += int(mask_by_verdict[verdict].sum())
    is_undirected = find_undirected_edges(table)
    has_internal_ids = bool({"_start", "start.id"} & set(table.names[indices["head"] :][:1]))
    edges = []
    for verdict, mask in mask_by_verdict.items():
        parts = [facts if mask.all() else facts.filter(mask)] if verdict == ACCEPTED or mask.any() else []
        parts += [_swap_ends(facts.filter(mask & is_undirected))] if (mask & is_undirected).any() else []
        edges += [EdgeTable(str(rows), split, verdict, part, has_internal_ids) for part in parts]
    return edges, {name: [index] for name, index in (indices | attribute_indices).items()} | {
        "verdict": verdict_indices
    }


def _swap_ends(facts: pa.Table) -> pa.Table:
    swapped = {end + suffix: other + suffix for end, other in (ENDS, ENDS[::-1]) for suffix in ("", "_name", "_type")}
    return facts.rename_columns([swapped.get(name, name) for name in facts.column_names])


def group_facts[Key](tables: list[tuple[Key, EdgeTable]], *, has_names: bool) -> dict[Key, pa.Table]:
    """Concatenate the facts of `tables` by key. With `has_names=True`, the results have head_name and tail_name."""
    groups: dict[Key, list[pa.Table]] = {}
    for key, edges in tables:
        facts = edges.facts.select(FACT_SCHEMA.names)
        for name in ("head_name", "tail_name") if has_names else ():
            is_present = name in edges.facts.column_names
            facts = facts.append_column(name, edges.facts[name] if is_present else [pa.repeat("", len(facts))])
        groups.setdefault(key, []).append(facts)
    return {key: pa.concat_tables(parts) for key, parts in groups.items()}
