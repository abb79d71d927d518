"""A table of facts with its header, before its columns are chosen."""

import re
from dataclasses import dataclass
from functools import cached_property

from kgc_ray.io import columns
from kgc_ray.io.column_samples import TableSample
from kgc_ray.io.columns import Header, get_numbered_columns
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.rows import Rows

ENDS = ("head", "tail")
INTERVAL_STEMS = {"start": "end", "from": "to", "begin": "end", "since": "until"}
NON_RELATION_NAME = re.compile(r"|id|key|value|timeset|interval|description|.*(?:weight|score|degree|ids|readableid)")
HEADER_REMEDY = "If this row is a fact, add the header head, relation, tail above it."


@dataclass(frozen=True)
class FactTable:
    """A table of facts before its relation column is chosen. `header` is None unless it names the head and the tail."""

    rows: Rows  # from the header row on, if there is one
    header: Header | None
    options: ReadOptions

    @cached_property
    def body(self) -> Rows:
        """The data rows."""
        return self.header.body if self.header else self.rows[int(self.rows.is_headed) :]

    @cached_property
    def sample(self) -> TableSample:
        """A sample of `body`."""
        return TableSample(self.body)

    @property
    def names(self) -> list[str]:
        """The header's cells or, without a header, the columns' numbers from 1."""
        if self.header or self.rows.is_headed:
            return self.rows.first_row
        return [str(index + 1) for index in range(self.rows.cell_counts.max(initial=0))]

    @property
    def numbered(self) -> dict[str, int]:
        """The column index of each role that `options` selects by number."""
        return get_numbered_columns(self.options, columns.FACT_ALIASES)
