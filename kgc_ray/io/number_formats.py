"""Parses numbers as spreadsheets of different locales write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A leading zero marks a code, such as 02134.
NUMBER_PATTERN = r"[+-]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"


def parse_numbers(cells: pa.ChunkedArray, decimal_mark: str = ".") -> np.ndarray:
    """Return each of `cells` as a finite number, or NaN. The other mark, a space or an apostrophe groups thousands."""
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():  # full-width digits and no-break spaces
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    separator = f"[{',' if decimal_mark == '.' else '.'} ']"
    is_grouped = pc.match_substring_regex(
        cells, rf"^[+-]?[1-9]\d{{0,2}}(?:{separator}\d{{3}})+(?:[{decimal_mark}]\d*)?$"
    )
    if pc.any(is_grouped).as_py():
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separator, ""), cells)
    if decimal_mark == ",":
        cells = pc.if_else(pc.match_substring(cells, "."), "", pc.replace_substring(cells, ",", "."))
    numbers = pc.if_else(pc.match_substring_regex(cells, f"^{NUMBER_PATTERN}$"), cells, "nan").cast(pa.float64())
    return np.where(np.isinf(numbers), np.nan, numbers)
