"""Rewrites fact tables whose cells need context: indices of id maps, start and end dates, and integer time steps."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.graph.facts import NO_TIME
from kgc_ray.io.columns import FACT_ALIASES, Header, get_numbered_columns
from kgc_ray.io.dates import STEP_PREFIX, detect_date_format, parse_times
from kgc_ray.io.directories.id_maps import IdMap
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.rows import Rows
from kgc_ray.io.tables import is_integer

_DEFAULT_ORDER = ("head", "relation", "tail")
_ORDERS = (_DEFAULT_ORDER, ("head", "tail", "relation"), ("relation", "head", "tail"))
_MAP_KINDS = {"head": "entity", "relation": "relation", "tail": "entity"}
_TIME_INDEX, _END_INDEX = 3, 4  # of the cells after the triple in a headerless row
_SAMPLE_ROWS = 1_000  # maximum rows from which the kind of a column is detected
_LABELS = pa.array(["", "0", "1", "-1"])  # a fourth column of only these holds verdicts
_TIME_MODIFIERS = pa.array(["", "occursSince", "occursUntil", "<occursSince>", "<occursUntil>"])  # as in YAGO
_PADDING_VALUES = ("0", "-1")


@dataclass
class FactLayout:
    """The layout that the fact tables of one directory share. The first table, the training split, determines it."""

    options: ReadOptions
    map_paths: dict[str, Path]  # by kind: "entity" or "relation"
    _order: tuple[str, ...] | None = None
    _indexed_kinds: set[str] | None = None  # the kinds whose cells are indices, not names
    _has_steps: bool | None = None

    def apply(self, rows: Rows) -> Rows:
        """Return the fact table `rows` with names for its indices, and with a header if its columns are now known."""
        if not len(rows):
            return rows
        header = Header.find(rows, FACT_ALIASES, self.options)
        numbered = get_numbered_columns(self.options, FACT_ALIASES)
        if header.indices.keys() >= {"head", "tail"}:
            body = header.rows[1:]
            resolved = self._resolve_indices(body, header.indices | numbered)
            return rows if resolved is body else resolved.add_header(header.rows.first_row)
        if rows.is_headed:
            return rows
        if self.map_paths and rows.first_row == [str(len(rows) - 1)]:  # a row count
            rows = rows[1:]
        if numbered or self.options.columns.get("relation") == "none":
            indices = {"head": 0, "tail": 1} if self.options.columns.get("relation") == "none" else {}
            indices = indices or {role: index for index, role in enumerate(_DEFAULT_ORDER)}
            return self._resolve_indices(rows, indices | numbered)
        if not len(rows) or rows.cell_counts.max() < len(_DEFAULT_ORDER):
            return self._resolve_indices(rows, {"head": 0, "tail": 1})
        has_integer_ids = bool(is_integer(rows[:_SAMPLE_ROWS].get_column(0)).all())
        order = self._order = self._order or self._detect_order(rows)
        rows = self._resolve_indices(rows, {role: index for index, role in enumerate(order)})
        if order != _DEFAULT_ORDER:
            rows = rows.replace_columns(
                {_DEFAULT_ORDER.index(role): rows.get_column(index) for index, role in enumerate(order)}
            )
        rows, time_names = self._resolve_times(rows, has_integer_ids=has_integer_ids)
        if time_names or (self._indexed_kinds and rows.cell_counts.max() == len(order)):
            return rows.add_header([*_DEFAULT_ORDER, *time_names])
        return rows

    @cached_property
    def _maps(self) -> dict[str, IdMap | InputError]:
        """Each map by kind, or the error from reading it, which matters only if the facts have indices."""
        maps: dict[str, IdMap | InputError] = {}
        for kind, path in self.map_paths.items():
            try:
                maps[kind] = IdMap.from_file(path, self.options.encoding)
            except InputError as error:
                maps[kind] = error
        return maps

    def _detect_order(self, rows: Rows) -> tuple[str, ...]:
        """Return the first of `_ORDERS` in which the maps have every cell of `rows`, or else the default order."""

        def is_covered(role: str, column_index: int) -> bool:
            id_map, cells = self._maps.get(_MAP_KINDS[role]), rows.get_column(column_index)
            return not isinstance(id_map, IdMap) or id_map.has_names(cells) or id_map.has_indices(cells)

        orders = _ORDERS if "relation" in self._maps else ()
        return next((order for order in orders if all(map(is_covered, order, range(len(order))))), _DEFAULT_ORDER)

    def _resolve_indices(self, body: Rows, column_indices: dict[str, int]) -> Rows:
        """Return `body` with names in place of indices, or `body` itself if it has no indices."""
        kinds = {
            column_indices[role]: kind
            for role, kind in _MAP_KINDS.items()
            if role in column_indices and kind in self.map_paths
        }
        if not (kinds and len(body)):
            return body
        if self._indexed_kinds is None:
            self._indexed_kinds = {
                kind for index, kind in kinds.items() if self._holds_indices(body.get_column(index), kind)
            }
        columns = {}
        for index, kind in kinds.items():
            if kind in self._indexed_kinds:
                if isinstance(id_map := self._maps[kind], InputError):
                    raise id_map
                cells = body.get_column(index)
                if id_map.has_indices(cells) or not id_map.has_names(cells):  # a later file may use the names
                    columns[index] = id_map.resolve_column(body, index)
        return body.replace_columns(columns) if columns else body

    def _holds_indices(self, cells: pa.ChunkedArray, kind: str) -> bool:
        if is_integer(cells[:_SAMPLE_ROWS]).mean() <= 0.5:
            return False
        id_map = self._maps[kind]
        return not (isinstance(id_map, IdMap) and id_map.has_names(cells))

    def _resolve_times(self, rows: Rows, *, has_integer_ids: bool) -> tuple[Rows, list[str]]:
        """Return `rows` with each row's time in its fourth cell, and the names of the columns after the triple.

        There are no names unless those columns are time steps, with or without padding, or the bounds of an interval.
        """
        cell_count, date_format = rows.cell_counts.max(), self.options.date_format
        if cell_count not in (_TIME_INDEX + 1, _END_INDEX + 1) or self.options.columns.keys() & {"time", "verdict"}:
            return rows, []
        starts, ends = rows.get_column(_TIME_INDEX), rows.get_column(_END_INDEX)
        if cell_count > _END_INDEX and pc.all(pc.is_in(starts, _TIME_MODIFIERS)).as_py():
            return rows.replace_columns({_TIME_INDEX: ends, _END_INDEX: starts}), ["time", "time modifier"]
        is_padded = pc.count_distinct(ends).as_py() == 1 and ends[0].as_py() in _PADDING_VALUES
        names = ["time", "padding" if is_padded else "end time"][: cell_count - _TIME_INDEX]
        if self._has_steps is None:
            is_step_layout = (is_padded and has_integer_ids) or (
                (is_padded or self._indexed_kinds) and not pc.all(pc.is_in(starts, _LABELS)).as_py()
            )
            self._has_steps = bool(is_step_layout and not date_format and detect_date_format(starts))
        if self._has_steps:
            steps = pc.if_else(pc.equal(starts, ""), "", pc.binary_join_element_wise(STEP_PREFIX, starts, ""))
            return rows.replace_columns({_TIME_INDEX: steps}), names
        if cell_count == _TIME_INDEX + 1:
            return rows, []
        if is_padded and (date_format or has_integer_ids):
            return rows, names
        sample_times = [
            parse_times(cells[:_SAMPLE_ROWS], date_format, allow_periods=True)[0] for cells in (starts, ends)
        ]
        if any(times.null_count * 2 > len(times) for times in sample_times):
            return rows, []
        is_start_unknown = pc.equal(parse_times(starts, date_format, allow_periods=True)[0], NO_TIME).fill_null(False)
        return rows.replace_columns({_TIME_INDEX: pc.if_else(is_start_unknown, ends, starts)}), names
