"""Rows of text cells: the intermediate representation of every input format."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError, QueryError
from kgc_ray.io.options import MAX_CELL_BYTES
from kgc_ray.memory import get_allocatable_bytes

T = TypeVar("T")
_ROW_TYPE = pa.list_(pa.string())
_BATCH_SIZE = 2**17  # maximum table rows converted at a time
_MAX_QUOTED_CHARACTERS = 120  # of a row in an error message
_INDEXING_BYTES_PER_ROW = 110  # measured peak memory of indexing and splitting one fact


@dataclass(frozen=True, eq=False)
class Rows:
    """The nonempty rows of one table, as trimmed strings with their line numbers."""

    path: Path
    cells: pa.ChunkedArray  # a list for each row, without trailing empty cells
    lines: np.ndarray  # [rows], from 1; 0 for a header that has no line of its own
    part: str = ""  # the sheet or section name, in a file with several tables
    unit: str = "line"  # what error messages call a row: "line", "row" or "item"
    is_headed: bool = False  # the format guarantees that the first row is a header
    skipped_rows: Counter[str] = field(default_factory=Counter)  # counts of skipped rows, by reason

    @classmethod
    def from_blocks(cls, path: Path, blocks: Sequence[tuple[pa.ListArray, np.ndarray]], **fields: Any) -> "Rows":
        """Concatenate `blocks`, each a result of `trim_cells`. `fields` are the optional fields of `Rows`."""
        cells = pa.chunked_array([cells for cells, _ in blocks], _ROW_TYPE)
        return cls(path, cells, np.concatenate([np.zeros(0, np.int32), *(lines for _, lines in blocks)]), **fields)

    @classmethod
    def from_lists(cls, path: Path, lists: Sequence[Sequence[str]], lines: Sequence[int], **fields: Any) -> "Rows":
        """Build rows from `lists` of cells and their line numbers `lines`."""
        try:
            cells = pa.array(lists, _ROW_TYPE)
        except UnicodeError:
            raise InputError(f"{path} holds text that is not valid Unicode, such as half an emoji. Fix it.") from None
        return cls.from_blocks(path, [trim_cells(path, cells, np.array(lines, np.int32))], **fields)

    @classmethod
    def from_table(cls, path: Path, table: pa.Table, **fields: Any) -> "Rows":
        """Convert the Arrow `table` to text. Its column names become a header, unless all of them are numbers."""
        rows = cls.from_columns(path, table, np.arange(1, len(table) + 1, dtype=np.int32), unit="row", **fields)
        return rows if all(name.isdigit() for name in table.column_names) else rows.add_header(table.column_names)

    @classmethod
    def from_columns(cls, path: Path, table: pa.Table, lines: np.ndarray, **fields: Any) -> "Rows":
        """Convert the columns of `table` to rows of text with the line numbers `lines` [rows], and no header."""
        blocks = []
        row_count = 0
        for batch in table.to_batches(_BATCH_SIZE) if table.num_columns else ():
            row_major_order = np.arange(len(batch) * batch.num_columns).reshape(batch.num_columns, -1).T.ravel()
            values = pa.concat_arrays([_cast_to_text(column) for column in batch.columns]).take(row_major_order)
            cells = pa.ListArray.from_arrays(np.arange(len(batch) + 1, dtype=np.int32) * batch.num_columns, values)
            blocks.append(trim_cells(path, cells, lines[row_count : row_count + len(batch)]))
            row_count += len(batch)
        return cls.from_blocks(path, blocks, **fields)

    def add_header(self, names: Sequence[str]) -> "Rows":
        """Return these rows below a header of the column names `names`."""
        header, lines = trim_cells(self.path, pa.array([names], _ROW_TYPE), np.zeros(1, np.int32))
        cells = pa.chunked_array([header, *self.cells.chunks], _ROW_TYPE)
        return replace(self, cells=cells, lines=np.concatenate([lines, self.lines]), is_headed=True)

    def replace_columns(self, columns: dict[int, pa.ChunkedArray]) -> "Rows":
        """Return these rows with the cells at each index of `columns` replaced by its strings, one per row."""
        column_count = max(self.cell_counts.max(initial=0), max(columns) + 1)
        table = pa.table(
            {
                str(index): columns[index] if index in columns else self.get_column(index)
                for index in range(column_count)
            }
        )
        rows = Rows.from_columns(self.path, table, self.lines)
        return replace(self, cells=rows.cells, lines=rows.lines)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        """Return the rows that a slice or a Boolean mask selects."""
        cells = self.cells[rows] if isinstance(rows, slice) else self.cells.filter(rows)
        return replace(self, cells=cells, lines=self.lines[rows])

    def __str__(self) -> str:
        return f"{self.path}, {self.part}" if self.part else str(self.path)

    @property
    def first_row(self) -> list[str]:
        """The cells of the first row; empty if there are no rows."""
        return list(self.cells[0].as_py()) if len(self) else []

    @cached_property
    def cell_counts(self) -> np.ndarray:
        """The number of cells in each row, shape [rows]."""
        return np.asarray(pc.list_value_length(self.cells), np.int32)

    def get_column(self, index: int | None) -> pa.ChunkedArray:
        """Return each row's cell at `index`: an empty string if the row is shorter or `index` is None."""
        if index is None:
            return pa.chunked_array([pa.repeat("", len(self))])
        chunks = []
        for chunk in self.cells.chunks:
            offsets = np.asarray(chunk.offsets)
            chunks.append(
                chunk.values.take(pa.array(offsets[:-1] + index, mask=np.diff(offsets) <= index)).fill_null("")
            )
        return pa.chunked_array(chunks, pa.string())

    def reject_rows(self, is_invalid: np.ndarray | pa.ChunkedArray, problem: str) -> None:
        """If the mask `is_invalid` [rows] selects any row, raise an `InputError` with the first one and `problem`."""
        rows = np.flatnonzero(np.asarray(is_invalid))
        if len(rows):
            quoted_row = " ".join(" | ".join(self.cells[rows[0]].as_py())[:_MAX_QUOTED_CHARACTERS].split())
            more_rows = f" ({len(rows) - 1:,} more rows are like it.)" if len(rows) > 1 else ""
            location = f"{self.unit} {self.lines[rows[0]]}" if self.lines[rows[0]] else "header"
            raise InputError(f"{self}, {location} ({quoted_row}): {problem}{more_rows}")

    def resolve_values(self, resolve: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
        """Return `resolve` of each of `values`, one per row.

        A `QueryError` becomes an `InputError` with the row's line.
        """
        results = []
        for index, value in enumerate(values):
            try:
                results.append(resolve(value))
            except QueryError as error:
                self.reject_rows(np.arange(len(self)) == index, str(error))
        return results


def check_memory(source: Path, row_count: int, cell_bytes: int) -> None:
    """Raise `InputError` unless memory suffices to copy `cell_bytes` and to index `row_count` rows of `source`.

    A container's limit kills the process without a `MemoryError`, so readers check before they reach it.
    """
    if cell_bytes + row_count * _INDEXING_BYTES_PER_ROW > get_allocatable_bytes():
        raise InputError(
            f"{source} does not fit in memory: its first {row_count:,} rows need more than this process may use. "
            "Raise the memory limit, or remove rows or unused columns."
        )


def require_memory(path: Path, estimated_bytes: int, remedy: str) -> None:
    """Raise `InputError` with `remedy` unless this process can allocate `estimated_bytes` to parse `path`."""
    if estimated_bytes > (available_bytes := get_allocatable_bytes()):
        raise InputError(
            f"{path} does not fit in memory: parsing it takes about {estimated_bytes / 2**30:.1f} GiB, and "
            f"{available_bytes / 2**30:.1f} GiB are available. {remedy}"
        )


def trim_cells(path: Path, cells: pa.ListArray, lines: np.ndarray) -> tuple[pa.ListArray, np.ndarray]:
    """Return `cells` and their line numbers `lines` without surrounding spaces, trailing empty cells and empty rows."""
    values, offsets = pc.utf8_trim_whitespace(cells.values), np.asarray(cells.offsets)
    sizes, cell_counts = np.asarray(pc.binary_length(values)), np.diff(offsets)
    if sizes.max(initial=0) > MAX_CELL_BYTES:
        line = lines[np.searchsorted(offsets, sizes.argmax(), side="right") - 1]
        raise InputError(f"{path}, line {line}: a cell is over the limit of {MAX_CELL_BYTES:,} bytes. Shorten it.")
    if not sizes.all():
        row_indices = np.repeat(np.arange(len(cells)), cell_counts)
        column_indices = (np.arange(len(values)) - offsets[row_indices]).astype(np.int32)
        cell_counts = np.zeros_like(cell_counts)
        np.maximum.at(cell_counts, row_indices[sizes > 0], column_indices[sizes > 0] + 1)
        values = values.filter(column_indices < cell_counts[row_indices])
    new_offsets = np.append(0, np.cumsum(cell_counts[cell_counts > 0])).astype(np.int32)
    return pa.ListArray.from_arrays(new_offsets, values), lines[cell_counts > 0]


def _cast_to_text(column: pa.Array) -> pa.Array:
    """Return `column` as strings. Lists are joined by semicolons, and types with no text form give empty strings."""
    try:
        if isinstance(column, pa.DictionaryArray):
            return _cast_to_text(column.dictionary).take(column.indices).fill_null("")
        if isinstance(column, pa.ListArray | pa.LargeListArray) and not pa.types.is_floating(column.type.value_type):
            return pc.binary_join(column.cast(_ROW_TYPE), ";").fill_null("")
        if pa.types.is_floating(column.type):  # pandas stores integers as floats if any value is missing
            numbers = column.cast(pa.float64())
            is_integer = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less_equal(pc.abs(numbers), 2**53))
            integers = pc.if_else(is_integer, numbers, None).cast(pa.int64()).cast(pa.string())
            return pc.coalesce(integers, pc.if_else(pc.is_nan(column), None, column).cast(pa.string()), "")
        return column.cast(pa.string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.repeat("", len(column))
