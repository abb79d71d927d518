"""Recovering ids that a spreadsheet converted to numbers, Booleans or dates."""

import re
from collections import defaultdict
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.progress import log

_SIGNIFICANT_DIGITS = 15  # that a spreadsheet keeps of a number
_MIN_SCIENTIFIC_DIGITS = 12  # an integer with at least this many digits is saved in scientific notation
_MAX_LISTED_IDS = 5  # in an error message

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_SAVED_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:[.,][0-9]+)?(?:[eE][-+][0-9]{2,3})?"  # never with a leading zero
_GROUPED_NUMBER = r"-?[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?"
_SCIENTIFIC = r"[1-9](?:[.,][0-9]+)?[eE]\+[0-9]{2,3}"
_NAMED_DATE = rf"(?:[0-9]{{1,2}}[-. ]*{_MONTH}|{_MONTH}[- ]?[0-9]{{1,2}})"
_FULL_DATE = r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}(?:[ t]00:00:00)?"
_BOOLEAN_OR_DATE = rf"(?i)true|false|{_NAMED_DATE}|{_FULL_DATE}|[0-9]{{1,2}}[-/][0-9]{{1,2}}"
_CONVERTED = rf"(?i){_SAVED_NUMBER}|{_GROUPED_NUMBER}|true|false|{_NAMED_DATE}|{_FULL_DATE}"

Candidates = dict[int, bool]  # vocabulary index: whether the conversion was lossless


class ConversionIndex:
    """Finds the strings of a column that a spreadsheet could have saved as a given cell."""

    def __init__(self, texts: pa.ChunkedArray) -> None:
        self._texts = texts.combine_chunks()

    def find_candidates(self, cell: str) -> Candidates:
        """Return the indices of those strings. `cell` must match `_CONVERTED`."""
        if re.fullmatch(_GROUPED_NUMBER, cell):
            return self._find_numbers(cell.replace(",", ""))
        if re.fullmatch(_SAVED_NUMBER, cell):
            return self._find_numbers(cell.replace(",", "."))
        # A full date also matches strings without a year, since a spreadsheet inserts the current one.
        is_lossless = not re.fullmatch(_FULL_DATE, cell.lower())
        keys = _compute_keys(cell)
        return {i: is_lossless for key in keys | {key[:2] for key in keys} for i in self._indices_by_key.get(key, ())}

    def _find_numbers(self, cell: str) -> Candidates:
        number, tolerance = Decimal(cell), Decimal(0)
        if re.fullmatch(_SCIENTIFIC, cell):
            tolerance = Decimal("0.5").scaleb(int(number.as_tuple().exponent))
        elif cell.isdigit() and len(cell) > _SIGNIFICANT_DIGITS >= len(cell.rstrip("0")):
            tolerance = Decimal(1).scaleb(len(cell) - _SIGNIFICANT_DIGITS)
        values, indices = self._sorted_numbers
        start, stop = (
            values.searchsorted(float(number - tolerance)),
            values.searchsorted(float(number + tolerance), "right"),
        )
        candidates = {}
        for index in indices[start:stop].tolist():
            text = self._texts[index].as_py()
            is_rounded = len(text) >= _MIN_SCIENTIFIC_DIGITS or "e" in text.lower()
            if (error := abs(Decimal(text) - number)) <= tolerance * is_rounded:
                candidates[index] = not error
        return candidates

    @cached_property
    def _sorted_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        indices = np.flatnonzero(_match_cells(self._texts, _NUMBER))
        values = np.asarray(pc.utf8_ltrim(self._texts.take(indices), "+").cast(pa.float64()))
        order = np.argsort(values)
        return values[order], indices[order]

    @cached_property
    def _indices_by_key(self) -> dict[tuple[int, ...], list[int]]:
        indices = defaultdict(list)
        for index in np.flatnonzero(_match_cells(self._texts, _BOOLEAN_OR_DATE)).tolist():
            for key in _compute_keys(self._texts[index].as_py()):
                indices[key].append(index)
        return indices


