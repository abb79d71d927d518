"""Resolves tables of facts and of queries, from files, DataFrames or Arrow, to the graph's indices."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from kgc_ray.errors import InputError, QueryError
from kgc_ray.graph.facts import Facts, format_time
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.resolution import FactInput, ResolvedQuery, resolve_fact, resolve_query
from kgc_ray.io import columns
from kgc_ray.io.columns import Header
from kgc_ray.io.dates import parse_times
from kgc_ray.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from kgc_ray.io.records import convert_table
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import TRIPLE_COLUMNS, parse_facts


@runtime_checkable
class Table(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...
    def __len__(self) -> int: ...


FactsInput = Facts | Iterable[FactInput] | Table


def resolve_facts(graph: SplitGraph, facts: FactsInput) -> Facts:
    """Return the indices of `facts`, in order."""
    if isinstance(facts, Facts):
        return facts
    if isinstance(facts, Table):
        return resolve_fact_rows(graph, convert_to_rows("facts", facts)) if len(facts) else graph.test[:0]
    return Facts(np.array([resolve_fact(graph, fact) for fact in facts], np.int32).reshape(-1, 4))


def convert_to_rows(label: str, table: Table) -> Rows:
    """Return the rows of the in-memory `table`, which errors call `label`.

    An empty row is an error, since skipping it would misalign the results with the rows.
    """
    rows = convert_table(Path(label), table)
    if len(empty_rows := np.setdiff1d(np.arange(1, len(table) + 1), rows.lines)):
        raise InputError(f"{label}, row {empty_rows[0]}: every cell is missing. Complete the row or remove it.")
    return rows


def resolve_fact_rows(
    graph: SplitGraph, rows: Rows, read_options: ReadOptions = DEFAULT_READ_OPTIONS, *, skip_unknown: bool = False
) -> Facts:
    """Return the fact in each of `rows`, which hold ids or names, in order.

    A row that does not resolve is an `InputError`, or is left out with `skip_unknown`.
    """

    def resolve(fact: FactInput) -> tuple[int, ...]:
        with suppress(QueryError) if skip_unknown else nullcontext():
            return resolve_fact(graph, fact)
        return ()

    table, body = parse_facts(rows, _apply_time_format(graph, read_options))
    facts = [[*(row[name] for name in TRIPLE_COLUMNS), format_time(row["time"])] for row in table.to_pylist()]
    return Facts(np.array(list(filter(None, body.resolve_values(resolve, facts))), np.int32).reshape(-1, 4))


def resolve_query_rows(
    graph: SplitGraph, rows: Rows, options: Mapping[str, Any], read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> list[ResolvedQuery]:
    """Return the query in each of `rows`, in order. `options` are fields of `PredictRequest` for every query."""
    read_options = _apply_time_format(graph, read_options)
    header = Header.find(rows, columns.FACT_ALIASES, read_options)
    has_header = _has_query_columns(header.indices)
    numbered_columns = columns.get_numbered_columns(read_options, columns.FACT_ALIASES)
    column_indices = columns.override_indices(header.indices if has_header else {}, numbered_columns)
    if not _has_query_columns(column_indices):
        line = max(header.rows.lines[0], 1) if header.rows else 1
        raise InputError(
            f"{rows}, line {line}: the first row must be the header {', '.join(TRIPLE_COLUMNS)}, and time if needed."
        )
    body = header.body if has_header else header.rows[int(header.rows.is_headed) :]
    time_cells = body.get_column(column_indices.get("time"))
    times, error_message = parse_times(time_cells, read_options.date_format, allow_periods=True)
    body.reject_rows(times.is_null(), error_message)
    cells = {name: body.get_column(column_indices.get(name)) for name in TRIPLE_COLUMNS}
    records = pa.table(cells | {"time": list(map(format_time, times.to_pylist()))}).to_pylist()

    # The filters are the same for every row, so they are resolved once.
    options = dict(options)
    candidates, types = options.pop("candidates", None), options.pop("types", None)
    candidate_mask = graph.entities.build_mask(candidates, types)
    requests = [options | {name: cell for name, cell in record.items() if cell} for record in records]
    queries = body.resolve_values(partial(resolve_query, graph), requests)
    return [replace(query, candidate_mask=candidate_mask) for query in queries] if candidates or types else queries


def _has_query_columns(column_indices: dict[str, int]) -> bool:
    return "relation" in column_indices and ("head" in column_indices or "tail" in column_indices)


def _apply_time_format(graph: SplitGraph, options: ReadOptions) -> ReadOptions:
    """Return `options`, which by default read times as integer steps if `graph` has those."""
    if graph.full_graph.has_time_steps and not options.date_format:
        return options.model_copy(update={"date_format": "steps"})
    return options
