"""Pairs header files with their headerless data files, as Neo4j's admin import and GDS export write them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from kgc_ray.io.delimited import detect_separator, read_rows, read_text
from kgc_ray.io.files import DELIMITED_SUFFIXES, strip_compression_suffix
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.rows import Rows

_HEADER_STEM = re.compile(r"(?:(.*)[-_. ])?headers?|headers?[-_. ](.*)", re.IGNORECASE)
_DATA_SUFFIX = r"(?:[-_. ]?(?:part|shard|data|body)?[-_]?\d*)(?:[-_]\d+)?"
_GDS_NAME = re.compile(r"(nodes|relationships)_(.+)")
_GDS_COLUMNS = {"nodes": ":LABEL", "relationships": ":TYPE"}  # the column whose value is in the file's name
_MAX_HEADER_BYTES = 2**16  # a larger file is a table


@dataclass(frozen=True)
class HeaderFile:
    """A file whose only row names the columns of other files."""

    path: Path
    table_name: str  # the file's stem without "header"
    names: list[str]
    separator: str

    def read_data(self, path: Path, options: ReadOptions) -> Rows:
        """Return the rows of the data file `path` below this header, with the label or type in a GDS file name."""
        rows = read_rows(path, options.model_copy(update={"separator": self.separator}))
        rows, names = rows[int(rows.first_row == self.names) :], self.names
        rows.reject_rows(
            rows.cell_counts > len(names),
            f"this row has more cells than {self.path.name}. Quote any cell that holds a separator.",
        )
        match = _GDS_NAME.fullmatch(self.table_name)
        if match and any(name.endswith((":ID", ":START_ID")) for name in names) and len(rows):
            column = _GDS_COLUMNS[match[1]]
            if not any(name.endswith(column) for name in names):
                rows = rows.replace_columns({len(names): pa.chunked_array([pa.repeat(match[2], len(rows))])})
                names = [*names, column]
        return replace(rows.add_header(names), part=self.table_name)


def pair_header_files(paths: Collection[Path], options: ReadOptions) -> dict[Path, HeaderFile]:
    """Return the header file of each of `paths` that has one.

    `people_header.csv` is the header of `people.csv` and its shards, and `header.csv` that of the other delimited files
    in its directory.
    """
    stems = {
        path: path.name[: len(strip_compression_suffix(path).stem)]
        for path in paths
        if strip_compression_suffix(path).suffix in DELIMITED_SUFFIXES
    }
    headers = [header for path, stem in stems.items() if (header := _read_header_file(path, stem, options))]
    header_paths = {header.path for header in headers}
    return {
        path: header
        for header in sorted(headers, key=lambda header: len(header.table_name))  # the longest name takes precedence
        for path, stem in stems.items()
        if path not in header_paths
        and path.parent == header.path.parent
        and (not header.table_name or re.fullmatch(re.escape(header.table_name) + _DATA_SUFFIX, stem))
    }


def _read_header_file(path: Path, stem: str, options: ReadOptions) -> HeaderFile | None:
    if not (match := _HEADER_STEM.fullmatch(stem)) or path.stat().st_size > _MAX_HEADER_BYTES:
        return None
    rows = read_rows(path, options)
    separator = options.separator or detect_separator(read_text(path, options.encoding))
    return HeaderFile(path, match[1] or match[2] or "", rows.first_row, separator) if len(rows) == 1 else None
