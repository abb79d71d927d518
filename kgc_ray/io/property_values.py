"""Converts property values from text to numbers, dates, coordinates and categories, and attaches them to entities."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.graph.facts import FIRST_STEP_TIME, NO_TIME
from kgc_ray.graph.properties import PROPERTY_SCHEMA, Properties
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.dates import parse_times
from kgc_ray.io.number_formats import NUMBER_PATTERN, parse_numbers
from kgc_ray.progress import log

_MIN_PARSED_FRACTION = 0.9  # of a property's values that must be numbers, or dates, for it to have that kind
_MAX_SAMPLED_VALUES = 200  # of one property that are tested for being dates
_MAX_DISTINCT_FRACTION = 0.5  # of a property's values that may be distinct for it to be a category
_MAX_LISTED_PROPERTIES = 5  # in one message
# Markers of a missing value and spreadsheet errors, in lower case.
MISSING_VALUES = pa.array(
    [
        *("na", "n/a", "nan", "null", "none", "unknown", "\\n", "-", "?", "inf", "-inf", "infinity", "-infinity"),
        *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    ]
)
_POINT_PATTERNS = (
    rf"(?i)^point ?\( ?(?P<longitude>{NUMBER_PATTERN}) +(?P<latitude>{NUMBER_PATTERN}) ?\)$",  # WKT
    rf'^(?:point\()?\{{.*latitude"?: ?(?P<latitude>{NUMBER_PATTERN}),'  # Neo4j
    rf'.*longitude"?: ?(?P<longitude>{NUMBER_PATTERN})[,}}]',
    r"^(?P<latitude>-?\d\d?\.\d{3,})[, ] ?(?P<longitude>-?\d{1,3}\.\d{3,})$",
)
# kind: (the last word of the property's name, maximum absolute degrees)
_COORDINATES = {"latitude": ("lat|latitude", 90), "longitude": ("lon|lng|long|longitude", 180)}


def attach_properties(entities: Vocabulary, values: pa.Table | None, previous: Properties | None = None) -> Vocabulary:
    """Return `entities` with the properties `values` (id, property, value), and `previous` where `values` has none.

    Rows whose id is not in `entities` are logged and skipped. `previous` must use the indices of `entities`.
    """
    if not values:
        return replace(entities, properties=previous) if previous else entities
    indices = entities.find_ids(values["id"])
    if (is_unknown := indices < 0).any():
        log.warning(
            f"Skipping {is_unknown.sum():,} property value(s) whose id is not in the graph, "
            f"such as {values['id'][int(is_unknown.argmax())].as_py()!r}."
        )
    table = pa.table({"entity": indices, "property": values["property"], "value": values["value"]})
    table = _split_points(table.filter(pc.and_(~is_unknown, pc.not_equal(table["value"], ""))))
    if previous:
        kept = previous.table.select(table.column_names).join(table, ["entity", "property"], join_type="left anti")
        table = pa.concat_tables([kept, table])
    return replace(entities, properties=_parse_properties(table))


def make_property_table(entities: Vocabulary) -> pa.Table:
    """Return the properties of `entities` as (id, property, value): the inverse of `attach_properties`."""
    table = entities.properties.table
    return table.select(["property", "value"]).add_column(0, "id", entities.table["id"].take(table["entity"]))


def subtract_properties(entities: Vocabulary, others: Vocabulary) -> pa.Table:
    """Return the rows (id, property, value) of the properties of `entities` that those of `others` lack."""
    if entities.properties is others.properties:
        return make_property_table(entities.take_first(0))
    table = make_property_table(entities)
    return table.join(make_property_table(others), table.column_names, join_type="left anti")


def _split_points(table: pa.Table) -> pa.Table:
    """Replace each point value of a property P with values of the properties `P.latitude` and `P.longitude`."""
    for pattern in _POINT_PATTERNS:
        is_point = pc.match_substring_regex(table["value"], pattern)
        if points := table.filter(is_point):
            degrees = pc.extract_regex(points["value"], pattern)
            parts = [table.filter(pc.invert(is_point))]
            for kind in _COORDINATES:
                names = pc.binary_join_element_wise(points["property"], kind, ".")
                parts.append(pa.table([points["entity"], names, pc.struct_field(degrees, kind)], table.column_names))
            table = pa.concat_tables(parts)
    return table


def _parse_properties(table: pa.Table) -> Properties:
    """Return the distinct rows of `table` (entity, property, value), with the kind of each property and its numbers."""
    if not table:
        return Properties()
    names = pc.unique(table["property"]).sort()
    table = table.set_column(1, "property", pc.index_in(table["property"], names))  # integers sort faster
    table = table.sort_by([(name, "ascending") for name in ("property", "entity", "value")])
    is_first = np.ones(len(table), bool)
    is_first[1:] = np.any([np.asarray(pc.not_equal(column[1:], column[:-1])) for column in table.columns], axis=0)
    table = table.filter(is_first)

    values = table["value"]
    is_present = ~np.asarray(pc.is_in(pc.ascii_lower(values), MISSING_VALUES))
    bounds = np.searchsorted(table["property"].to_numpy(), np.arange(len(names) + 1))
    numbers = _parse_property_numbers(values, bounds, names)
    kinds, mixed_names = [], []
    for name, start, stop in zip(names.to_pylist(), bounds[:-1], bounds[1:], strict=True):
        rows = slice(start, stop)
        kind, numbers[rows] = _parse_values(name, values[rows], numbers[rows], is_present[rows])
        kinds.append(kind)
        if kind not in ("category", "text") and (np.isnan(numbers[rows]) & is_present[rows]).any():
            mixed_names.append(name)
    if mixed_names:
        log.warning(
            f"{len(mixed_names):,} number or date properties have other values too, which are kept as text only: "
            f"{', '.join(map(repr, mixed_names[:_MAX_LISTED_PROPERTIES]))}."
        )
    columns = [table["entity"], names.take(table["property"]), pa.array(kinds).take(table["property"]), values]
    return Properties(pa.table([*columns, pa.array(numbers, from_pandas=True)], schema=PROPERTY_SCHEMA))


def _parse_property_numbers(values: pa.ChunkedArray, bounds: np.ndarray, names: pa.Array) -> np.ndarray:
    """Return `values` as numbers or NaN. The property `names[i]` has the rows from `bounds[i]` to `bounds[i + 1]`.

    A property has the decimal mark with which more of its values are numbers. If both fit, as for `1.500`, it has
    the mark of the other properties, and otherwise a point, with a warning.
    """
    with_point, with_comma = (parse_numbers(values, mark) for mark in ".,")
    margins = np.add.reduceat(np.isfinite(with_comma).astype(np.int64) - np.isfinite(with_point), bounds[:-1])
    default_margin = np.sign(margins).sum()
    is_ambiguous = np.logical_or.reduceat(np.abs(with_comma - with_point) > 0, bounds[:-1]) & (margins == 0)
    if is_ambiguous.any() and not default_margin:
        log.warning(
            f"In the property {names[int(is_ambiguous.argmax())].as_py()!r}, a point is read as the decimal mark and a "
            "comma as a thousands separator. If it is the reverse, write the numbers without separators."
        )
    has_comma = np.where(margins, margins, default_margin) > 0
    return np.where(np.repeat(has_comma, np.diff(bounds)), with_comma, with_point)


def _parse_values(
    name: str, values: pa.ChunkedArray, numbers: np.ndarray, is_present: np.ndarray
) -> tuple[str, np.ndarray]:
    """Return the kind of the property `name`, and `values` as numbers of that kind, with NaN where one is not.

    `numbers` has each value as a plain number or NaN, and `is_present` is false for markers such as `N/A`.
    """
    if is_present.any() and np.isfinite(numbers[is_present]).mean() >= _MIN_PARSED_FRACTION:
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name) or [""]
        for kind, (pattern, max_degrees) in _COORDINATES.items():
            if re.fullmatch(pattern, words[-1].lower()) and np.nanmax(np.abs(numbers)) <= max_degrees:
                return kind, numbers
        return "number", numbers
    present = values.filter(is_present)
    sample = present.take(np.arange(0, len(present), len(present) // _MAX_SAMPLED_VALUES + 1))
    # The sample may lack the date that determines whether the day or the month comes first.
    if len(sample) and any(
        np.isfinite(_parse_days(sample, order)).mean() >= _MIN_PARSED_FRACTION for order in ("day-first", "month-first")
    ):
        days = _parse_days(values, None)
        if np.isfinite(days[is_present]).mean() >= _MIN_PARSED_FRACTION:
            return "date", days
    is_category = pc.count_distinct(values).as_py() <= max(_MAX_DISTINCT_FRACTION * len(values), 2)
    return "category" if is_category else "text", np.full(len(values), np.nan)


def _parse_days(values: pa.ChunkedArray, date_format: str | None) -> np.ndarray:
    """Return the day ordinal of each of `values`, or NaN if it is not a date."""
    # Text without a four-digit year is never a date here, although `parse_times` reads integers as time steps.
    has_year = pc.match_substring_regex(values, r"(?:^|\D)\d{4}(?:\D|$)")
    texts = pc.if_else(has_year, pc.utf8_ltrim(values, "+"), "")  # Wikidata writes +1952-03-11T00:00:00Z
    days = parse_times(texts, date_format, allow_periods=True)[0].fill_null(NO_TIME).to_numpy()
    return np.where((days > NO_TIME) & (days < FIRST_STEP_TIME), days, np.nan)
