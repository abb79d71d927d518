"""Reads id maps: the files that name the integer indices in the facts of LibKGE, PyKEEN, RE-Net and similar layouts."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.io.delimited import read_rows
from kgc_ray.io.files import DELIMITED_SUFFIXES, strip_compression_suffix
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.records import parse_json
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import is_integer

_KIND = r"(?P<kind>entity|entities|ents?|nodes?|relations?|rels?)"
_INDEX = r"(?:ids?|idx|index)"
_TO = r"(?:2|[-_]to[-_]|_2_)"
_NAME_FIRST_STEM = re.compile(_KIND + _TO + _INDEX)
_INDEX_FIRST_STEM = re.compile(_INDEX + _TO + _KIND)
# Also the name of ordinary tables of text, so a map only beside a training file or with a suffix of `_MAP_SUFFIXES`.
_AMBIGUOUS_STEM = re.compile(rf"{_KIND}(?:[-_](?:{_INDEX}|(?:id[-_]?)?map(?:ping)?|dict))?")
_MAP_SUFFIXES = (".del", ".dict")


def infer_map_kind(path: Path, *, has_training_file: bool) -> str | None:
    """Return "entity" or "relation" if the name of `path` is that of an id map, and otherwise None."""
    name = strip_compression_suffix(path)
    if name.suffix not in (*DELIMITED_SUFFIXES, *_MAP_SUFFIXES, ".json", ""):
        return None
    match = _NAME_FIRST_STEM.fullmatch(name.stem) or _INDEX_FIRST_STEM.fullmatch(name.stem)
    if not match and (match := _AMBIGUOUS_STEM.fullmatch(name.stem)):
        is_map = name.suffix in _MAP_SUFFIXES or (has_training_file and match["kind"] != name.stem)
        match = match if is_map else None
    return match and ("relation" if match["kind"].startswith("rel") else "entity")


@dataclass(frozen=True)
class IdMap:
    """The entities or relations of one id map."""

    path: Path
    indices: pa.Array  # strings
    names: pa.Array

    @classmethod
    def from_file(cls, path: Path, encoding: str) -> "IdMap":
        """Read the map at `path`: rows or a JSON object of an index and a name, in either order.

        A header or a row count in the first row is skipped.
        """
        rows = _read_pairs(path, encoding)
        has_row_count = len(rows.first_row) == 1 and rows.first_row[0].isdigit()
        has_header = not any(cell.isdigit() for cell in rows.first_row)
        stem = strip_compression_suffix(path).stem
        is_name_first = bool(_NAME_FIRST_STEM.fullmatch(stem)) and rows.first_row[:1] != ["id"]
        rows = rows[int(has_row_count or has_header) :]
        cells = [rows.get_column(0), rows.get_column(1)]
        if rows.cell_counts.max(initial=0) == 1:  # separated by spaces
            pattern = r"^(.*?)\s+(\d+)$" if is_name_first else r"^(\S+)\s+(.*)$"
            cells = [pc.replace_substring_regex(cells[0], pattern, group) for group in (r"\1", r"\2")]
        # Names may be integers too, as in WN18RR, but they are not the consecutive ones.
        indices, names = max(
            (cells[::-1], cells) if is_name_first else (cells, cells[::-1]),
            key=lambda pair: (is_integer(pair[0]).sum(), _is_consecutive(pair[0])),
        )
        rows.reject_rows(
            ~is_integer(indices) | np.asarray(pc.equal(names, ""), bool),
            "a row of an id map needs an integer and a name. Complete the row or remove it.",
        )
        first_names = names.take(pc.index_in(indices, indices))
        rows.reject_rows(pc.not_equal(names, first_names), "an earlier row gives this index another name. Keep one.")
        # Two indices with one name are two entities.
        is_repeated = pc.not_equal(indices, indices.take(pc.index_in(names, names)))
        names = pc.if_else(is_repeated, pc.binary_join_element_wise(names, " (", indices, ")", ""), names)
        return cls(path, indices.combine_chunks(), names.combine_chunks())

    def has_names(self, cells: pa.ChunkedArray) -> bool:
        """Return whether every one of `cells` is a name in this map."""
        return bool(pc.all(pc.is_in(pc.unique(cells), self.names)).as_py())

    def has_indices(self, cells: pa.ChunkedArray) -> bool:
        """Return whether every one of `cells` is an index in this map."""
        return bool(pc.all(pc.is_in(pc.unique(cells), self.indices)).as_py())

    def resolve_column(self, rows: Rows, column_index: int) -> pa.ChunkedArray:
        """Return the name of each index in a column of `rows`. An index that the map lacks is an `InputError`."""
        names = self.names.take(pc.index_in(rows.get_column(column_index), self.indices))
        rows.reject_rows(
            names.is_null(), f"cell {column_index + 1} is not an index in {self.path.name}. Add it to that file."
        )
        return names


def _is_consecutive(cells: pa.ChunkedArray) -> bool:
    """Return whether every one of `cells` is an integer from 0 to their count."""
    return bool(pc.all(pc.is_in(cells, pa.array(np.arange(len(cells) + 1)).cast(pa.string()))).as_py())


def _read_pairs(path: Path, encoding: str) -> Rows:
    if strip_compression_suffix(path).suffix not in (".json", ""):
        return read_rows(path, ReadOptions(encoding=encoding))
    if not isinstance(content := parse_json(path), dict):
        raise InputError(f"{path} must hold one JSON object of names and their indices.")
    pairs = [[key, str(value)] for key, value in content.items()]
    return Rows.from_lists(path, pairs, range(1, len(pairs) + 1), unit="item")