class IdRestorer:
    """Maps the converted cells of one input back to the ids of `vocabulary`.

    `listed_text` (id, name) has the ids that the user declares, and `source` names the input in messages.
    """

    def __init__(self, vocabulary: Vocabulary, listed_text: pa.Table | None, source: str) -> None:
        self._vocabulary = vocabulary
        self._source = source
        self._ids, self._names = (ConversionIndex(vocabulary.table[column]) for column in ("id", "name"))
        listed = listed_text.filter(_match_cells(listed_text["id"], _CONVERTED)).to_pylist() if listed_text else []
        self._listed_names = {row["id"]: row["name"] for row in listed}
        self._restored: dict[str, str] = {}
        self._colliding: dict[str, Candidates] = {}  # cells that are ids, and also conversions of other ids

    def restore_column(self, cells: pa.ChunkedArray, names: pa.ChunkedArray | None = None) -> pa.ChunkedArray:
        """Return `cells` with the original ids. `names` has each row's name, which selects among candidates."""
        rows = np.flatnonzero(_match_cells(cells, _CONVERTED))
        if not len(rows):
            return cells
        row_names = [""] * len(rows) if names is None else names.take(rows).to_pylist()
        pairs = list(zip(cells.take(rows).to_pylist(), row_names, strict=True))
        id_of = {pair: self._restore_cell(*pair) for pair in dict.fromkeys(pairs)}
        self._restored |= {cell: id_ for (cell, _), id_ in id_of.items() if id_ != cell}
        restored = np.array(cells.to_pylist(), object)
        restored[rows] = [id_of[pair] for pair in pairs]
        return pa.chunked_array([pa.array(restored, pa.string())])

    def check_restored(self) -> None:
        """Log the restored ids. If there are any, a cell that could be either of two ids is an `InputError`."""
        if not self._restored:
            return
        for cell, candidates in self._colliding.items():
            raise self._make_error(cell, candidates)
        cell, id_ = next(iter(self._restored.items()))
        log.warning(
            f"{self._source}: matched {len(self._restored):,} {self._vocabulary.kind} id(s) that a spreadsheet "
            f"converted, such as {cell!r} to {id_!r}. To add one as new, list it in {self._vocabulary.text_source}."
        )

    def _restore_cell(self, cell: str, name: str) -> str:
        ids, names = self._vocabulary.ids, self._vocabulary.names
        candidates = self._ids.find_candidates(cell)
        is_id = any(ids[index] == cell for index in candidates)
        if is_id and len(candidates) == 1:
            return cell
        name = self._listed_names.get(cell, name)
        name = "" if name == cell else name  # the default name is the id, and is converted with it
        if len(confirmed := [index for index in candidates if names[index] == name]) == 1:
            return ids[confirmed[0]]
        if cell in self._listed_names:
            if candidates and not is_id:
                log.warning(f"{self._source}: adding {cell!r} as a new id, beside {ids[next(iter(candidates))]!r}.")
            return cell
        if is_id:
            self._colliding[cell] = candidates
            return cell
        if not name:  # the cell itself may be a name
            exact = {index: True for index in self._vocabulary.find_by_name(cell) if names[index] == cell}
            candidates = (exact or self._names.find_candidates(cell)) | candidates
            if exact and candidates.keys() == exact.keys():
                return cell
        if not candidates and not re.fullmatch(_SCIENTIFIC, cell):
            return cell
        if len(candidates) == 1 and all(candidates.values()) and not name:
            return ids[next(iter(candidates))]
        raise self._make_error(cell, candidates)

    def _make_error(self, cell: str, candidates: Candidates) -> InputError:
        vocabulary = self._vocabulary
        listed = [f"{vocabulary.ids[i]!r} ({vocabulary.names[i]})" for i in sorted(candidates)[:_MAX_LISTED_IDS]]
        return InputError(
            f"{self._source}: {cell!r} looks like a spreadsheet's conversion of the {vocabulary.kind} id "
            f"{' or '.join(listed) or 'that was in that cell'}. Write the original id and import the column as text, "
            f"or list {cell!r} in {vocabulary.text_source} if it is meant as written."
        )


def _match_cells(cells: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})$"), bool)


def _compute_keys(text: str) -> set[tuple[int, ...]]:
    """Return each interpretation of a Boolean as (value,), or of a date as (month, day) or (month, day, year % 100)."""
    text = text.lower()
    if text in ("true", "false"):
        return {(text == "true",)}
    numbers = [int(digits) for digits in re.findall("[0-9]+", text)]
    if month := re.search("[a-z]{3}", text):
        return {(_MONTHS.index(month[0]) + 1, numbers[0])}
    if re.match("[0-9]{4}", text):
        return {(numbers[1], numbers[2], numbers[0] % 100)}
    year = [number % 100 for number in numbers[2:3]]
    return {(numbers[0], numbers[1], *year), (numbers[1], numbers[0], *year)}
