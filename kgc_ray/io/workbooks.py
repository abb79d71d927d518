"""Reads Excel and OpenDocument workbooks through calamine."""

import io
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import python_calamine as calamine

from kgc_ray.errors import InputError
from kgc_ray.io.columns import FACT_ALIASES, TEXT_ALIASES, normalize_column_name
from kgc_ray.io.delimited import read_bytes
from kgc_ray.io.options import MAX_IN_MEMORY_BYTES, ReadOptions
from kgc_ray.io.records import format_cell
from kgc_ray.io.roles import infer_role
from kgc_ray.io.rows import Rows
from kgc_ray.memory import get_allocatable_bytes
from kgc_ray.progress import log

_BATCH_CELLS = 2**16  # maximum cells held as Python objects
_NOTES_SHEET = re.compile(r"readme|notes|about|info|instructions|metadata|licen[cs]e|changelog")
# Parses the workbook on standard input within an address space of argv[1] bytes: the sheets argv[2:], or all of them.
_TRIAL_SCRIPT = """
import io, resource, sys, python_calamine
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]),) * 2)
book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
for name in sys.argv[2:] or book.sheet_names:
    book.get_sheet_by_name(name, load_merged_cells=False)
"""


def read_workbook(path: Path, options: ReadOptions) -> list[Rows]:
    """Return a table for each sheet of `path` that has more than notes, or only for `options.sheet`."""
    content = b"".join(read_bytes(path, MAX_IN_MEMORY_BYTES))
    selected_names = [options.sheet] if options.sheet else []
    _check_parser_memory(path, content, selected_names)
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        if options.sheet and options.sheet not in book.sheet_names:
            raise InputError(f"{path} has no sheet {options.sheet!r}. It has: {', '.join(book.sheet_names)}.")
        tables = [
            _convert_sheet(path, book.get_sheet_by_name(name, load_merged_cells=False))
            for name in selected_names or book.sheet_names
        ]
    except calamine.CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}. Save it again as .xlsx or .csv.") from None
    tables = [rows for rows in tables if len(rows)]
    notes = list(filter(_is_notes, tables))
    if 0 < len(notes) < len(tables):
        log.warning(f"{path}: these sheets are taken for notes, and are not read: {', '.join(r.part for r in notes)}.")
        return [rows for rows in tables if rows not in notes]
    return tables


def _check_parser_memory(path: Path, content: bytes, sheet_names: list[str]) -> None:
    """Raise `InputError` if calamine runs out of memory on the workbook `content`, which a child process tries.

    calamine allocates the rectangle that encloses a sheet's values, and aborts its process if that fails.
    """
    if sys.platform != "linux":
        return
    command = [sys.executable, "-P", "-c", _TRIAL_SCRIPT, str(get_allocatable_bytes()), *sheet_names]
    if subprocess.run(command, input=content, capture_output=True, check=False).returncode < 0:  # ended by a signal
        raise InputError(
            f"{path} does not fit in memory. Delete any value far to the right of or below a sheet's table, or save "
            "the sheets as .csv files in one directory."
        )


def _is_notes(rows: Rows) -> bool:
    """Return whether the sheet `rows` is named as notes or has one column, and has no header of ids or facts."""
    if infer_role(rows.part) or {*TEXT_ALIASES["id"], *FACT_ALIASES["head"]} & set(
        map(normalize_column_name, rows.first_row)
    ):
        return False
    return bool(_NOTES_SHEET.fullmatch(normalize_column_name(rows.part)) or rows.cell_counts.max() == 1)


def _convert_sheet(path: Path, sheet: Any) -> Rows:
    """Return the rows of the calamine `sheet`, from its first column that has a value."""
    if sheet.start is None:
        return Rows.from_blocks(path, [])
    numbered_rows, blocks = (
        ((number, row) for number, row in enumerate(sheet.iter_rows(), 1) if row.count("") < len(row)),
        [],
    )
    while batch := list(islice(numbered_rows, max(_BATCH_CELLS // sheet.width, 1))):
        cells = [list(map(format_cell, row[-sheet.width :])) for _, row in batch]
        rows = Rows.from_lists(path, cells, [line_number for line_number, _ in batch])
        blocks.append((rows.cells.chunk(0), rows.lines))
    return Rows.from_blocks(path, blocks, part=sheet.name, unit="row")
