"""Tables of audit results, which become tables of corrections once a reviewer fills in their `action` column."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ValidationError

from kgc_ray.errors import InputError, QueryError
from kgc_ray.graph.facts import format_time
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.audit.schemas import AuditedFact, Correction, DuplicatePair, FactCorrection, PairCorrection
from kgc_ray.inference.tables import ResultList
from kgc_ray.io.dates import parse_times
from kgc_ray.io.files import read_table
from kgc_ray.io.rows import Rows
from kgc_ray.io.spreadsheet_ids import IdRestorer
from kgc_ray.io.writers import write_rows
from kgc_ray.settings import format_validation_error

_FACT_COLUMNS, _PAIR_COLUMNS = ("head", "relation", "tail"), ("first", "second")
_ID_COLUMNS = (*_FACT_COLUMNS, *_PAIR_COLUMNS, "suggested_head", "suggested_tail")
_EVIDENCE_SEPARATOR = " | "


def write_audit_results(path: Path, results: ResultList[Any], *, has_times: bool) -> None:
    """Write `results` to `path` in the format of its suffix, with an empty `action` column for the reviewer."""
    table = results.to_arrow()
    names = [name for name in table.column_names if has_times or name != "time"]
    names.sort(key=lambda name: name.startswith("suggested_"))
    write_rows(path, table.select(names).append_column("action", pa.nulls(len(table), pa.string())))


def read_audit_results(path: Path) -> list[AuditedFact] | list[DuplicatePair] | None:
    """Return the results that `write_audit_results` wrote to `path`, or None if it has other columns."""
    columns, body = _split_header(read_table(path))
    cls: type[Any] = AuditedFact if "error_probability" in columns else DuplicatePair
    if cls is DuplicatePair and not columns.keys() >= {*_PAIR_COLUMNS, "probability"}:
        return None

    def parse_row(row: dict[str, str]) -> Any:
        texts = filter(None, row.get("evidence", "").split(_EVIDENCE_SEPARATOR))
        return _validate_row(
            cls, row | {"evidence": [{"signal": "audit", "text": text, "facts": []} for text in texts]}
        )

    return body.resolve_values(parse_row, _list_rows(columns))


def make_correction_table(corrections: Sequence[Correction]) -> pa.Table:
    """Return `corrections` as a table that `parse_corrections` reads. Columns without any value are left out."""
    rows = [correction.model_dump(exclude_none=True) for correction in corrections]
    names = dict.fromkeys([*FactCorrection.model_fields, *PairCorrection.model_fields])
    used_names = [name for name in names if any(name in row for row in rows)] or [*_FACT_COLUMNS, "action"]
    return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(used_names, pa.string())))


def parse_corrections(graph: SplitGraph, rows: Rows, date_format: str | None) -> list[Correction]:
    """Return the correction in each of `rows` that has an `action`. The rows hold ids or names."""
    columns, body = _split_header(rows)
    if "action" not in columns or not any(columns.keys() >= set(names) for names in (_FACT_COLUMNS, _PAIR_COLUMNS)):
        raise InputError(
            f"{rows} has the columns {', '.join(columns) or 'none'}. Corrections need action, with head, relation and "
            "tail or with first and second, as `kgc audit` writes them."
        )
    vocabularies = {name: graph.relations if name == "relation" else graph.entities for name in _ID_COLUMNS}
    for name in columns.keys() & vocabularies.keys():
        restorer = IdRestorer(vocabularies[name], None, str(rows))
        columns[name] = restorer.restore_column(columns[name], columns.get(f"{name}_name"))
        restorer.check_restored()
    if "time" in columns:
        date_format = date_format or ("steps" if graph.full_graph.has_time_steps else None)
        times, error_message = parse_times(columns["time"], date_format, allow_periods=True)
        body.reject_rows(times.is_null(), error_message)
        columns["time"] = pa.chunked_array([list(map(format_time, times.to_pylist()))], pa.string())

    # A merged id is not redirected, so that a pair that was merged already is still two ids.
    merged_indices = {graph.entities.ids[index]: index for index in np.flatnonzero(~graph.entities.build_mask())}

    def parse_row(row: dict[str, str]) -> Correction:
        for name in row.keys() & vocabularies.keys():
            vocabulary = vocabularies[name]
            is_merged = name in _PAIR_COLUMNS and row[name] in merged_indices
            index = merged_indices[row[name]] if is_merged else vocabulary.resolve(row[name])
            row |= {name: vocabulary.ids[index], f"{name}_name": vocabulary.names[index]}
        row["action"] = row["action"].lower()
        if row.keys().isdisjoint(_PAIR_COLUMNS):
            return _validate_row(FactCorrection, row)
        return _validate_row(PairCorrection, row)

    is_decided = np.array([bool(action) for action in columns["action"].to_pylist()], bool)
    decided = {name: cells.filter(is_decided) for name, cells in columns.items()}
    return body[is_decided].resolve_values(parse_row, _list_rows(decided))


def _split_header(rows: Rows) -> tuple[dict[str, pa.ChunkedArray], Rows]:
    """Return the columns of `rows` by their lower-case names in its first row, and the rows below that."""
    body = rows[1:]
    return {name.lower(): body.get_column(index) for index, name in enumerate(rows.first_row)}, body


def _list_rows(columns: dict[str, pa.ChunkedArray]) -> list[dict[str, str]]:
    return [{name: cell for name, cell in row.items() if cell} for row in pa.table(columns).to_pylist()]


def _validate_row[T: BaseModel](cls: type[T], row: dict[str, Any]) -> T:
    try:
        return cls.model_validate(row)
    except ValidationError as error:
        raise QueryError(f"{format_validation_error(error)}. Correct that cell.") from None
