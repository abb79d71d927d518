"""Samples the values of a table's columns, against which a choice of columns is checked."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kgc_ray.io.rows import Rows

_MAX_SAMPLE_ROWS = 5_000  # rows of one table whose values are examined
_MIN_COUNTED_ROWS = 20  # below this, the fraction of distinct values in a column is uninformative
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(?:[-+]?[\d#]{3,4}[-/.][\d#]{1,2}[-/.][\d#]{1,2}|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|(?:19|20)\d\d-(?:0\d|1[0-2])|(?:\d\d?[- ])?{_MONTH}[- ](?:\d\d?\w*,? )?\d{{4}})(?:[T ]\d\d?:.*)?"
)
_YEAR = re.compile(r"1\d{3}|20\d\d")
_INTEGER = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class ColumnSample:
    """The cells of one column in the sampled rows."""

    cells: list[str]

    @cached_property
    def values(self) -> frozenset[str]:
        """The distinct nonempty cells."""
        return frozenset(self.cells) - {""}

    @property
    def is_complete(self) -> bool:
        """Whether no cell is empty."""
        return all(self.cells)

    @property
    def is_dates(self) -> bool:
        """Whether most values are written as dates. The others may be placeholders, such as "present"."""
        return 2 * sum(bool(_DATE.fullmatch(value)) for value in self.values) > len(self.values)

    @property
    def is_years(self) -> bool:
        """Whether every value is a year from 1000 to 2099."""
        return self._matches(_YEAR)

    @property
    def is_integers(self) -> bool:
        """Whether every value is an integer."""
        return self._matches(_INTEGER)

    @property
    def is_numbers(self) -> bool:
        """Whether every value is a number."""
        return self._matches(_NUMBER)

    @property
    def is_mostly_distinct(self) -> bool:
        """Whether there are enough cells to tell, and over half of them are distinct, as ids are."""
        return len(self.cells) >= _MIN_COUNTED_ROWS and 2 * len(self.values) > len(self.cells)

    def compute_overlap(self, other: "ColumnSample") -> float:
        """Return the Jaccard similarity of this column's values and those of `other`."""
        return len(self.values & other.values) / max(len(self.values | other.values), 1)

    def _matches(self, pattern: re.Pattern[str]) -> bool:
        return bool(self.values) and all(map(pattern.fullmatch, self.values))


class TableSample:
    """Evenly spaced rows of a table. Indexing it by a column index returns that column's `ColumnSample`."""

    def __init__(self, rows: Rows) -> None:
        if len(rows) > _MAX_SAMPLE_ROWS:
            is_sampled = np.zeros(len(rows), bool)
            is_sampled[np.linspace(0, len(rows) - 1, _MAX_SAMPLE_ROWS).astype(np.int64)] = True
            rows = rows[is_sampled]
        self.rows = rows
        self._columns: dict[int, ColumnSample] = {}

    def __getitem__(self, index: int) -> ColumnSample:
        if index not in self._columns:
            self._columns[index] = ColumnSample(self.rows.get_column(index).to_pylist())
        return self._columns[index]
