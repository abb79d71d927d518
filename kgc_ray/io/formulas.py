"""Escapes cells with a leading apostrophe, so that a spreadsheet does not evaluate them as formulas."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = re.compile(r"'*(?![-+][\d.]+$)[-+=@\t\r]")


def escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with an apostrophe if it is a string that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formulas(cells: pa.Array) -> pa.Array:
    """Return the strings `cells` without the apostrophes that `escape_formula` added."""
    has_apostrophe = pc.starts_with(cells, "'")
    unescaped = [cell[1:] if _FORMULA.match(cell) else cell for cell in cells.filter(has_apostrophe).to_pylist()]
    return pc.replace_with_mask(cells, has_apostrophe, pa.array(unescaped, pa.string())) if unescaped else cells
