"""Columns that mark a row of a fact table as true, false or undecided."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.io.columns import (
    Header,
    find_named_column,
    find_reserved_columns,
    get_numbered_columns,
    normalize_column_name,
)
from kgc_ray.io.fact_columns.choice import list_relation_columns
from kgc_ray.io.fact_columns.table import ENDS, FactTable
from kgc_ray.io.rows import Rows

REJECTED, UNDECIDED, ACCEPTED = -1, 0, 1  # ordered, so that the minimum over several columns is the row's verdict
_UNRECOGNIZED = 2  # marks a cell that is no verdict
_HEADERLESS_INDEX = 3  # of the label in a headerless triple-classification file


def _map_words(verdict: int, words: str) -> dict[str, int]:
    return dict.fromkeys(words.split(), verdict)


# A negating column inverts these. The translations are those of localized spreadsheets.
_BOOLEANS = _map_words(ACCEPTED, "1 +1 true t yes y wahr vrai verdadero vero verdadeiro") | _map_words(
    REJECTED, "0 -1 false f no n falsch faux falso"
)
_WORDS = (
    _map_words(ACCEPTED, "accepted accept approved approve confirmed correct valid keep ok positive pos ✓ ✔")
    | _map_words(REJECTED, "rejected reject declined denied incorrect wrong invalid drop negative neg negated ✗ ✘")
    | _map_words(UNDECIDED, "undecided pending unreviewed skip skipped")
)
_HEDGES = {"maybe", "unsure", "uncertain", "?"}  # invalid values that still identify a verdict column

# Header names, simplified and without a leading "is".
_ASSERTING_NAMES = {"verdict", "accepted", "accept", "approved", "approve", "correct", "true", "truth", "keep"}
_NEGATING_NAMES = {"rejected", "reject", "negated", "negation", "false", "wrong", "incorrect", "invalid"}
# These are verdict columns only if their values are verdicts; `status` may as well hold "active".
_AMBIGUOUS_ASSERTING_NAMES = {
    *("label", "labels", "status", "decision", "review", "reviewstatus", "valid", "confirmed", "verified", "ok"),
    *("positive", "gold", "goldlabel", "groundtruth", "judgment", "judgement", "annotation", "edgelabel"),
}
_AMBIGUOUS_NEGATING_NAMES = {"negative", "not", "delete", "deleted", "remove", "removed"}
# These are verdict columns only if every value is a Boolean: `y` may as well hold coordinates.
_BOOLEAN_ASSERTING_NAMES = {
    *("y", "ytrue", "target", "class", "exists", "fact", "truthvalue", "polarity", "assertion", "asserted", "holds"),
    *(f"{prefix}label" for prefix in ("truth", "true", "class", "binary", "link", "triple", "fact", "groundtruth")),
    *(f"{prefix}{noun}" for prefix in ("true", "positive") for noun in ("edge", "link", "fact", "triple", "sample")),
}
_BOOLEAN_NEGATING_NAMES = {
    *("neg", "fake", "corrupted", "refuted"),
    *(f"{prefix}{noun}" for prefix in ("false", "negative") for noun in ("edge", "link", "fact", "triple", "sample")),
}
# In these columns a value that matches the pattern rejects its row, and any other accepts it: GAF, SSSOM and Wikidata.
_REJECTING_PATTERNS = dict.fromkeys(("qualifier", "qualifiers", "predicatemodifier"), r"^not(?:$|[|;])") | {
    "rank": r"deprecated(?:rank)?$"
}


@dataclass(frozen=True)
class VerdictColumn:
    """A column of verdicts. With `is_negating`, a true value rejects its row and an empty cell accepts it."""

    index: int
    is_negating: bool = False
    rejecting_pattern: str | None = None  # if given, it alone decides, and no value is invalid


def find_verdict_columns(table: FactTable) -> list[VerdictColumn]:
    """Return the verdict columns of `table`."""
    header, options = table.header, table.options
    selected = str(options.columns.get("verdict", ""))
    if selected == "none":
        return []
    names = [normalize_column_name(name).removeprefix("is") for name in table.names]

    def make_column(index: int) -> VerdictColumn:
        name = names[index] if index < len(names) else ""
        is_negating = name in _NEGATING_NAMES | _AMBIGUOUS_NEGATING_NAMES | _BOOLEAN_NEGATING_NAMES
        return VerdictColumn(index, is_negating, _REJECTING_PATTERNS.get(name))

    if selected:
        index = get_numbered_columns(options, {"verdict": []}).get("verdict", find_named_column(table.names, selected))
        return [] if index is None else [make_column(index)]
    if not header:
        return _find_headerless_column(table)

    assigned = {index for role, index in header.indices.items() if role in (*ENDS, *header.explicit_roles)}
    named = {find_named_column(table.names, str(name)) for name in options.columns.values()}

    def is_verdict_column(index: int, name: str) -> bool:
        if name in _AMBIGUOUS_ASSERTING_NAMES | _AMBIGUOUS_NEGATING_NAMES:
            return _holds_verdicts(table, header, index)
        if name in _REJECTING_PATTERNS:
            return bool(_match_rejections(table.body.get_column(index), _REJECTING_PATTERNS[name]).any())
        if name in _BOOLEAN_ASSERTING_NAMES | _BOOLEAN_NEGATING_NAMES:
            values = _count_values(table.body.get_column(index)).keys()
            return bool(values) and values <= _BOOLEANS.keys()
        return name in _ASSERTING_NAMES | _NEGATING_NAMES

    return [
        make_column(index)
        for index, name in enumerate(names)
        if index not in assigned and index not in named and is_verdict_column(index, name)
    ]


def read_verdicts(body: Rows, verdict_columns: list[VerdictColumn]) -> np.ndarray:
    """Return `ACCEPTED`, `REJECTED` or `UNDECIDED` for each row of `body`. An unrecognized value is an `InputError`."""
    verdicts = np.full(len(body), ACCEPTED, np.int8)
    for column in verdict_columns:
        if column.rejecting_pattern:
            verdicts[_match_rejections(body.get_column(column.index), column.rejecting_pattern)] = REJECTED
            continue
        lookup = _BOOLEANS | _WORDS | {"": UNDECIDED}
        if column.is_negating:
            lookup |= {word: -verdict for word, verdict in _BOOLEANS.items()} | {"": ACCEPTED}
            lookup |= _map_words(REJECTED, "x ✓ ✔ not")
        cells = body.get_column(column.index)
        indices = pc.index_in(_normalize_cells(cells), pa.array(list(lookup))).fill_null(len(lookup))
        values = np.array([*lookup.values(), _UNRECOGNIZED], np.int8)[np.asarray(indices)]
        if (is_invalid := values == _UNRECOGNIZED).any():
            # Ignoring a column that rejects some rows would turn them into facts.
            remedy = "" if REJECTED in values else ", or ignore the column with --column verdict=none"
            body.reject_rows(
                is_invalid,
                f"{cells[int(is_invalid.argmax())].as_py()!r} in column {column.index + 1} is not a verdict. Write "
                f"true, false, 1, 0, yes, no, accepted or rejected{remedy}.",
            )
        verdicts = np.minimum(verdicts, values)
    return verdicts


def _match_rejections(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True), bool)


def _normalize_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(pc.utf8_lower(cells), r"^([-+]?[01])[.,]0+$", r"\1")


def _count_values(cells: pa.ChunkedArray) -> dict[str, int]:
    counts = pc.value_counts(_normalize_cells(cells)).to_pylist()
    return {count["values"]: count["counts"] for count in counts if count["values"]}


def _find_headerless_column(table: FactTable) -> list[VerdictColumn]:
    """Return the column beside the head, the relation and the tail whose values are all verdicts, if there is one."""
    options, column_count = table.options, len(table.names)
    verdict_of = _BOOLEANS | _WORDS
    has_relation = options.columns.get("relation") != "none"
    defaults = {"head": 0, "relation": 1, "tail": 2} if has_relation else {"head": 0, "tail": 1}
    assigned = set((defaults | table.numbered).values())
    if options.date_format and not table.numbered:
        assigned.add(_HEADERLESS_INDEX)
    is_default_layout = column_count == _HEADERLESS_INDEX + 1 and has_relation and not table.numbered
    for index in sorted(set(range(column_count)) - assigned):
        if not _count_values(table.sample.rows.get_column(index)).keys() <= verdict_of.keys():
            continue
        verdicts = {verdict_of.get(value) for value in _count_values(table.body.get_column(index))}
        # In any other layout, a column of zeros is padding.
        if None not in verdicts and (is_default_layout or verdicts >= {ACCEPTED, REJECTED}):
            return [VerdictColumn(index)]
    return []


def _holds_verdicts(table: FactTable, header: Header, index: int) -> bool:
    """Decide by its values whether a column with an ambiguous name holds verdicts."""
    body, verdict_of = table.body, _BOOLEANS | _WORDS
    counts = _count_values(body.get_column(index))
    rejections = [value for value in counts if verdict_of.get(value) == REJECTED]
    if index in find_reserved_columns(table.names) and index in header.candidates.get("relation", ()):
        return False
    is_only_relation_column = (
        index in header.candidates.get("relation", ())
        and "relation" not in table.options.columns
        and not list_relation_columns(table, {index})
    )
    if is_only_relation_column:
        if rejections and counts.keys() <= verdict_of.keys():
            name = header.rows.first_row[index]
            header.raise_error(
                f"the column {name} holds values such as {rejections[0]!r}, which could be verdicts or relations. "
                f"Add --column verdict={name} or --column relation={name}."
            )
        return False
    verdict_count = sum(count for value, count in counts.items() if value in verdict_of or value in _HEDGES)
    has_rejecting_word = any(len(value) > 1 for value in rejections)
    return bool(counts) and (has_rejecting_word or 2 * verdict_count >= sum(counts.values()))
